"""Checks the arguments of operations and starts them, and keeps those in flight under their handles."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reconvene.horovod.common.exceptions import HorovodInternalError
from reconvene.horovod.common.process_sets import ProcessSet
from reconvene.horovod.common.util import num_rank_is_power_2
from reconvene.horovod.core import collectives
from reconvene.horovod.core.engine import Engine, Operation
from reconvene.horovod.core.negotiation import Kind, Op, RankRequest, Scales
from reconvene.horovod.core.world import current_world

Splits = Sequence[int] | Tensor | None
Unpack = Callable[[list[Tensor]], Any]

_REDUCIBLE = (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOVABLE = (*_REDUCIBLE, torch.uint8, torch.int8, torch.int16)
_NEED_ROWS = (Kind.ALLGATHER, Kind.ALLTOALL, Kind.REDUCESCATTER)
_FIRST: Unpack = operator.itemgetter(0)


class InFlight(NamedTuple):
    """An operation that has been started, and the engine that has it."""

    engine: Engine
    operation: Operation

    def wait(self) -> list[Tensor]:
        """Returns the operation's results, once it has them."""
        return self.engine.wait(self.operation)

    def handle(self, unpack: Unpack = _FIRST) -> int:
        """Returns a new handle, for which `synchronize` gives what `unpack` makes of the results."""
        # Handles that are never synchronised would keep their tensors beyond this generation.
        current_world().runtime.before_teardown(_by_handle.clear)
        handle = next(_handles)
        _by_handle[handle] = self, unpack
        return handle


_handles = itertools.count(1)
_by_handle: dict[int, tuple[InFlight, Unpack]] = {}


def poll(handle: int) -> bool:
    """Tells whether `synchronize` would return at once. Raises ValueError for an unknown handle."""
    if handle not in _by_handle:
        raise ValueError(f"the handle {handle!r} is unknown, or has been synchronized")
    (engine, operation), _ = _by_handle[handle]
    return engine.poll(operation)


def synchronize(handle: int) -> Any:
    """Waits for an `_async` operation, frees its handle, and returns its result, or None if it is unknown."""
    if entry := _by_handle.pop(handle, None):
        in_flight, unpack = entry
        return unpack(in_flight.wait())
    return None


def start(
    kind: Kind,
    tensors: Sequence[Tensor],
    name: str | None,
    process_set: ProcessSet,
    in_place: bool = False,
    gpu: torch.device | None = None,
    **fields: Any,
) -> InFlight:
    """Starts an operation on tensors of any type. The `fields` go into its request."""
    engine = current_world().engine(process_set.slots, kind)
    request = RankRequest(kind, name or "", collectives.describe(tensors), **fields)
    if request.op is Op.Adasum and process_set.slots is not None:
        raise NotImplementedError("Adasum does not support non-global process sets yet.")
    if request.op is Op.Adasum and not num_rank_is_power_2(len(engine.ranks)):
        raise NotImplementedError("Running Adasum with non-power of 2 ranks is not supported yet.")
    return InFlight(engine, engine.submit(Operation(request, tensors, in_place, gpu=gpu)))


def start_reduction(
    kind: Kind,
    tensors: Sequence[Tensor],
    name: str | None,
    op: int,
    scales: Scales,
    process_set: ProcessSet,
    in_place: bool = False,
) -> InFlight:
    """Starts an allreduce or a reducescatter."""
    op, scales = Op(op), (float(scales[0]), float(scales[1]))
    if op is Op.Adasum and kind is Kind.REDUCESCATTER:
        raise HorovodInternalError("Reducescatter does not support Adasum.")
    return start(kind, _checked(kind, tensors), name, process_set, in_place, op=op, scales=scales)


def start_allgather(tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> InFlight:
    """Starts an allgather, in which a scalar counts as one row."""
    rows = [each.reshape(1) if isinstance(each, Tensor) and not each.dim() else each for each in tensors]
    return start(Kind.ALLGATHER, _checked(Kind.ALLGATHER, rows), name, process_set)


def start_broadcast(
    tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet, in_place: bool = False
) -> InFlight:
    """Starts a broadcast of one tensor."""
    tensors, root = _checked(Kind.BROADCAST, [tensor]), torch_root(root_rank, process_set)
    return start(Kind.BROADCAST, tensors, name, process_set, in_place, root=root)


def torch_root(root_rank: int, process_set: ProcessSet) -> int:
    """Returns torch's rank for the root of a broadcast. Raises ValueError unless that is in the set."""
    world = current_world()
    root = world.root(root_rank, process_set.slots)
    if root not in process_set.ranks:
        raise ValueError(f"the root rank {root_rank} is not among the ranks {process_set.ranks}")
    return world.members[root].rank


def start_alltoall(tensor: Tensor, splits: Splits, name: str | None, process_set: ProcessSet) -> InFlight:
    """Starts an alltoall, whose second result counts the rows from each rank."""
    tensors = _checked(Kind.ALLTOALL, [tensor])
    rows, size = len(tensor), len(process_set.ranks)
    if splits is None and rows % size:
        raise ValueError(f"without splits, the tensor's {rows} rows must be a multiple of the size {size}")
    if isinstance(splits, Tensor) and (splits.dim() != 1 or splits.dtype is not torch.int32):
        raise ValueError("splits must be a list, or a tensor of int32 with one dimension")
    counts = (rows // size,) * size if splits is None else tuple(map(int, splits))
    if len(counts) != size or min(counts) < 0 or sum(counts) > rows:
        raise ValueError(f"splits must be {size} counts that add up to at most {rows}, not {list(counts)}")
    return start(Kind.ALLTOALL, tensors, name, process_set, splits=counts)


def _checked(kind: Kind, tensors: Sequence[Tensor]) -> list[Tensor]:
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
