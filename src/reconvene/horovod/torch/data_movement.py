"""The operations that only move data or wait: allgather, broadcast, alltoall, barrier and join."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.core import collectives, world
from reconvene.horovod.core.negotiation import Kind, Op
from reconvene.horovod.torch import handles
from reconvene.horovod.torch.differentiable import differentiable

Splits = Sequence[int] | Tensor | None


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    return grouped_allgather([tensor], name, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    rows: list[list[int]] = []

    def forward(given: Sequence[Tensor]) -> list[Tensor]:
        pending = _allgather(given, name, process_set)
        results: list[Tensor] = pending.wait()
        assert pending.operation.match
        rows.extend(collectives.rows_by_rank(pending.operation.match, index) for index in range(len(given)))
        return results

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        means, ours = _mean(gradients, process_set), process_set.rank() or 0
        return [mean.split(counts)[ours] for mean, counts in zip(means, rows, strict=True)]

    return differentiable(forward, backward, tensors)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    pending = _allgather([tensor], name, process_set)
    pending.shape_result = handles.ONLY
    return handles.register(pending)


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return handles.register(_allgather(tensors, name, process_set))


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    def forward(given: Sequence[Tensor]) -> list[Tensor]:
        return [_broadcast(given[0], root_rank, name, process_set, in_place=False).wait()]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        (mean,) = _mean(gradients, process_set)
        return [mean if world.current().rank == root_rank else torch.zeros_like(mean)]

    return differentiable(forward, backward, [tensor])[0]


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    _broadcast(tensor, root_rank, name, process_set, in_place=True).wait()
    return tensor


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return handles.register(_broadcast(tensor, root_rank, name, process_set, in_place=False))


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return handles.register(_broadcast(tensor, root_rank, name, process_set, in_place=True))


def start_broadcast(
    tensors: Sequence[Tensor], root_rank: int, name: str | None, where: ProcessSet, *, in_place: bool
) -> handles.Pending:
    """Of any type."""
    root = real_root(root_rank, where)
    if root not in where.ranks:
        raise ValueError(f"the root rank {root_rank} is not among the ranks {where.ranks}")
    return handles.start(
        Kind.BROADCAST, tensors, name, where, in_place, root=world.current().in_torch([root])[0]
    )


def real_root(root_rank: int, where: ProcessSet) -> int:
    stand_in = world.current().stands_for_rank_0
    return stand_in if stand_in is not None and root_rank == 0 and where.slots is None else root_rank


def alltoall(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    received: list[Tensor] = []

    def forward(given: Sequence[Tensor]) -> list[Tensor]:
        result, counts = _alltoall(given[0], splits, name, process_set).wait()
        received.append(counts)
        return [result]

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        returned = alltoall(gradients[0], received[0], process_set=process_set)[0]
        return [torch.cat([returned, returned.new_zeros(len(tensor) - len(returned), *tensor.shape[1:])])]

    (result,) = differentiable(forward, backward, [tensor])
    return result if splits is None else (result, received[0])


def alltoall_async(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return handles.register(_alltoall(tensor, splits, name, process_set))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    handles.start(Kind.BARRIER, [], None, process_set).wait()


def join(device: int = -1) -> int:
    """Stands in with zeros in the others' allreduces until all have joined. Returns the last that did.

    Zeros for GPU tensors are made on the GPU that this rank has used, or before that on `device`.
    """
    gpu = torch.device("cuda", device) if device >= 0 else None
    began, pending = time.monotonic(), handles.start(Kind.JOIN, [], None, global_process_set, gpu=gpu)
    pending.wait()
    assert pending.operation.match
    # All are let go together, so the last has waited the shortest. That needs no common clock.
    waits = allgather(torch.tensor(time.monotonic() - began, device="cpu"), "join").tolist()
    return min(sorted(pending.operation.match.latest), key=waits.__getitem__)


def _mean(tensors: list[Tensor], where: ProcessSet) -> list[Tensor]:
    means: list[Tensor] = handles.start(Kind.ALLREDUCE, tensors, None, where, op=Op.Average).wait()
    return means


def _allgather(tensors: Sequence[Tensor], name: str | None, where: ProcessSet) -> handles.Pending:
    # A scalar counts as one row.
    rows = [each.reshape(1) if isinstance(each, Tensor) and not each.dim() else each for each in tensors]
    return handles.start(Kind.ALLGATHER, handles.checked(Kind.ALLGATHER, rows), name, where)


def _broadcast(
    tensor: Tensor, root: int, name: str | None, where: ProcessSet, *, in_place: bool
) -> handles.Pending:
    pending = start_broadcast(handles.checked(Kind.BROADCAST, [tensor]), root, name, where, in_place=in_place)
    pending.shape_result = handles.ONLY
    return pending


def _alltoall(tensor: Tensor, splits: Splits, name: str | None, where: ProcessSet) -> handles.Pending:
    (tensor,), size = handles.checked(Kind.ALLTOALL, [tensor]), len(where.ranks)
    if splits is None and len(tensor) % size:
        raise ValueError(
            f"without splits, the tensor's {len(tensor)} rows must be a multiple of the size {size}"
        )
    if isinstance(splits, Tensor) and (splits.dim() != 1 or splits.dtype is not torch.int32):
        raise ValueError("splits must be a list, or a tensor of int32 with one dimension")
    counts = (len(tensor) // size,) * size if splits is None else tuple(map(int, splits))
    if len(counts) != size or min(counts) < 0 or sum(counts) > len(tensor):
        raise ValueError(
            f"splits must be {size} counts that add up to at most {len(tensor)}, not {list(counts)}"
        )
    pending = handles.start(Kind.ALLTOALL, [tensor], name, where, splits=counts)
    pending.shape_result = tuple
    return pending
