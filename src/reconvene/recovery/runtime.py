"""This process's place in the job, and forming torch's default group again in each generation."""

import atexit
import contextlib
import datetime
import gc
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from reconvene import log
from reconvene._compat.torch import c10d, releases
from reconvene._compat.torch.nccl import configure_watchdog, reports_errors
from reconvene.console import say
from reconvene.diagnosis import classify
from reconvene.ipc import framing
from reconvene.ipc.worker_protocol import Identify, JoinMode, ToWorker, Welcome, WorkerPhase, WorkerStatus
from reconvene.recovery import backends, exchange, gloo, gpus, members, placeholder_group, waits
from reconvene.recovery.errors import Aborted, Interrupted, RecoveryError
from reconvene.recovery.exit_handler import ExitHandler
from reconvene.recovery.members import Member
from reconvene.recovery.nccl import Communicators, backend_of
from reconvene.recovery.pickles import signing
from reconvene.recovery.set_table import SetTable
from reconvene.recovery.transports import Transports
from reconvene.worker.client import AgentClient, Orders, has_agent, takes_fields_of

# The store listens before we are told of it, so this is only ever reached if it is gone.
STORE_DEADLINE = datetime.timedelta(seconds=20)

logger = log.get_logger(__name__)


class Runtime:
    """This process's rank in the job, and its groups through the generations."""

    owns_groups = True
    """Whether it has made the default group, and so may abort and destroy all groups."""

    def __init__(self, backend: str | None, options: dict[str, Any]) -> None:
        self.changed = threading.Condition()
        """It guards all that threads share, and announces every change of that."""
        self.agent: AgentClient | None = None
        self.orders: Orders | None = None
        """This generation's orders, or None without an agent, with a placeholder group, and in a pause."""
        self.id = ""
        """It names this run of the job, and is the same on all ranks once they have been healed."""
        self.has_trained_before = False
        """Whether this process has been started into a job that was running already."""
        self.generation = 1
        self.slot = 0
        self.has_placeholder_group = False
        """Whether the default group is a placeholder."""
        self.in_function = False
        self.first_call: object = None
        """The first elastic function and State, which are the only ones that a new worker can join."""
        self.states = 0
        """How many States have been given to an elastic function."""
        self.entries = 0
        """How often an elastic function has been entered in this generation."""
        self.members: list[Member] = []
        self.sets = SetTable()
        self.control: dist.ProcessGroup | None = None
        """The group for our own exchanges, on the CPU."""
        self.transports = Transports(self.changed)
        self.exit_handler = ExitHandler(self)
        atexit.register(self.exit_handler.end_groups)
        self._backend = backend
        self._options = options
        self._launchers_store: tuple[dist.Store, int, int] | None = None
        """The store, rank and world size without an agent. Rank 0 may serve that store, so it is kept."""
        self._inits = 0
        """How often the script has made the default group again in this generation."""
        self._on_stop: Callable[[], None] | None = None
        self._before_teardown: dict[Callable[[], None], None] = {}
        self._given_environment: dict[str, str] = {}
        self._has_explained_gloo = False

    @property
    def me(self) -> Member:
        """This worker, as the other ranks see it."""
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return Member(dist.get_rank(), self.slot, members.this_host(), local_rank)

    @property
    def has_ended(self) -> bool:
        """Whether the agent has ended the generation that this worker is in."""
        return self.orders is not None and self.orders.ended

    @property
    def communicators(self) -> Communicators | None:
        """This generation's NCCL communicators, or None on a node without a GPU."""
        return self.transports.communicators

    @property
    def _timeout(self) -> datetime.timedelta:
        return self._options.get("timeout") or dist.default_pg_timeout

    @property
    def _store_prefix(self) -> str:
        return f"generation {self.generation}" + (f", init {self._inits}" if self._inits else "")

    def start(self) -> None:
        """Makes the first default group, under an agent, under another launcher, or under none."""
        releases.repair_gloo()
        configure_watchdog(may_recover=has_agent())
        if has_agent():
            self._start_under_agent()
            return
        self._launchers_store = (dist.HashStore(), 0, 1)
        if "RANK" in os.environ:
            self._note_launchers_place()
            self._launchers_store = c10d.rendezvous(self._timeout)
        self._connect_without_agent()
        self.members = self.gather(self.me)

    def start_again(self, backend: str | None, options: dict[str, Any]) -> None:
        """Makes a new default group of the same ranks, after the script has destroyed the last one."""
        if self.in_function:
            raise RecoveryError("destroy the default group and call rc.init() outside the elastic function")
        self._backend, self._options = backend, options
        self._inits += 1
        self.update_status(timeout=self._timeout.total_seconds())
        if not self.agent or (self.orders and not self.has_ended):
            with self.surviving():
                self._destroy_groups()  # Nothing is aborted, as peers may still be using their groups.
                if self.agent:
                    self._connect_under_agent()
                else:
                    self._connect_without_agent()
                self.members = self.gather(self.me)
                self.make_sets_groups()
                return
        # It has no peers until the elastic function, where it joins the next generation.
        self._tear_down()
        self.update_status(is_aborting=False)
        self._make_placeholder_group()

    @takes_fields_of(WorkerStatus)
    def update_status(self, **changes: Any) -> None:
        """Tells the agent of these changes, if there is one."""
        if self.agent:
            self.agent.update_status(**changes)

    def check(self) -> None:
        """Raises Interrupted if the generation has ended."""
        if self.has_ended:
            raise Interrupted

    def confirm(self) -> None:
        """Waits for the GPUs, and raises unless all that they have computed can be trusted."""
        if not self.communicators:
            return
        self.require_nccl_recovery()
        try:
            self.communicators.confirm()
        except Aborted:
            self.check()
            raise

    def gather(self, value: Any) -> list[Any]:
        """Returns a small value of each rank's. It falls back to restarts if Gloo cannot be aborted."""
        values = exchange.gather(value, self.control)
        if self.owns_groups and self.transports.sockets and not self.transports.sockets.can_abort():
            self.update_status(can_abort=False)
        return values

    def new_cpu_group(self, timeout: datetime.timedelta | None = None) -> dist.ProcessGroup:
        """Makes a Gloo group of all ranks, by default with the timeout that `rc.init` was given."""
        timeout = timeout or self._options.get("timeout")
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
        return group

    def make_sets_groups(self) -> None:
        """Makes the process sets' missing groups, with the timeout that `rc.init` was given."""
        self.sets.make_groups(self.members, self._options.get("timeout"))

    def connect_gpus(self, device: torch.device | None) -> None:
        """Forms the default group's NCCL communicator, so that a lost peer cannot trap the script there.

        All ranks call it, with the GPU that holds their state if there is one.
        """
        group, sockets = dist.group.WORLD, self.transports.sockets
        if not (group and group.size() > 1 and self.communicators and sockets):
            return
        if backend_of(group):
            if gpus.are_distinct(self.gather(gpus.identity(device) if device else "")) and device:
                self.communicators.connect(group, device, sockets)
        elif device and self._backend is None and dist.get_rank() == 0 and not self._has_explained_gloo:
            self._has_explained_gloo = True
            say("not every rank has a GPU of its own, so collectives go through Gloo and not NCCL")

    def require_nccl_recovery(self) -> None:
        """Falls back to restarts if NCCL is in use, and this torch could not recover from it."""
        can_abort = self.agent and self.agent.status.can_abort
        if can_abort and not reports_errors() and self.transports.uses_nccl:
            self.update_status(can_abort=False)
            if dist.get_rank() == 0:
                say("a failure restarts all workers, as recovering from NCCL needs torch 2.7 or newer")

    def watch_for_stop(self, on_stop: Callable[[], None] | None) -> None:
        """Calls `on_stop` when the agent asks for a stop at a commit, or now if it has. None ends that."""
        with self.changed:
            self._on_stop = on_stop
            if on_stop and self.orders and self.orders.stop:
                on_stop()

    def join_next(self) -> None:
        """Waits at the elastic function for a generation, and forms its default group."""
        assert self.agent
        self._tear_down()
        self.agent.leave_generation(phase=WorkerPhase.WAITING)
        self._form_group(self.agent.next_orders(), WorkerPhase.INSIDE)

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """Swallows the error with which the generation ends, and aborts what is left of its groups."""
        try:
            yield
        except BaseException as error:
            if not (self.agent and self.transports.have_caused(error)):
                raise
            logger.info("generation %d has ended with %s", self.generation, type(error).__name__)
            log.swallowed(error)
            if not (self.has_ended or isinstance(error, Interrupted)):
                self.agent.update_status(
                    lost_peer_error="".join(traceback.format_exception(error)[-4:]).rstrip()
                )
            if self.orders and self.transports.uses_nccl:
                # An abort hands wrong results to peers, so they should have been told to stop.
                self.agent.wait_for_end()
            self.abort()
            self.orders = None
            _drop_frames(error)

    def surviving_outside(self) -> contextlib.AbstractContextManager[None]:
        """Guards our own collectives before the elastic function, which then starts with a recovery."""
        return contextlib.nullcontext() if self.in_function else self.surviving()

    def abort(self) -> None:
        """Ends every pending operation of this generation's groups. Any thread may call it."""
        self.transports.abort(Interrupted() if self.in_function else Aborted(classify.ABORTED))

    def before_teardown(self, release: Callable[[], None]) -> None:
        """Has a function called once, before this generation's groups are destroyed."""
        self._before_teardown[release] = None

    def release_groups(self) -> None:
        """Drops all of reconvene's references to this generation's groups."""
        self.control = None
        self.sets.groups.clear()
        while self._before_teardown:
            release, _ = self._before_teardown.popitem()
            release()

    def _start_under_agent(self) -> None:
        self.agent = agent = AgentClient(
            "rc.init()",
            self.changed,
            WorkerStatus(timeout=self._timeout.total_seconds()),
            error=RecoveryError,
            on_orders=self._on_orders,
            find_stall=self.transports.find_stall,
        )
        os.register_at_fork(after_in_child=self._forget_in_child)
        gloo.watch_backends(lambda: self.transports.sockets)
        waits.wrap_waits(self.transports.raise_if_aborted)
        while (orders := agent.next_orders()).mode is JoinMode.FORM_GROUP:
            with self.surviving():
                self._form_group(orders, WorkerPhase.INITIALIZING)
                self.members = self.gather(self.me)
                agent.update_status(phase=WorkerPhase.OUTSIDE)
                return
            self._tear_down()
            agent.leave_generation()
        self._take_rank(orders)
        self.members = members.assumed(int(os.environ["WORLD_SIZE"]), orders.assignment.neighbours)
        agent.update_status(generation=0, left_generation=0)
        self._make_placeholder_group()
        agent.update_status(phase=WorkerPhase.OUTSIDE)

    def _make_placeholder_group(self) -> None:
        assert self.agent
        self.has_placeholder_group = True
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        placeholder_group.init(rank, world_size, has_lost_peers=self.agent.status.generation > 0)

    def _take_rank(self, orders: Orders) -> None:
        """Takes over an assignment and its environment, except network interfaces that the script set."""
        assert self.agent and self.agent.first
        assignment = orders.assignment
        self._note_place(orders)
        given = self._given_environment or self.agent.first.assignment.variables
        for name, value in assignment.variables.items():
            is_the_scripts = name.endswith("_SOCKET_IFNAME") and os.environ.get(name) != given.get(name)
            if not is_the_scripts:
                os.environ[name] = value
        self._given_environment = {**given, **assignment.variables}

    def _note_launchers_place(self) -> None:
        self.generation += int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self.slot = int(os.environ.get("RANK", 0))

    def _note_place(self, orders: Orders) -> None:
        assignment = orders.assignment
        signing.use_secret(assignment.secret)
        self.generation, self.slot, self.id = assignment.generation, assignment.slot, assignment.run
        # A node that has only just joined knows nothing of the job's past but the generation.
        is_first_start = orders.mode is JoinMode.FORM_GROUP and assignment.generation == 1
        self.has_trained_before = not is_first_start or bool(assignment.folder)

    def _form_group(self, orders: Orders, phase: WorkerPhase) -> None:
        assert self.agent
        self._take_rank(orders)
        self.has_placeholder_group, self._inits, self.entries = False, 0, 0
        self.agent.enter_generation(phase=phase, progressed=False)
        with self.changed:
            self.orders = orders
        self._connect_under_agent()

    def _connect_without_agent(self) -> None:
        assert self._launchers_store
        store, rank, world_size = self._launchers_store
        store.set_timeout(self._timeout)
        store = dist.PrefixStore(self._store_prefix, store)
        if torch.cuda.device_count():
            self.exit_handler.watch_status()
            self.transports.communicators = Communicators(store)
        self._init_group(store, rank, world_size)

    def _connect_under_agent(self) -> None:
        self.transports.release_old_sockets()
        with self.changed:
            self.transports.sockets = sockets = gloo.GlooSockets(self.changed)
            self.check()
        if os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True":
            raise RecoveryError("recovery needs torch to be installed where `reconvene` itself is")
        store = self._connect_store(sockets)
        if torch.cuda.device_count():
            self.exit_handler.watch_status()
            self.transports.watch_nccl(
                self._connect_store, self.check, lambda error: self.update_status(lost_peer_error=error)
            )
        self._init_group(store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def _connect_store(self, sockets: gloo.GlooSockets) -> dist.Store:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = sockets.connect_store(host, port, STORE_DEADLINE)
        store.set_timeout(self._timeout)
        return dist.PrefixStore(self._store_prefix, store)

    def _init_group(self, store: dist.Store, rank: int, world_size: int) -> None:
        backend = self._backend or backends.choose(store, world_size)
        logger.info("forming the default group on %s, as rank %d of %d", backend, rank, world_size)
        c10d.init_default_group(backend, store=store, rank=rank, world_size=world_size, **self._options)
        self.control = dist.group.WORLD if "cpu:gloo" in dist.get_backend_config() else self.new_cpu_group()

    def _on_orders(self, orders: Orders) -> None:
        """Aborts or stops as the agent asks. It runs in the client's thread."""
        with self.changed:  # Or the script could enter the next generation, and have that one aborted.
            if orders is self.orders and orders.ended:
                self.abort()
            elif orders is self.orders and orders.stop and self._on_stop:
                self._on_stop()

    def _tear_down(self) -> None:
        """Destroys this generation's groups. Nothing here waits for a peer, which may be dead."""
        self.abort()
        self.orders = None
        self._destroy_groups(is_aborted=True)

    def _destroy_groups(self, *, is_aborted: bool = False) -> None:
        self.release_groups()
        if not self.has_placeholder_group:
            gc.collect()  # An old DistributedDataParallel would go on hooking into the gradients.
        if is_aborted:
            self.transports.wait_for_abort()
            self.update_status(is_aborting=True)
        self.transports.reset()

    def _forget_in_child(self) -> None:
        self.agent = self.orders = self.transports.sockets = self.transports.communicators = None


def _drop_frames(error: BaseException | None) -> None:
    """Drops an error's tracebacks, whose frames hold the old generation's tensors and groups."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


_runtime: Runtime | None = None


def is_started() -> bool:
    """Tells whether `rc.init` has returned in this process."""
    return _runtime is not None


def current() -> Runtime:
    """Returns this process's one Runtime. Raises RecoveryError before `rc.init`."""
    if _runtime is None:
        raise RecoveryError("call rc.init() first")
    return _runtime


def set_current(runtime: Runtime) -> None:
    """Makes this the process's one Runtime."""
    global _runtime
    _runtime = runtime


# The fork server imports this module, and so does these once for all workers.
framing.read_annotations(ToWorker, WorkerStatus, Identify, Welcome)
c10d.group_operations()
