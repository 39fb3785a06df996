"""Carries out matched operations on a torch group."""

import math
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from reconvene.horovod.core.groups import wait_with_timeout
from reconvene.horovod.core.negotiation import Match, Op, RankRequest, TensorInfo
from reconvene.recovery.pickles import signing

_REDUCTIONS = {Op.Min: dist.ReduceOp.MIN, Op.Max: dist.ReduceOp.MAX, Op.Product: dist.ReduceOp.PRODUCT}


def describe(tensors: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    """Returns what a request says about these tensors."""
    return tuple(
        TensorInfo(str(t.dtype).removeprefix("torch."), tuple(t.shape), t.device.type) for t in tensors
    )


def zeros(info: TensorInfo, gpu: torch.device | None) -> Tensor:
    """Returns what a rank that has joined contributes in place of such a tensor."""
    device = gpu if info.device == "cuda" else info.device
    return torch.zeros(info.shape, dtype=getattr(torch, info.dtype), device=device)


def pickled(value: object) -> Tensor:
    """Returns a value's signed pickle as a tensor."""
    return torch.frombuffer(bytearray(signing.sign(cloudpickle.dumps(value))), dtype=torch.uint8)


def unpickled(data: Tensor) -> Any:
    """Returns the value that `pickled` has made a tensor of."""
    buffer = bytearray(len(data))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(data)
    return signing.loads(buffer)


def start_allreduce(group: dist.ProcessGroup, flat: Tensor, op: Op) -> dist.Work:
    """Starts to reduce a tensor in place. For an average it only sums."""
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(_REDUCTIONS.get(op, dist.ReduceOp.SUM))
    work: dist.Work = group.allreduce([flat], options)
    return work


def scale(tensor: Tensor, factor: float, divisor: int = 1) -> None:
    """Multiplies and divides a tensor in place. Integers are rounded toward zero."""
    if tensor.is_floating_point():
        if factor != divisor:
            tensor.mul_(factor / divisor)
        return
    if factor != 1:
        tensor.copy_(tensor.double() * factor)
    if divisor != 1:
        tensor.div_(divisor, rounding_mode="trunc")


def allreduce(group: dist.ProcessGroup, request: RankRequest, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the reduction of each tensor. Those of one type travel as one."""
    results: dict[int, Tensor] = {}
    for kind in dict.fromkeys((tensor.dtype, tensor.device.type) for tensor in tensors):
        chosen = {i: tensor for i, tensor in enumerate(tensors) if (tensor.dtype, tensor.device.type) == kind}
        flat = torch.cat([tensor.reshape(-1) for tensor in chosen.values()])
        sizes = [tensor.numel() for tensor in chosen.values()]
        scale(flat, request.scales[0])
        if request.op is Op.Adasum:
            _adasum(group, flat, sizes)
        else:
            wait_with_timeout(start_allreduce(group, flat, request.op), flat)
        scale(flat, request.scales[1], group.size() if request.op is Op.Average else 1)
        for (index, tensor), piece in zip(chosen.items(), flat.split(sizes), strict=True):
            # No view: autograd forbids changing one, and it would keep the others' memory.
            results[index] = (piece.clone() if len(chosen) > 1 else flat).resize_(tensor.shape)
    return [results[index] for index in range(len(tensors))]


def reducescatter(group: dist.ProcessGroup, match: Match, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns this rank's rows of the reduction of each tensor."""
    sums = allreduce(group, match.request, tensors)
    return [whole.tensor_split(group.size())[group.rank()].clone() for whole in sums]


def broadcast(group: dist.ProcessGroup, root: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns copies of the tensors of this rank in the group."""
    options = dist.BroadcastOptions()
    options.rootRank = root
    results = [tensor.clone() for tensor in tensors]
    works = [group.broadcast([_bytes(result)], options) for result in results if result.numel()]
    for work in works:
        wait_with_timeout(work, results[0])
    return results


def allgather(group: dist.ProcessGroup, match: Match, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns all ranks' rows of each tensor. They travel padded to the longest."""
    results = []
    for index, tensor in enumerate(tensors):
        rows = rows_by_rank(match, index)
        padded = tensor.new_empty(group.size(), max(rows), *tensor.shape[1:])
        if padded.numel():
            ours = tensor.new_zeros(padded.shape[1:])
            ours[: len(tensor)] = tensor
            wait_with_timeout(group.allgather([[_bytes(part) for part in padded]], [_bytes(ours)]), ours)
        results.append(torch.cat([part[:count] for part, count in zip(padded, rows, strict=True)]))
    return results


def alltoall(group: dist.ProcessGroup, match: Match, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the rows that this rank receives, and how many came from each rank."""
    (tensor,) = tensors
    sent = match.requests[group.rank()].splits
    received = [match.requests[rank].splits[group.rank()] for rank in range(group.size())]
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    row = math.prod(tensor.shape[1:]) * tensor.element_size()
    _exchange(group, result, tensor[: sum(sent)], [row * n for n in received], [row * n for n in sent])
    return [result, torch.tensor(received, dtype=torch.int32)]


def rows_by_rank(match: Match, index: int) -> list[int]:
    """Returns how many rows each rank has in the operation's tensor at this index."""
    return [request.tensors[index].shape[0] for _, request in sorted(match.requests.items())]


def _adasum(group: dist.ProcessGroup, flat: Tensor, sizes: list[int]) -> None:
    """Combines ranks in pairs, then pairs of pairs. Parallel vectors are averaged, orthogonal ones added."""
    theirs = torch.empty_like(flat)
    for distance in (1 << level for level in range(group.size().bit_length() - 1)):
        partner = group.rank() ^ distance
        counts = [flat.nbytes if rank == partner else 0 for rank in range(group.size())]
        _exchange(group, theirs, flat, counts, counts)
        for ours, other in zip(flat.split(sizes), theirs.split(sizes), strict=True):
            # In the same order on both ranks, so that they round alike.
            pair = [each.double() for each in ((ours, other) if partner > group.rank() else (other, ours))]
            dot, norms = pair[0] @ pair[1], [each @ each for each in pair]
            low, high = (torch.where(norm > 0, 1 - dot / (2 * norm), 1) for norm in norms)
            ours.copy_(low * pair[0] + high * pair[1])


def _exchange(
    group: dist.ProcessGroup, into: Tensor, out: Tensor, received: list[int], sent: list[int]
) -> None:
    wait_with_timeout(
        group.alltoall_base(_bytes(into), _bytes(out), received, sent, dist.AllToAllOptions()), out
    )


def _bytes(tensor: Tensor) -> Tensor:
    """Returns a view of a tensor's bytes, since Gloo moves only some types."""
    flat = tensor.view(-1) if tensor.numel() else tensor.new_empty(0)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
