"""Reduces one step's gradients in fused buckets, while the backward pass goes on.

The ranks agree on the whole step in one exchange. Its buckets then go out in a fixed order, on a group that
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

from reconvene._compat.torch.state import copy_all
from reconvene.horovod.common.exceptions import HorovodInternalError
from reconvene.horovod.core import collectives, groups
from reconvene.horovod.core.engine import Engine, Operation
from reconvene.horovod.core.negotiation import Kind, Op, RankRequest

# The first is small, so that it leaves early in the pass.
FIRST_BUCKET, LATER_BUCKETS = 1024 * 1024, 25 * 1024 * 1024

_lock = threading.RLock()
_Queue = collections.deque["CpuStep"]
# Optimizers of one layout share a group, and take turns at it.
_queues: weakref.WeakKeyDictionary[Engine, dict[str, _Queue]] = weakref.WeakKeyDictionary()


class Bucket:
    """A flat tensor in which the gradients of some parameters travel together."""

    def __init__(self, parameters: Sequence[Tensor], *, as_half: bool) -> None:
        self.parameters = parameters
        self._sizes = [parameter.numel() for parameter in parameters]
        first = parameters[0]
        dtype = torch.float16 if as_half and first.is_floating_point() else first.dtype
        self.flat = torch.empty(sum(self._sizes), dtype=dtype, device=first.device)
        self.views = self.split(self.flat)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Returns a view for each parameter into a tensor like the bucket's own."""
        pieces = flat.split(self._sizes)
        return [piece.view(each.shape) for piece, each in zip(pieces, self.parameters, strict=True)]

    def gradients(self) -> list[Tensor]:
        """Returns the gradients of its parameters."""
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]


class BucketLayout:
    """An optimizer's buckets, in the order in which a backward pass fills them. Each group stays whole."""

    def __init__(
        self, names: Mapping[Tensor, str], groups: Sequence[Sequence[Tensor]], *, as_half: bool
    ) -> None:
        position = {parameter: index for index, parameter in enumerate(reversed(list(names)))}
        group_of = {parameter: number for number, group in enumerate(groups) for parameter in group}
        # One bucket is being filled for each group, type and device.
        filling: dict[object, list[Tensor]] = {}
        room: dict[object, int] = {}
        contents: list[list[Tensor]] = []
        for parameter in position:
            key = (group_of.get(parameter), parameter.dtype, parameter.device)
            if key not in filling or (room[key] <= 0 and parameter not in group_of):
                room[key] = LATER_BUCKETS if contents else FIRST_BUCKET
                contents.append([])
                filling[key] = contents[-1]
            filling[key].append(parameter)
            room[key] -= parameter.nbytes
        contents.sort(key=lambda parameters: position[parameters[-1]])
        self.buckets = [Bucket(parameters, as_half=as_half) for parameters in contents]
        self.bucket_of = {
            each: index for index, bucket in enumerate(self.buckets) for each in bucket.parameters
        }
        self.tensors = collectives.describe([bucket.flat for bucket in self.buckets])
        self.is_on_gpu = any(bucket.flat.is_cuda for bucket in self.buckets)
        self.name = hashlib.sha256(repr([names[each] for each in self.bucket_of]).encode()).hexdigest()[:12]


class BucketStep:
    """One step's reduction. A subclass sends each bucket once all of its gradients are there."""

    def __init__(self, layout: BucketLayout, engine: Engine, request: RankRequest) -> None:
        self._layout = layout
        self._engine = engine
        self._request = request
        self._missing = [len(bucket.parameters) for bucket in layout.buckets]

    def add(self, parameter: Tensor) -> None:
        """Takes note that this parameter's gradient is final."""
        index = self._layout.bucket_of[parameter]
        bucket = self._layout.buckets[index]
        with _lock, torch.no_grad():
            self._missing[index] -= 1
            if not self._missing[index]:
                copy_all(bucket.views, bucket.gradients())
                self._on_full(bucket, index)

    def _on_full(self, bucket: Bucket, index: int) -> None:
        """Takes a bucket whose gradients are all final. The CPU's and the GPU's step each define it."""
        raise NotImplementedError


class CpuStep(BucketStep):
    """A step that is matched as a whole, and sends its buckets in order on the layout's own group."""

    def __init__(self, layout: BucketLayout, engine: Engine, request: RankRequest) -> None:
        super().__init__(layout, engine, request)
        self._group: dist.ProcessGroup | None = None
        self._works: list[dist.Work] = []
        with _lock:
            self._queue = _queues.setdefault(engine, {}).setdefault(layout.name, collections.deque())
            self._operation = engine.submit(Operation(request, on_match=self._on_match))
            self._queue.append(self)

    def finish(self) -> None:
        """Waits for the results and makes them the gradients, once every parameter is added."""
        try:
            self._engine.wait(self._operation)
        except HorovodInternalError:
            with _lock:
                if self in self._queue:
                    self._queue.remove(self)
            raise
        with _lock:
            self._advance_queue()
        if len(self._works) < len(self._layout.buckets):
            raise ValueError("another optimizer with the same parameter names is in the middle of its step")
        divisor = len(self._engine.ranks) if self._request.op is Op.Average else 1
        for bucket, work in zip(self._layout.buckets, self._works, strict=True):
            try:
                groups.wait(work)
            except RuntimeError as error:
                raise HorovodInternalError(str(error)) from error
            with torch.no_grad():
                collectives.scale(bucket.flat, self._request.scales[1], divisor)
                copy_all(bucket.gradients(), bucket.views)

    def send_full_buckets(self) -> bool:
        """Sends the next buckets for as long as they are full, and tells whether all have now gone."""
        while self._group and (index := len(self._works)) < len(self._missing) and not self._missing[index]:
            flat = self._layout.buckets[index].flat
            self._works.append(collectives.start_allreduce(self._group, flat, self._request.op))
        return len(self._works) == len(self._missing)

    def _on_full(self, bucket: Bucket, index: int) -> None:
        collectives.scale(bucket.flat, self._request.scales[0])
        self._advance_queue()

    def _on_match(self, group: dist.ProcessGroup) -> None:
        with _lock:
            self._group = group
            self._advance_queue()

    def _advance_queue(self) -> None:
        while self._queue and self._queue[0].send_full_buckets():
            self._queue.popleft()


class GpuStep(BucketStep):
    """A step that reduces each of its buckets as a named operation."""

    def __init__(self, layout: BucketLayout, engine: Engine, request: RankRequest) -> None:
        super().__init__(layout, engine, request)
        self._sent: list[tuple[Bucket, Operation]] = []

    def finish(self) -> None:
        """Waits for the results and makes them the gradients, once every parameter is added."""
        for bucket, operation in self._sent:
            (result,) = self._engine.wait(operation)
            with torch.no_grad():
                copy_all(bucket.gradients(), bucket.split(result))

    def _on_full(self, bucket: Bucket, index: int) -> None:
        step = self._request
        name = f"gradients.{step.name}.{step.instance}.{index}"
        request = RankRequest(Kind.ALLREDUCE, name, (step.tensors[index],), step.op, step.scales)
        self._sent.append((bucket, self._engine.submit(Operation(request, [bucket.flat]))))
