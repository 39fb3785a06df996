"""One process set's operations on this rank, in a thread of their own.

The members work in rounds. In each they exchange the requests that are new, and then carry out those that all
have made. A rank takes part only while it waits for something, since nothing can complete without it. So an
idle job exchanges nothing.
"""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene.console import say
from reconvene.diagnosis import classify
from reconvene.horovod.common.exceptions import HorovodInternalError
from reconvene.horovod.core import collectives, groups, timeline
from reconvene.horovod.core.negotiation import Key, Kind, Match, Negotiation, Request
from reconvene.horovod.core.stall_check import StallCheck
from reconvene.recovery import exchange, gpus
from reconvene.recovery.errors import Interrupted
from reconvene.recovery.runtime import Runtime

MAX_FUSED = 64 * 1024 * 1024
STALL_POLL = 0.5
# Between rounds in which every rank waits and none has news. News of our own ends it.
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.05
JOIN_DEADLINE = 3.0
_NO_GPU = contextlib.nullcontext()


@dataclass(eq=False)
class Operation:
    request: Request
    tensors: Sequence[Tensor] = ()
    in_place: bool = False
    on_match: Callable[[dist.ProcessGroup], None] | None = None
    """For gradients, which their owner reduces on a lane of their own."""
    key: Key = field(init=False)
    match: Match | None = None
    results: list[Tensor] | None = None
    error: str = ""
    submitted: float = field(default_factory=time.time)
    began: float = field(default_factory=time.monotonic)
    warnings: int = 0
    gpu: torch.device | None = None
    """The GPU of its tensors, or for a join the one on which to stand in."""
    stream: torch.cuda.Stream | None = None
    ready: torch.cuda.Event | None = None
    """These are the stream on which the script uses its tensors, and the point at which they are written."""


class Engine:
    def __init__(
        self, name: str, ranks: Sequence[int], all_lanes: groups.Lanes, run: Runtime, stall_check: StallCheck
    ) -> None:
        self.ranks = ranks
        self._name = name
        self._lanes = all_lanes
        self._run = run
        self._stall_check = stall_check
        self._changed = run.changed
        self._has_news = threading.Event()
        self._negotiation = Negotiation(ranks)
        self._news: list[Operation] = []
        self._pending: dict[Key, Operation] = {}
        self._serials: collections.Counter[tuple[Kind, str]] = collections.Counter()
        self._gradient_lanes: dict[str, dist.ProcessGroup] = {}
        self._standing_in: list[dist.Work] = []
        self._stream: torch.cuda.Stream | None = None
        """All of this engine's work on a GPU goes through it, and so runs beside the backward pass."""
        self._idle_since: float | None = 0.0
        """When it last finished carrying operations out, or None while it does so."""
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="reconvene-horovod", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def submit(self, operation: Operation) -> Operation:
        kind, name = operation.request[:2]
        if gpu := next((tensor.device for tensor in operation.tensors if tensor.is_cuda), None):
            operation.gpu, operation.stream = gpu, torch.cuda.current_stream(gpu)
            operation.ready = operation.stream.record_event()
        with self._changed:
            self._check()
            operation.key = Key(kind, name, self._serials[kind, name])
            if operation.key in self._pending:
                raise ValueError(f"{operation.key} is still in flight; give this one another name")
            if kind is Kind.GRADIENTS or not (name or kind is Kind.JOIN):
                self._serials[kind, name] += 1
            self._pending[operation.key] = operation
            self._news.append(operation)
            self._has_news.set()
        return operation

    def _is_done(self, operation: Operation) -> bool:
        return bool(operation.results is not None or operation.error or self._failure or self._run.has_ended)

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
            self._check()
        assert operation.results is not None
        return operation.results

    def stop(self) -> None:
        self._fail(HorovodInternalError("Horovod has been shut down, or this process set removed"))

    def join(self) -> bool:
        """False if it is stuck in an operation that Gloo has lost."""
        self._thread.join(JOIN_DEADLINE)
        return not self._thread.is_alive()

    def _check(self) -> None:
        if self._run.has_ended:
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
        with self._changed:
            self._failure = self._failure or error
            self._has_news.set()
            self._changed.notify_all()

    def _work(self) -> None:
        try:
            self._has_news.wait()
            if not self._failure:
                with torch.no_grad():
                    self._take_rounds(self._lanes.open(self._name, self.ranks))
        except BaseException as error:
            self._fail(error)
            # Only now: its frames hold the lane, whose end waits for any operation that is left.
            error.__traceback__ = None
        self._gradient_lanes.clear()

    def _take_rounds(self, lane: dist.ProcessGroup) -> None:
        pause = 0.0
        while True:
            self._has_news.wait(pause if self._pending else None)
            with self._changed:
                if self._failure:
                    return
                news, self._news = self._news, []
                self._has_news.clear()
            items = exchange.gather([self._negotiation.item_for(o.request, o.key.serial) for o in news], lane)
            if batches := _fused(self._negotiation.take_round(items)):
                with self._changed:
                    if self._failure:  # The script has been told. The lane closes, which tells a late rank.
                        return
                    self._idle_since = None
                for batch in batches:
                    self._carry_out(batch, lane)
                self._idle_since = time.monotonic()
            pause = 0.0 if any(items) else min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)

    def _carry_out(self, batch: list[Match], lane: dist.ProcessGroup) -> None:
        began = time.time()
        ours = [self._pending[match.key] if lane.rank() in match.requests else None for match in batch]
        forms = [form for match in batch if not match.error for form in match.request.forms]
        with self._on_gpu(lane, ours) if any(form.device == "cuda" for form in forms) else _NO_GPU as gpu:
            given = [
                _inputs(operation, gpu)
                if operation
                else [collectives.zeros_like(form, gpu) for form in match.request.forms]
                for match, operation in zip(batch, ours, strict=True)
                if not match.error
            ]
            results = self._results(batch[0], ours[0], [*itertools.chain(*given)], lane) if given else []
            shares = _share_out(results, batch, ours)
        with self._changed:
            for match, operation, share in zip(batch, ours, shares, strict=True):
                if operation:
                    del self._pending[match.key]
                    operation.match, operation.error, operation.results = match, match.error, share
                    timeline.note(match.key, operation.submitted, began)
            self._changed.notify_all()

    @contextlib.contextmanager
    def _on_gpu(self, lane: dist.ProcessGroup, ours: list[Operation | None]) -> Iterator[torch.device]:
        """Runs the block on this engine's stream, and raises unless its results can be trusted."""
        if self._stream is None:
            with self._changed:
                known = [each.gpu for each in (*ours, *self._pending.values()) if each and each.gpu]
            device = known[0] if known else gpus.own_device("cuda")
            self._lanes.add_gpu(lane, device)
            self._stream = torch.cuda.Stream(device, priority=-1)
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield self._stream.device
            gpus.synchronize()
        self._lanes.check()

    def _results(
        self, match: Match, operation: Operation | None, tensors: list[Tensor], lane: dist.ProcessGroup
    ) -> list[Tensor]:
        match match.key.kind:
            case Kind.ALLREDUCE:
                return collectives.allreduce(lane, match.request, tensors)
            case Kind.BROADCAST:
                return collectives.broadcast(lane, self.ranks.index(match.request.root), tensors)
            case Kind.ALLGATHER | Kind.ALLTOALL | Kind.REDUCESCATTER:
                found: list[Tensor] = getattr(collectives, match.key.kind)(lane, match, tensors)
                return found
            case Kind.GRADIENTS:
                self._open_gradients(match, operation, tensors)
            case Kind.JOIN:
                self._serials.clear()  # Those that joined early have counted fewer calls.
                while self._standing_in:
                    groups.wait(self._standing_in.pop())
        return []

    def _open_gradients(self, match: Match, operation: Operation | None, zeros: list[Tensor]) -> None:
        if (name := match.key.name) not in self._gradient_lanes:
            self._gradient_lanes[name] = self._lanes.open(f"{self._name}/{name}", self.ranks)
        lane = self._gradient_lanes[name]
        if operation and operation.on_match:
            operation.on_match(lane)
        # Without waiting, since the others may need us for a named operation in the middle of their step.
        self._standing_in = [work for work in self._standing_in if not work.is_completed()]
        self._standing_in += [collectives.start_reduction(lane, each, match.request.op) for each in zeros]


def _inputs(operation: Operation, gpu: torch.device | None) -> Sequence[Tensor]:
    """Returns the operation's tensors once they are written. A model may span GPUs, but a lane has one."""
    if operation.ready:
        operation.ready.synchronize()
    return [tensor.to(gpu) if tensor.is_cuda else tensor for tensor in operation.tensors]


def _share_out(results: list[Tensor], batch: list[Match], ours: list[Operation | None]) -> list[list[Tensor]]:
    rest = iter(results)
    counts = [len(match.request.forms) for match in batch] if len(batch) > 1 else [len(results)]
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
    """Neighbouring reductions of one sort become one."""
    batches: list[list[Match]] = []
    last, room = None, 0
    for match in matches:
        request = match.request
        sort = (request.op, request.scales) if request.kind is Kind.ALLREDUCE and not match.error else None
        size = sum(
            torch.Size(form.shape).numel() * getattr(torch, form.dtype).itemsize for form in request.forms
        )
        if sort is None or sort != last or size > room:
            batches.append([])
            last, room = sort, MAX_FUSED
        batches[-1].append(match)
        room -= size
    return batches
