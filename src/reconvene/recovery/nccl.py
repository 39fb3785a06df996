"""Ends a generation's NCCL communicators, and tells which results can still be trusted.

NCCL's rules differ from Gloo's. A collective only queues a kernel, and an abort makes that kernel end as if
it had worked, with wrong output. It also releases the kernels of its peers, who may not yet know that
anything has happened. So a rank leaves a mark in the store before it aborts, and a result counts only if the
GPU has finished it and the store then has no mark. A store that is gone counts as marked.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

from reconvene import log
from reconvene._compat.torch import c10d
from reconvene._compat.torch import nccl as torch_nccl
from reconvene.diagnosis import classify
from reconvene.recovery import gpus, interruption
from reconvene.recovery.errors import Aborted
from reconvene.recovery.gloo import GlooSockets
from reconvene.worker import threads

POLL_EVERY = 0.1
# How long a GPU has to finish its work before that counts as stuck, and how long peers have to find out so.
GRACE = 0.025
MARK_DEADLINE = 2.0
JOIN_DEADLINE = 1.0
# After this long the agent is told that an abort is stuck.
ABORT_DEADLINE = 15.0
# NCCL connects each algorithm at its first use, and chooses among them by the number of elements.
WARM_UP_SIZES = (1, 256 * 1024, 8 * 1024 * 1024)
_MARK = "reconvene/aborted"

_receives_and_replays = 0

logger = log.get_logger(__name__)


@functools.cache
def _count_receives_and_replays() -> None:
    """Starts to count the other calls whose results an abort can spoil, as torch counts only collectives."""

    def counting(real: Callable[..., Any], is_on_gpu: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(real)
        def count(*arguments: Any, **keywords: Any) -> Any:
            global _receives_and_replays
            if is_on_gpu(*arguments):
                _receives_and_replays += 1
            return real(*arguments, **keywords)

        return count

    group, graph = cast(Any, dist.ProcessGroup), cast(Any, torch.cuda.CUDAGraph)
    group.recv = counting(group.recv, lambda _, tensors=(), *rest: any(each.is_cuda for each in tensors))
    graph.replay = counting(graph.replay, lambda _: True)


def backend_of(group: dist.ProcessGroup) -> Any:
    """Returns the group's backend for GPUs, of whatever class, or None if that is Gloo or missing."""
    try:
        backend = c10d.backend_of(group, torch.device("cuda"))
    except RuntimeError as error:
        log.swallowed(error)
        return None
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return None if isinstance(backend, dist.ProcessGroupGloo) else backend


def new_backend(group: dist.ProcessGroup, store: dist.Store, device: torch.device) -> Any:
    """Builds an NCCL backend on one GPU, for a group that torch does not know of."""
    kind: Any = dist.ProcessGroupNCCL
    arguments = (dist.PrefixStore("nccl", store), group.rank(), group.size(), torch_nccl.default_options())
    if kind.__name__ != "ProcessGroupNCCL2":
        return kind(*arguments)
    # From torch 2.16 it connects as it is built, and would otherwise guess the device.
    group.bound_device_id = device
    return kind(*arguments, device)


class Communicators:
    """This rank's NCCL communicators in one generation."""

    def __init__(self, store: dist.Store, connection: GlooSockets | None = None) -> None:
        """Takes the store and its `connection`. Without an agent there is none: the store may end first."""
        torch_nccl.require_gpu_names()
        _count_receives_and_replays()
        self._store = store
        self._connection = connection
        self._added: list[Any] = []  # Backends that torch does not know of.
        self._connected_ids: set[int] = set()
        self._confirmed: float = _receives_and_replays
        """How many collectives had been queued when `confirm` last succeeded."""
        self._streams: list[torch.cuda.Stream] = []
        """The script's streams, when it last called that."""
        self._is_ending = threading.Event()
        self._has_ended = threading.Event()
        self._abort_began = 0.0
        self._helpers: list[threading.Thread] = []

    @property
    def backends(self) -> list[Any]:
        """The NCCL backends of torch's groups, and those that were added."""
        return [*filter(None, map(backend_of, c10d.all_groups())), *self._added]

    @property
    def are_in_use(self) -> bool:
        """Whether CUDA has started, and there is a backend."""
        return torch.cuda.is_initialized() and bool(self.backends)

    @property
    def have_unconfirmed_work(self) -> bool:
        """Whether a collective has been queued that is not known to have ended well."""
        if self._is_ending.is_set():
            self._has_ended.wait(ABORT_DEADLINE)  # The abort confirms what it finds finished.
        return self.are_in_use and self._launched() != self._confirmed

    @property
    def are_aborted(self) -> bool:
        """Whether they are in use, and an abort has begun."""
        return self._is_ending.is_set() and self.are_in_use

    @property
    def is_aborting(self) -> bool:
        """Whether an abort has begun, and has not ended."""
        return self._is_ending.is_set() and not self._has_ended.is_set()

    @property
    def is_abort_overdue(self) -> bool:
        """Whether the abort has outlasted its deadline."""
        return time.monotonic() > self._abort_began + ABORT_DEADLINE

    def add(self, backend: Any) -> None:
        """Takes in a backend that was made without torch's knowledge."""
        self._added.append(backend)

    def remove(self, backend: Any) -> None:
        """Shuts down a backend that was added, once no peer uses it."""
        if backend in self._added:
            self._added.remove(backend)
            self._connected_ids.discard(id(backend))
            torch_nccl.shut_down(backend)

    def close(self) -> None:
        """Shuts down all backends that were added, and stops watching."""
        for backend in self._added[::-1]:
            self.remove(backend)
        self._is_ending.set()
        self._join_helpers()
        self._has_ended.set()

    def connect(self, group: dist.ProcessGroup, device: torch.device, sockets: GlooSockets) -> None:
        """Forms the group's communicator in a thread that can be left behind, as nothing wakes NCCL there."""
        backend = backend_of(group)
        if id(backend) in self._connected_ids:
            return

        def form() -> None:
            try:
                with torch.cuda.device(device):
                    group.broadcast([torch.zeros(1, device=device)], dist.BroadcastOptions()).wait()
                    for size in WARM_UP_SIZES:
                        group.allreduce([torch.zeros(size, device=device)]).wait()
            finally:
                if self._is_ending.is_set():  # The abort may have come too early to find it.
                    self._has_ended.wait(ABORT_DEADLINE)
                    _abort(backend)

        sockets.build(form)
        self._connected_ids.add(id(backend))

    def confirm(self) -> None:
        """Waits for the GPUs, and raises Aborted unless all that they have computed can be trusted."""
        launched, self._streams = self._launched(), gpus.current_streams()
        for stream in self._streams:
            stream.synchronize()
        self.check()
        self._confirmed = launched

    def check(self) -> None:
        """Raises Aborted unless what the GPUs have finished so far can be trusted."""
        if not self.are_in_use:
            return
        if error := self._error():
            raise Aborted(error)
        if self._is_ending.is_set() or self._is_marked():
            raise Aborted(classify.ABORTED)

    def watch(self, on_error: Callable[[str], None]) -> None:
        """Reports the first error or timeout of a communicator, from another thread."""

        def poll() -> None:
            while not self._is_ending.wait(POLL_EVERY):
                if (error := self._error()) and not self._is_ending.is_set():
                    on_error(error)
                    self._mark()  # The script's next call may make torch abort by itself.
                    return

        self._start_helper("errors", poll)

    def abort(self, interrupt_with: BaseException) -> None:
        """Starts to abort all of them. If that spoils a result, the script is interrupted with this error."""
        if not self._is_ending.is_set():
            logger.info("aborting NCCL's communicators")
            self._abort_began = time.monotonic()
            self._is_ending.set()
            threads.start_thread("reconvene-nccl-abort", lambda: self._abort_all(interrupt_with))

    def wait_for_abort(self, seconds: float | None = None) -> bool:
        """Returns whether the abort is over. Without a limit here, the agent keeps the deadline."""
        return self._has_ended.wait(seconds)

    def _abort_all(self, error: BaseException) -> None:
        try:
            if not self.are_in_use:
                self._mark_and_abort()
                return
            with interruption.holding_main_thread() as interrupt:
                launched = self._launched()
                if launched != self._confirmed and self._is_gpu_stuck(launched):
                    interrupt(error)
                time.sleep(max(0, self._abort_began + 2 * GRACE - time.monotonic()))
                self._mark_and_abort()
                if self._launched() != launched:  # A backward pass queues collectives from its own thread.
                    interrupt(error)
        finally:
            if self._connection:
                self._connection.cut()
                self._connection.release()
            self._join_helpers()
            self._has_ended.set()

    def _mark_and_abort(self) -> None:
        if self.are_in_use:
            self._mark()
        # All at once, as an abort waits for the whole GPU, and so for the kernels of other communicators.
        aborts = [
            threads.start_thread("reconvene-nccl-abort", functools.partial(_abort, backend))
            for backend in self.backends
        ]
        for thread in aborts:
            thread.join()

    def _is_gpu_stuck(self, launched: float) -> bool:
        """Tells whether the GPUs fail to finish within the grace. If they do finish, that is confirmed."""
        has_finished = threading.Event()

        def wait() -> None:  # In a thread that can be left behind, as any call of CUDA may block.
            with log.suppress(RuntimeError):  # CUDA has failed, or the script is capturing a graph.
                for stream in self._streams or gpus.current_streams():
                    stream.synchronize()
                has_finished.set()
                # After the grace, peers have aborted, and so may we have.
                is_in_time = time.monotonic() < self._abort_began + 2 * GRACE
                if is_in_time and not (self._error() or self._is_marked()):
                    self._confirmed = launched

        self._start_helper("probe", wait)
        return not has_finished.wait(GRACE)

    def _start_helper(self, name: str, work: Callable[[], None]) -> threading.Thread:
        self._helpers.append(thread := threads.start_thread(f"reconvene-nccl-{name}", work))
        return thread

    def _join_helpers(self) -> None:
        """Waits for our threads, as one that returns from torch while Python is ending aborts the process."""
        give_up = time.monotonic() + JOIN_DEADLINE
        for thread in self._helpers:
            thread.join(max(0, give_up - time.monotonic()))

    def _launched(self) -> float:
        """Counts the script's operations. Those on added backends are checked one by one, and left out."""
        listed = (each for each in self.backends if each not in self._added)
        # With a backend that does not count this is NaN, so there may always be more.
        return _receives_and_replays + sum(map(torch_nccl.count_collectives, listed))

    def _error(self) -> str:
        errors = set()
        for backend in self.backends:
            if hasattr(backend, "get_error"):
                with log.suppress(RuntimeError):  # Not every backend can tell.
                    errors |= {backend.get_error().name} - {"SUCCESS"}
        if not errors:
            return ""
        return classify.NCCL_TIMED_OUT if "TIMEOUT" in errors else classify.NCCL_FAILED

    def _is_marked(self) -> bool:
        if self._connection and self._connection.has_hung_up():  # Asking would make torch log a stack.
            return True
        try:
            return bool(self._store.add(_MARK, 0))
        except RuntimeError as error:
            log.swallowed(error)
            return self._connection is not None

    def _mark(self) -> None:
        def mark() -> None:
            with log.suppress(RuntimeError):  # A store that is gone needs none.
                self._store.add(_MARK, 1)

        if not (self._connection and self._connection.has_hung_up()):
            self._start_helper("mark", mark).join(MARK_DEADLINE)


def _abort(backend: Any) -> None:
    # A communicator that has failed may say so once more. If its kernels are left, the teardown is stuck.
    with log.suppress(RuntimeError):
        backend.abort()
