"""This process's place in the job, and torch's default group through the generations."""

import atexit
import contextlib
import datetime
import functools
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from reconvene import log
from reconvene._compat.torch import releases
from reconvene.console import say
from reconvene.diagnosis import classify
from reconvene.ipc import status_file
from reconvene.ipc.worker_protocol import LINK_VARIABLE, JoinMode, WorkerPhase
from reconvene.recovery import backends, exchange, gpus, interruption, members, nccl, placeholder_group
from reconvene.recovery.errors import Aborted, CheckpointError, Interrupted, RecoveryError, is_lost_connection
from reconvene.recovery.gloo import GlooSockets, watch_backends
from reconvene.recovery.members import Member
from reconvene.recovery.set_table import SetTable
from reconvene.recovery.waits import Stalls, show_waits
from reconvene.worker import threads
from reconvene.worker.client import AgentClient, Orders

# The store listens before we are told of it, so this is only ever reached if it is gone.
STORE_DEADLINE = datetime.timedelta(seconds=20)
# How long an exit waits for NCCL to shut down in order. That can wait for peers, who may never exit.
SHUTDOWN_DEADLINE = 3.0


class Runtime:
    def __init__(self, backend: str | None, options: dict[str, Any]) -> None:
        self.changed = threading.Condition()
        """Guards all that threads share, and announces every change of it."""
        self.agent: AgentClient | None = None
        self.orders: Orders | None = None
        """None without an agent, and while alone or between generations."""
        self.id = ""
        """Names this run of the job, and is the same on all ranks once they have been healed."""
        self.has_trained_before = False
        """Whether this process has been started into a job that was training already."""
        self.states = 0
        """How many States have been given to an elastic function."""
        self.generation = 1
        self.slot = 0
        self.is_alone = False
        self.members: list[Member] = []
        self.sets = SetTable()
        self.control: dist.ProcessGroup | None = None
        """For our own exchanges, on the CPU."""
        self.communicators: nccl.Communicators | None = None
        """None on a node without a GPU."""
        self.is_failing = False
        """The script is on its way out with a status other than 0."""
        self.on_stop: Callable[[], None] = lambda: None
        self.in_function = False
        self.first_call: object = None
        self._before_teardown: dict[Callable[[], None], None] = {}
        self._backend = backend
        self._options = options
        self._wires: GlooSockets | None = None
        self._old_wires: GlooSockets | None = None
        self._connecting: GlooSockets | None = None
        self._given: dict[str, str] = {}
        self._has_explained_gloo = False
        self._stalls = Stalls()
        self._pid = os.getpid()

    @property
    def me(self) -> Member:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return Member(dist.get_rank(), self.slot, members.this_host(), local_rank)

    @property
    def has_ended(self) -> bool:
        return self.orders is not None and self.orders.ended

    @property
    def _timeout(self) -> datetime.timedelta:
        return self._options.get("timeout") or dist.default_pg_timeout

    def start(self) -> None:
        atexit.register(self._at_exit)
        releases.repair_gloo()
        if variable := os.environ.get(LINK_VARIABLE):
            self._start_under_agent(variable)
            return
        nccl.configure(may_recover=False)
        store: dist.Store = dist.HashStore()
        rank, world_size = 0, 1
        if "RANK" in os.environ:
            self.generation += int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
            self.slot = int(os.environ["RANK"])
            store, rank, world_size = next(c10d.rendezvous("env://", timeout=self._timeout))
            store.set_timeout(self._timeout)
        store = dist.PrefixStore(f"generation {self.generation}", store)
        if torch.cuda.device_count():
            self._prepare_for_gpus()
            self.communicators = nccl.Communicators(store)
        self._init_group(store, rank, world_size)
        self._meet()

    def update_status(self, **changes: Any) -> None:
        if self.agent:
            self.agent.update_status(**changes)

    def check(self) -> None:
        if self.has_ended:
            raise Interrupted

    def confirm(self) -> None:
        """Waits for the GPUs, and raises unless all that they have computed can be trusted."""
        if not self.communicators:
            return
        self.note_nccl()
        try:
            self.communicators.confirm()
        except Aborted:
            self.check()
            raise

    def connect_gpus(self, device: torch.device | None) -> None:
        """Forms the default group's NCCL communicator, so that a lost peer cannot trap the script there.

        All ranks call it, with the GPU that holds their state if there is one.
        """
        group = dist.group.WORLD
        if not (group and group.size() > 1 and self.communicators and self._wires):
            return
        if nccl.backend_of(group):
            if gpus.are_distinct(self.gather(gpus.identity(device) if device else "")) and device:
                self.communicators.connect(group, device, self._wires)
        elif device and self._backend is None and dist.get_rank() == 0 and not self._has_explained_gloo:
            self._has_explained_gloo = True
            say("not every rank has a GPU of its own, so collectives go through Gloo and not NCCL")

    def note_nccl(self) -> None:
        """Falls back to restarts if NCCL is in use, and this torch could not recover from it."""
        if not (self.agent and self.agent.status.can_cut) or nccl.reports_errors():
            return
        if self.communicators and self.communicators.are_in_use:
            self.update_status(can_cut=False)
            if dist.get_rank() == 0:
                say("a failure restarts all workers, as recovering from NCCL needs torch 2.7 or newer")

    def join_next(self) -> None:
        """Wait at the elastic function for a generation, and form its default group."""
        assert self.agent
        self._tear_down()
        self.agent.update_status(phase=WorkerPhase.WAITING, left=self.agent.status.generation, freeing=False)
        self._form(self.agent.next_orders(), WorkerPhase.INSIDE)

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """Swallows the end of the generation, and cuts what is left of it."""
        try:
            yield
        except BaseException as error:
            if not (self.agent and self._is_consequence(error)):
                raise
            if not (self.has_ended or isinstance(error, Interrupted)):
                self.agent.update_status(broken="".join(traceback.format_exception(error)[-4:]).rstrip())
            if (orders := self.orders) and self.communicators and self.communicators.are_in_use:
                # An abort hands wrong results to peers, so they should have been told to stop.
                self.agent.wait_for(lambda: orders.ended)
            self._cut()
            self.orders = None
            _drop_frames(error)

    def surviving_outside(self) -> contextlib.AbstractContextManager[None]:
        """For our own collectives before the elastic function, which then starts with a recovery."""
        return contextlib.nullcontext() if self.in_function else self.surviving()

    def before_teardown(self, release: Callable[[], None]) -> None:
        self._before_teardown[release] = None

    def _is_consequence(self, error: BaseException) -> bool:
        """Tells whether a peer's loss has caused the error. After an abort, wrong numbers can cause any."""
        if is_lost_connection(error):
            return True
        if self.communicators and isinstance(error, Exception) and not isinstance(error, RecoveryError):
            try:
                self.communicators.check()
            except Aborted as other:
                log.swallowed(other)
                return True
        return False

    def _start_under_agent(self, variable: str) -> None:
        os.environ["TORCH_GLOO_LAZY_INIT"] = "0"  # Gloo's sockets must exist when we look for them.
        nccl.configure(may_recover=True)
        if own := status_file.own():
            own.equip()
        try:
            self.agent = agent = AgentClient(variable, self.changed)
        except ConnectionError as error:
            raise RecoveryError(f"rc.init() {error}") from None
        agent.on_order = self._obey
        agent.unfinished_operation = self._unfinished_operation
        os.register_at_fork(after_in_child=self._in_child)
        agent.outlive_checkpoint_signal()
        watch_backends(lambda: self._wires)
        show_waits(self._raise_if_aborted)
        while (orders := agent.next_orders()).mode is JoinMode.FORM_GROUP:
            with self.surviving():
                self._form(orders, WorkerPhase.INITIALIZING)
                self._meet()
                agent.update_status(phase=WorkerPhase.OUTSIDE)
                return
            self._tear_down()
            agent.update_status(left=agent.status.generation, freeing=False)
        self._take_place(orders)
        self.is_alone = True
        world_size = int(os.environ["WORLD_SIZE"])
        with _one_rank_prefix():
            placeholder_group.init_alone(int(os.environ["RANK"]), world_size)
        self.members = members.assumed(world_size, orders.assignment.neighbours)
        agent.update_status(phase=WorkerPhase.OUTSIDE, generation=0, left=0)

    def _take_place(self, orders: Orders) -> None:
        assert self.agent and self.agent.first
        given = self._given or self.agent.first.assignment.variables
        for name, value in orders.assignment.variables.items():
            is_the_scripts = name.endswith("_SOCKET_IFNAME") and os.environ.get(name) != given.get(name)
            if not is_the_scripts:
                os.environ[name] = value
        self._given = {**given, **orders.assignment.variables}
        self.generation, self.slot = orders.assignment.generation, orders.assignment.slot
        self.id = orders.assignment.run
        self.has_trained_before = orders.mode is not JoinMode.FORM_GROUP or bool(orders.assignment.folder)

    def _form(self, orders: Orders, phase: WorkerPhase) -> None:
        self._take_place(orders)
        self.is_alone = False
        if self._old_wires:
            self._old_wires.release()
        self.update_status(phase=phase, generation=self.generation, progressed=False, finishes=0, broken="")
        with self.changed:
            self.orders, self._wires = orders, (wires := GlooSockets(self.changed))
            self.check()
        if os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True":
            raise RecoveryError("recovery needs torch to be installed where `reconvene` itself is")
        store = self._connect_store(wires)
        if torch.cuda.device_count():
            self._watch_nccl()
        self._init_group(store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def _connect_store(self, wires: GlooSockets) -> dist.Store:
        store = wires.connect_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), STORE_DEADLINE)
        store.set_timeout(self._timeout)
        return dist.PrefixStore(f"generation {self.generation}", store)

    def _prepare_for_gpus(self) -> None:
        nccl.count_receives_and_replays()
        if not isinstance(sys.exit, functools.partial):
            sys.exit = functools.partial(self._exit, sys.exit)

    def _exit(self, real: Callable[[Any], NoReturn], status: object = None, /) -> NoReturn:
        """Notes the status, which Python does not tell an exit handler."""
        self.is_failing |= bool(status) and threading.current_thread() is threading.main_thread()
        real(status)

    def _watch_nccl(self) -> None:
        self._prepare_for_gpus()
        interruption.install()
        # The store is needed once more after the cut, and the script may be blocked on the first connection.
        self._connecting = connection = GlooSockets(self.changed)
        self.check()
        communicators = nccl.Communicators(self._connect_store(connection), connection)
        with self.changed:
            self._connecting, self.communicators = None, communicators
            self.check()
        communicators.watch(lambda error: self.update_status(broken=error))

    def _init_group(self, store: dist.Store, rank: int, world_size: int) -> None:
        backend = self._backend or backends.choose(store, world_size)
        with _one_rank_prefix():
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, **self._options)
        self.control = dist.group.WORLD if "cpu:gloo" in dist.get_backend_config() else self.new_cpu_group()

    def new_cpu_group(self, timeout: datetime.timedelta | None = None) -> dist.ProcessGroup:
        timeout = timeout or self._options.get("timeout")
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
        return group

    def _meet(self) -> None:
        self.members = self.gather(self.me)

    def gather(self, value: Any) -> list[Any]:
        values = exchange.gather(value, self.control)
        if self._wires and not self._wires.can_cut():
            self.update_status(can_cut=False)
        return values

    def _obey(self, orders: Orders) -> None:
        """In the link's thread."""
        with self.changed:  # So that this cannot strike the next generation.
            if orders is self.orders and orders.ended:
                self._cut()
            elif orders is self.orders and orders.stop:
                self.on_stop()

    def _raise_if_aborted(self) -> None:
        """Makes a wait for an asynchronous collective fail after an abort, as it does with Gloo."""
        if self.communicators and self.communicators.are_aborted:
            raise Aborted(classify.ABORTED)

    def _unfinished_operation(self, trainer: int) -> object:
        """Returns something that stays the same for as long as this rank is stuck."""
        if (communicators := self.communicators) and communicators.is_aborting:
            # The script may well be blocked meanwhile, so only the abort's own deadline counts.
            return communicators if communicators.is_abort_overdue else object()
        return self._stalls.look(trainer)

    def _cut(self) -> None:
        with self.changed:
            if self.communicators:
                self.communicators.abort(Interrupted() if self.in_function else Aborted(classify.ABORTED))
            for wires in filter(None, (self._connecting, self._wires)):
                wires.cut()

    def _tear_down(self) -> None:
        """No step needs a peer."""
        self._cut()
        self.orders = None
        self._release_groups()
        if not self.is_alone:
            gc.collect()  # An old DistributedDataParallel would go on hooking into the gradients.
        if self.communicators:
            self.communicators.wait_for_abort()
        self.update_status(freeing=True)
        self._destroy_groups()
        self.communicators = self._connecting = None
        c10d._world.group_count = 0  # A formation that was interrupted has counted, too.
        self._old_wires, self._wires = self._wires or self._old_wires, None

    def _destroy_groups(self) -> None:
        if self.communicators:
            self.communicators.close()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _release_groups(self) -> None:
        self.control = None
        self.sets.forget_groups()
        while self._before_teardown:
            self._before_teardown.popitem()[0]()

    def _in_child(self) -> None:
        if self.agent:
            self.agent.close_in_child()
        self.agent = self.orders = self._wires = self.communicators = None

    def _at_exit(self) -> None:
        """Ends the groups, as Gloo's threads can abort a process that exits with its group alive."""
        if os.getpid() != self._pid or not dist.is_initialized():
            return
        error = getattr(sys, "last_value", None)
        if error and not self._is_consequence(error):
            self.update_status(raised=True, is_fatal=isinstance(error, CheckpointError))
        uses_nccl = self.communicators and self.communicators.are_in_use
        if error or self.is_failing or self.has_ended:
            self._cut()
            if self.communicators and not self.communicators.wait_for_abort(nccl.ABORT_DEADLINE):
                self.update_status(freeing=True)
        elif uses_nccl:
            gpus.synchronize()  # Peers need our part in what is still queued.
        if error and not self.agent:
            return  # Nothing has cut Gloo, whose end would wait for peers.
        self._release_groups()
        if uses_nccl:
            threads.start_thread("reconvene-shutdown", self._destroy_groups).join(SHUTDOWN_DEADLINE)
        else:
            self._destroy_groups()


def _drop_frames(error: BaseException | None) -> None:
    """They hold the old generation's tensors and groups."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


_excepthooks: dict[object, Any] = {}


@contextlib.contextmanager
def _one_rank_prefix() -> Iterator[None]:
    """Each new default group wraps the hook once more."""
    sys.excepthook = inner = _excepthooks.pop(sys.excepthook, sys.excepthook)
    yield
    _excepthooks[sys.excepthook] = inner


_runtime: Runtime | None = None


def is_started() -> bool:
    return _runtime is not None


def current() -> Runtime:
    if _runtime is None:
        raise RecoveryError("call rc.init() first")
    return _runtime


def init(backend: str | None = None, **options: Any) -> None:
    """Make torch's default group, in place of `init_process_group`, whose other keywords it takes.

    Without a launcher the world is this process alone. A second call does nothing.
    """
    global _runtime
    if _runtime:
        return
    if ours := options.keys() & {"init_method", "store", "rank", "world_size"}:
        raise TypeError(f"rc.init() takes no {min(ours)}: that comes from the launcher")
    if dist.is_initialized():
        raise RecoveryError(
            "the default group exists already; call rc.init() in place of init_process_group()"
        )
    runtime = Runtime(backend, options)
    runtime.start()
    _runtime = runtime


def generation() -> int:
    """A number that rises whenever the job's workers change."""
    return current().generation


def slot() -> int:
    """This worker's lasting place in the job: its first rank, or that of the worker that it replaces."""
    return current().slot
