"""Operations in flight: their arguments checked, and their results to be had by number."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reconvene.horovod.common.exceptions import HorovodInternalError
from reconvene.horovod.common.process_sets import ProcessSet
from reconvene.horovod.common.util import num_rank_is_power_2
from reconvene.horovod.core import collectives, world
from reconvene.horovod.core.engine import Engine, Operation
from reconvene.horovod.core.negotiation import Kind, Op, Request

_REDUCIBLE = (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOVABLE = (*_REDUCIBLE, torch.uint8, torch.int8, torch.int16)
_NEED_ROWS = (Kind.ALLGATHER, Kind.ALLTOALL, Kind.REDUCESCATTER)
# The result of an operation on one tensor.
ONLY = operator.itemgetter(0)


@dataclass
class Pending:
    engine: Engine
    operation: Operation
    shape_result: Callable[[list[Tensor]], Any] = list

    def wait(self) -> Any:
        return self.shape_result(self.engine.wait(self.operation))


_numbers = itertools.count(1)
_pending: dict[int, Pending] = {}


def start(
    kind: Kind,
    tensors: Sequence[Tensor],
    name: str | None,
    where: ProcessSet,
    in_place: bool = False,
    gpu: torch.device | None = None,
    **details: Any,
) -> Pending:
    engine = world.current().engine(where.slots, kind)
    request = Request(kind, name or "", tuple(map(collectives.form_of, tensors)), **details)
    if request.op is Op.Adasum and where.slots is not None:
        raise NotImplementedError("Adasum does not support non-global process sets yet.")
    if request.op is Op.Adasum and not num_rank_is_power_2(len(engine.ranks)):
        raise NotImplementedError("Running Adasum with non-power of 2 ranks is not supported yet.")
    return Pending(engine, engine.submit(Operation(request, tensors, in_place, gpu=gpu)))


def checked(kind: Kind, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    allowed = _REDUCIBLE if kind in (Kind.ALLREDUCE, Kind.REDUCESCATTER) else _MOVABLE
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
            raise ValueError(f"{kind} takes dense tensors, not {type(tensor).__name__}")
        if tensor.dtype not in (_MOVABLE if tensor.is_cuda else allowed):
            raise ValueError(f"Tensor type {tensor.type()} is not supported. {kind} takes no {tensor.dtype}.")
        if not tensor.is_contiguous():
            raise ValueError(f"Tensor is required to be contiguous. Call .contiguous() before {kind}.")
        if kind in _NEED_ROWS and not tensor.dim():
            raise HorovodInternalError(f"tried to {kind} a rank-zero tensor; it needs at least one dimension")
    return list(tensors)


def register(pending: Pending) -> int:
    world.current().run.before_teardown(_pending.clear)  # They would hold that generation's tensors.
    _pending[number := next(_numbers)] = pending
    return number


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once."""
    if handle not in _pending:
        raise ValueError(f"the handle {handle!r} is unknown, or has been synchronized")
    pending = _pending[handle]
    return pending.engine.poll(pending.operation)


def synchronize(handle: int) -> Any:
    """The result. The handle is then free, and an unknown one gives None."""
    pending = _pending.pop(handle, None)
    return None if pending is None else pending.wait()
