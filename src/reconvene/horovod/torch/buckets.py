"""One step's gradients, reduced in fused buckets while the backward pass goes on.

The ranks agree on the whole step in one exchange. Its buckets then go out in a fixed order, on a lane that
nothing else uses, so they need no more agreement. On a GPU they go through the engine instead, as ranks that
use two NCCL communicators in different orders can deadlock.
"""

import collections
import hashlib
import threading
import weakref
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene.horovod.common.exceptions import HorovodInternalError
from reconvene.horovod.core import collectives, groups
from reconvene.horovod.core.engine import Engine, Operation
from reconvene.horovod.core.negotiation import Kind, Op, Request

# The first is small, so that it leaves early in the pass.
FIRST_BUCKET, LATER_BUCKETS = 1024 * 1024, 25 * 1024 * 1024

_lock = threading.RLock()
_queues: weakref.WeakKeyDictionary[Engine, dict[str, collections.deque["Step"]]] = weakref.WeakKeyDictionary()
"""Optimizers of one layout share a lane, and take turns at it."""


class Bucket:
    def __init__(self, parameters: Sequence[Tensor], *, as_half: bool) -> None:
        self.parameters = parameters
        first, sizes = parameters[0], [parameter.numel() for parameter in parameters]
        dtype = torch.float16 if as_half and first.is_floating_point() else first.dtype
        self.flat = torch.empty(sum(sizes), dtype=dtype, device=first.device)
        self.views = self.split(self.flat)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Returns a view for each parameter into a tensor like the bucket's own."""
        pieces = flat.split([parameter.numel() for parameter in self.parameters])
        return [piece.view(each.shape) for piece, each in zip(pieces, self.parameters, strict=True)]

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]


class Layout:
    """`groups` are kept together as they are. The rest go in the order in which a backward pass ends them."""

    def __init__(
        self, names: Mapping[Tensor, str], groups: Sequence[Sequence[Tensor]], *, as_half: bool
    ) -> None:
        place = {parameter: index for index, parameter in enumerate(reversed(list(names)))}
        group_of = {parameter: number for number, group in enumerate(groups) for parameter in group}
        filling: dict[object, list[Tensor]] = {}
        room: dict[object, int] = {}
        chosen: list[list[Tensor]] = []
        for parameter in place:
            sort = (group_of.get(parameter), parameter.dtype, parameter.device)
            if sort not in filling or (room[sort] <= 0 and parameter not in group_of):
                room[sort] = LATER_BUCKETS if chosen else FIRST_BUCKET
                chosen.append([])
                filling[sort] = chosen[-1]
            filling[sort].append(parameter)
            room[sort] -= parameter.nbytes
        chosen.sort(key=lambda parameters: place[parameters[-1]])
        self.buckets = [Bucket(parameters, as_half=as_half) for parameters in chosen]
        self.bucket_of = {
            each: index for index, bucket in enumerate(self.buckets) for each in bucket.parameters
        }
        self.forms = tuple(collectives.form_of(bucket.flat) for bucket in self.buckets)
        self.is_on_gpu = any(bucket.flat.is_cuda for bucket in self.buckets)
        self.name = hashlib.sha256(repr([names[each] for each in self.bucket_of]).encode()).hexdigest()[:12]


class Step:
    def __init__(
        self, layout: Layout, engine: Engine, op: Op, scales: tuple[float, float], twin: int
    ) -> None:
        self.engine = engine
        self._layout = layout
        self._op = op
        self._scales = scales
        self._missing = [len(bucket.parameters) for bucket in layout.buckets]
        self._lane: dist.ProcessGroup | None = None
        self._works: list[dist.Work] = []
        request = Request(Kind.GRADIENTS, layout.name, layout.forms, op, scales, twin=twin)
        with _lock:
            self._queue = _queues.setdefault(engine, {}).setdefault(layout.name, collections.deque())
            self._operation = engine.submit(Operation(request, on_match=self._matched))
            self._queue.append(self)

    def add(self, parameter: Tensor) -> None:
        bucket = self._layout.buckets[index := self._layout.bucket_of[parameter]]
        with _lock, torch.no_grad():
            self._missing[index] -= 1
            if not self._missing[index]:
                torch._foreach_copy_(bucket.views, bucket.gradients())
                collectives.scale(bucket.flat, self._scales[0])
                self._send()

    def finish(self) -> None:
        """Once every parameter is added."""
        try:
            self.engine.wait(self._operation)
        except HorovodInternalError:
            with _lock:
                self._queue.remove(self) if self in self._queue else None
            raise
        with _lock:
            self._send()
        if len(self._works) < len(self._layout.buckets):
            raise ValueError("another optimizer with the same parameter names is in the middle of its step")
        divisor = len(self.engine.ranks) if self._op is Op.Average else 1
        for bucket, work in zip(self._layout.buckets, self._works, strict=True):
            try:
                groups.wait(work)
            except RuntimeError as error:
                raise HorovodInternalError(str(error)) from error
            with torch.no_grad():
                collectives.scale(bucket.flat, self._scales[1], divisor)
                torch._foreach_copy_(bucket.gradients(), bucket.views)

    def _matched(self, lane: dist.ProcessGroup) -> None:
        with _lock:
            self._lane = lane
            self._send()

    def _send(self) -> None:
        while self._queue and (step := self._queue[0])._lane:
            buckets, sent = step._layout.buckets, len(step._works)
            if sent == len(buckets):
                self._queue.popleft()
            elif step._missing[sent]:
                return
            else:
                step._works.append(collectives.start_reduction(step._lane, buckets[sent].flat, step._op))


class GpuStep:
    """Reduces each of a step's buckets as a named operation, once its gradients are there."""

    def __init__(
        self, layout: Layout, engine: Engine, op: Op, scales: tuple[float, float], twin: int
    ) -> None:
        self._layout = layout
        self._engine = engine
        self._request = Request(Kind.ALLREDUCE, f"gradients.{layout.name}.{twin}", (), op, scales)
        self._missing = [len(bucket.parameters) for bucket in layout.buckets]
        self._sent: list[tuple[Bucket, Operation]] = []

    def add(self, parameter: Tensor) -> None:
        bucket = self._layout.buckets[index := self._layout.bucket_of[parameter]]
        with _lock, torch.no_grad():
            self._missing[index] -= 1
            if not self._missing[index]:
                torch._foreach_copy_(bucket.views, bucket.gradients())
                name, forms = f"{self._request.name}.{index}", (self._layout.forms[index],)
                operation = Operation(self._request._replace(name=name, forms=forms), [bucket.flat])
                self._sent.append((bucket, self._engine.submit(operation)))

    def finish(self) -> None:
        """Waits for the results and makes them the gradients, once every parameter is added."""
        for bucket, operation in self._sent:
            (result,) = self._engine.wait(operation)
            with torch.no_grad():
                torch._foreach_copy_(bucket.gradients(), bucket.split(result))
