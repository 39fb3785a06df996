"""Matches and carries out one process set's operations on this rank, in a thread of their own.

The members work in rounds. In each they exchange the requests that are new, and then carry out those that all
have made. A rank takes part only while it waits for something, since nothing can complete without it. So an
idle job exchanges nothing.
"""

import collections
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene import log
from reconvene.console import say
from reconvene.diagnosis import classify
from reconvene.horovod.common.exceptions import HorovodInternalError
from reconvene.horovod.core import collectives, timeline
from reconvene.horovod.core.groups import PrivateGroups, wait
from reconvene.horovod.core.negotiation import Key, Kind, Match, Negotiation, RankRequest
from reconvene.horovod.core.stall_check import StallCheck
from reconvene.recovery import exchange, gpus
from reconvene.recovery.errors import Interrupted
from reconvene.recovery.runtime import Runtime

logger = log.get_logger(__name__)

MAX_FUSED = 64 * 1024 * 1024
STALL_POLL = 0.5
# The pause between rounds in which every rank waits and none asks for more. A new request here ends it.
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.05
JOIN_DEADLINE = 3.0


@dataclass(eq=False)
class Operation:
    """One call on this rank, from its request to its results or its error."""

    request: RankRequest
    tensors: Sequence[Tensor] = ()
    in_place: bool = False
    on_match: Callable[[dist.ProcessGroup], None] | None = None
    """For gradients, this is called with the group on which their owner then reduces them."""
    key: Key = field(init=False)
    match: Match = field(init=False, repr=False)
    results: list[Tensor] | None = None
    error: str = ""
    submitted: float = field(default_factory=time.time)
    began: float = field(default_factory=time.monotonic)
    """These are one moment, on the timeline's clock and on the stall check's."""
    warnings: int = 0
    gpu: torch.device | None = None
    """The GPU of its tensors, or for a join the one on which to make zeros."""
    stream: torch.cuda.Stream | None = None
    ready: torch.cuda.Event | None = None
    """These are the stream on which the script uses its tensors, and the point at which they are written."""


class Engine:
    """The thread that works for one process set. Its `ranks` are those of torch's default group."""

    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        groups: PrivateGroups,
        runtime: Runtime,
        stall_check: StallCheck,
    ) -> None:
        self.ranks = ranks
        self._name = name
        self._groups = groups
        self._runtime = runtime
        self._stall_check = stall_check
        self._changed = runtime.changed
        self._wake = threading.Event()
        self._negotiation = Negotiation(ranks)
        self._unsent: list[Operation] = []
        self._pending: dict[Key, Operation] = {}
        self._serials: collections.Counter[tuple[Kind, str]] = collections.Counter()
        self._gradient_groups: dict[str, dist.ProcessGroup] = {}
        self._zero_reductions: list[dist.Work] = []
        self._stream: torch.cuda.Stream | None = None
        """All of this engine's work on a GPU goes through it, and so runs beside the backward pass."""
        self._idle_since: float | None = 0.0
        """When it last finished carrying operations out, or None while it does so."""
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="reconvene-horovod", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        """Whether an operation is in flight."""
        return bool(self._pending)

    def submit(self, operation: Operation) -> Operation:
        """Queues an operation for the next round, and returns it."""
        kind, name = operation.request.kind, operation.request.name
        if gpu := next((tensor.device for tensor in operation.tensors if tensor.is_cuda), None):
            operation.gpu, operation.stream = gpu, torch.cuda.current_stream(gpu)
            operation.ready = operation.stream.record_event()
        with self._changed:
            self._raise_if_failed()
            operation.key = Key(kind, name, self._serials[kind, name])
            if operation.key in self._pending:
                raise ValueError(f"{operation.key} is still in flight; give this one another name")
            if kind is Kind.GRADIENTS or not (name or kind is Kind.JOIN):
                self._serials[kind, name] += 1
            self._pending[operation.key] = operation
            self._unsent.append(operation)
            self._wake.set()
        return operation

    def _is_done(self, operation: Operation) -> bool:
        has_outcome = operation.results is not None or operation.error
        return bool(has_outcome or self._failure or self._runtime.has_ended)

    def poll(self, operation: Operation) -> bool:
        """Tells whether `wait` would return at once. Until then, each call applies the stall check."""
        with self._changed:
            warning = "" if self._is_done(operation) else self._check_for_stall(operation)
        if warning:
            say(warning)
        return self._is_done(operation)

    def wait(self, operation: Operation) -> list[Tensor]:
        """Returns the operation's results. A lost peer ends the wait.

        Only the user can give it a deadline, as a peer's own code takes as long as it takes.
        """
        while not self.poll(operation):
            with self._changed:
                self._changed.wait_for(lambda: self._is_done(operation), STALL_POLL)
        if operation.error:
            raise HorovodInternalError(operation.error)
        if operation.results is None:
            self._raise_if_failed()
        assert operation.results is not None
        return operation.results

    def stop(self) -> None:
        """Fails all operations, also later ones, and tells the thread to end."""
        self._fail(HorovodInternalError("Horovod has been shut down, or this process set removed"))

    def join(self) -> bool:
        """Tells whether the thread ends in time. It does not if Gloo has lost its operation."""
        self._thread.join(JOIN_DEADLINE)
        return not self._thread.is_alive()

    def _raise_if_failed(self) -> None:
        if self._runtime.has_ended:
            raise HorovodInternalError("the job's workers have changed") from Interrupted()
        if self._failure:
            raise HorovodInternalError(str(self._failure)) from self._failure

    def _check_for_stall(self, operation: Operation) -> str:
        """Returns a warning if one is due, and fails the engine once the shutdown time has passed."""
        now, check = time.monotonic(), self._stall_check
        waited = now - operation.began
        # A rank that has joined waits for all the rest of the others' data.
        is_stalled = (
            operation.key.kind is not Kind.JOIN
            and self._idle_since is not None
            and min(waited, now - self._idle_since) >= check.shut_down_after
        )
        if not is_stalled and waited // check.warn_every <= operation.warnings:
            return ""
        operation.warnings = int(waited // check.warn_every)
        missing = self._negotiation.missing(operation.key)
        whom = f"rank {', '.join(map(str, missing))}" if missing else "the other ranks"
        what = "finish" if self._idle_since is None else "ask for"
        text = f"rank {dist.get_rank()} has waited {waited:.0f} s for {whom} to {what} {operation.key}"
        if not is_stalled:
            return text
        self._fail(HorovodInternalError(f"{classify.HOROVOD_STALLED}: {text}"))
        return ""

    def _fail(self, error: BaseException) -> None:
        logger.info("the engine of process set %s stops: %r", self._name, error)
        with self._changed:
            self._failure = self._failure or error
            self._wake.set()
            self._changed.notify_all()

    def _work(self) -> None:
        try:
            self._wake.wait()
            if not self._failure:
                with torch.no_grad():
                    self._take_rounds(self._groups.open(self._name, self.ranks))
        except BaseException as error:
            self._fail(error)
            # Only now: its frames hold the group, whose end waits for any operation that is left.
            error.__traceback__ = None
        self._gradient_groups.clear()

    def _take_rounds(self, group: dist.ProcessGroup) -> None:
        pause = 0.0
        while True:
            self._wake.wait(pause if self._pending else None)
            with self._changed:
                if self._failure:
                    return
                unsent, self._unsent = self._unsent, []
                self._wake.clear()
            ours = [self._negotiation.item_for(each.request, each.key.serial) for each in unsent]
            items = exchange.gather(ours, group)
            if batches := _fused(self._negotiation.take_round(items)):
                with self._changed:
                    if self._failure:  # The script has been told. The group closes, which tells a late rank.
                        return
                    self._idle_since = None
                for batch in batches:
                    self._carry_out(batch, group)
                self._idle_since = time.monotonic()
            pause = 0.0 if any(items) else min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)

    def _carry_out(self, batch: list[Match], group: dist.ProcessGroup) -> None:
        began = time.time()
        ours = [self._pending[match.key] if group.rank() in match.requests else None for match in batch]
        on_gpu = any(info.device == "cuda" for m in batch if not m.error for info in m.request.tensors)
        with self._on_gpu(group, ours) if on_gpu else contextlib.nullcontext() as gpu:
            results: list[Tensor] = []
            if not batch[0].error:  # A match with an error is alone in its batch.
                inputs = [_inputs(match, each, gpu) for match, each in zip(batch, ours, strict=True)]
                results = self._results(batch[0], ours[0], [*itertools.chain(*inputs)], group)
            shares = _split_results(results, batch, ours)
        with self._changed:
            for match, operation, share in zip(batch, ours, shares, strict=True):
                if operation:
                    del self._pending[match.key]
                    # Before it has results, since a script that sees them may close the trace.
                    timeline.record(match.key, operation.submitted, began)
                    operation.match, operation.error, operation.results = match, match.error, share
            self._changed.notify_all()

    @contextlib.contextmanager
    def _on_gpu(self, group: dist.ProcessGroup, ours: list[Operation | None]) -> Iterator[torch.device]:
        """Runs the block on this engine's stream, and raises unless its results can be trusted."""
        if self._stream is None:
            with self._changed:
                known = [each.gpu for each in (*ours, *self._pending.values()) if each and each.gpu]
            device = known[0] if known else gpus.own_device("cuda")
            self._groups.add_gpu(group, device)
            self._stream = torch.cuda.Stream(device, priority=-1)
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield self._stream.device
            gpus.synchronize()
        self._groups.check()

    def _results(
        self, match: Match, operation: Operation | None, tensors: list[Tensor], group: dist.ProcessGroup
    ) -> list[Tensor]:
        match match.key.kind:
            case Kind.ALLREDUCE:
                return collectives.allreduce(group, match.request, tensors)
            case Kind.BROADCAST:
                return collectives.broadcast(group, self.ranks.index(match.request.root), tensors)
            case Kind.ALLGATHER:
                return collectives.allgather(group, match, tensors)
            case Kind.ALLTOALL:
                return collectives.alltoall(group, match, tensors)
            case Kind.REDUCESCATTER:
                return collectives.reducescatter(group, match, tensors)
            case Kind.GRADIENTS:
                self._start_gradients(match, operation, tensors)
            case Kind.JOIN:
                self._serials.clear()  # Those that joined early have counted fewer calls.
                while self._zero_reductions:
                    wait(self._zero_reductions.pop())
        return []

    def _start_gradients(self, match: Match, operation: Operation | None, zeros: list[Tensor]) -> None:
        if (name := match.key.name) not in self._gradient_groups:
            self._gradient_groups[name] = self._groups.open(f"{self._name}/{name}", self.ranks)
        group = self._gradient_groups[name]
        if operation and operation.on_match:
            operation.on_match(group)
        # Without waiting, since the others may need us for a named operation in the middle of their step.
        self._zero_reductions = [work for work in self._zero_reductions if not work.is_completed()]
        self._zero_reductions += [
            collectives.start_allreduce(group, each, match.request.op) for each in zeros
        ]


def _inputs(match: Match, operation: Operation | None, gpu: torch.device | None) -> Sequence[Tensor]:
    """Returns the operation's tensors once they are written. A model may span GPUs, but a group has one."""
    if operation is None:  # This rank has joined.
        return [collectives.zeros(info, gpu) for info in match.request.tensors]
    if operation.ready:
        operation.ready.synchronize()
    return [tensor.to(gpu) if tensor.is_cuda else tensor for tensor in operation.tensors]


def _split_results(
    results: list[Tensor], batch: list[Match], ours: list[Operation | None]
) -> list[list[Tensor]]:
    """Returns each operation's part of a batch's results, in the tensors or on the device that it wants."""
    rest = iter(results)
    counts = [len(match.request.tensors) for match in batch] if len(batch) > 1 else [len(results)]
    shares = [list(itertools.islice(rest, count)) for count in counts]
    for operation, share in zip(ours, shares, strict=True):
        if operation and operation.in_place and share:
            for tensor, result in zip(operation.tensors, share, strict=True):
                tensor.data.copy_(result)
            share[:] = operation.tensors
        elif operation and operation.stream:
            for index, tensor in enumerate(operation.tensors):
                if share and tensor.is_cuda:
                    share[index] = share[index].to(tensor.device)
                    if tensor.device == operation.gpu:
                        # Or the engine could reuse its memory while the script's kernels still read it.
                        share[index].record_stream(operation.stream)
    return shares


def _fused(matches: list[Match]) -> list[list[Match]]:
    """Cuts the matches into batches, in which neighbouring allreduces of one kind travel as one."""
    batches: list[list[Match]] = []
    last, room = None, 0
    for match in matches:
        request = match.request
        can_fuse = request.kind is Kind.ALLREDUCE and not match.error
        reduction = (request.op, request.scales) if can_fuse else None
        size = sum(math.prod(info.shape) * getattr(torch, info.dtype).itemsize for info in request.tensors)
        if not can_fuse or reduction != last or size > room:
            batches.append([])
            last, room = reduction, MAX_FUSED
        batches[-1].append(match)
        room -= size
    return batches
