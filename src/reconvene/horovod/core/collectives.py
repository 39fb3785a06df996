"""Carries out matched operations on a lane. Each returns one tensor for each that it was given."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene.horovod.core.groups import wait_limited
from reconvene.horovod.core.negotiation import Form, Match, Op, Request

_REDUCTIONS = {Op.Min: dist.ReduceOp.MIN, Op.Max: dist.ReduceOp.MAX, Op.Product: dist.ReduceOp.PRODUCT}


def form_of(tensor: Tensor) -> Form:
    return Form(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.device.type)


def zeros_like(form: Form, gpu: torch.device | None) -> Tensor:
    device = gpu if form.device == "cuda" else form.device
    return torch.zeros(form.shape, dtype=getattr(torch, form.dtype), device=device)


def start_reduction(lane: dist.ProcessGroup, flat: Tensor, op: Op) -> dist.Work:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(_REDUCTIONS.get(op, dist.ReduceOp.SUM))
    work: dist.Work = lane.allreduce([flat], options)
    return work


def scale(tensor: Tensor, factor: float, divisor: int = 1) -> None:
    """In place. Integers are rounded toward zero."""
    if tensor.is_floating_point():
        if factor != divisor:
            tensor.mul_(factor / divisor)
        return
    if factor != 1:
        tensor.copy_(tensor.double() * factor)
    if divisor != 1:
        tensor.div_(divisor, rounding_mode="trunc")


def allreduce(lane: dist.ProcessGroup, request: Request, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those of one type travel as one."""
    results: dict[int, Tensor] = {}
    for kind in dict.fromkeys((tensor.dtype, tensor.device.type) for tensor in tensors):
        chosen = {i: tensor for i, tensor in enumerate(tensors) if (tensor.dtype, tensor.device.type) == kind}
        flat, sizes = (
            torch.cat([t.reshape(-1) for t in chosen.values()]),
            [t.numel() for t in chosen.values()],
        )
        scale(flat, request.scales[0])
        if request.op is Op.Adasum:
            _adasum(lane, flat, sizes)
        else:
            wait_limited(start_reduction(lane, flat, request.op), flat)
        scale(flat, request.scales[1], lane.size() if request.op is Op.Average else 1)
        for (index, tensor), piece in zip(chosen.items(), flat.split(sizes), strict=True):
            # No view: autograd forbids changing one, and it would keep the others' memory.
            results[index] = (piece.clone() if len(chosen) > 1 else flat).resize_(tensor.shape)
    return [results[index] for index in range(len(tensors))]


def reducescatter(lane: dist.ProcessGroup, match: Match, tensors: Sequence[Tensor]) -> list[Tensor]:
    sums = allreduce(lane, match.request, tensors)
    return [whole.tensor_split(lane.size())[lane.rank()].clone() for whole in sums]


def broadcast(lane: dist.ProcessGroup, root: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    options = dist.BroadcastOptions()
    options.rootRank = root
    results = [tensor.clone() for tensor in tensors]
    for work in [lane.broadcast([_bytes(result)], options) for result in results if result.numel()]:
        wait_limited(work, results[0])
    return results


def allgather(lane: dist.ProcessGroup, match: Match, tensors: Sequence[Tensor]) -> list[Tensor]:
    results = []
    for index, tensor in enumerate(tensors):
        rows = rows_by_rank(match, index)
        padded = tensor.new_empty(lane.size(), max(rows), *tensor.shape[1:])
        if padded.numel():
            ours = tensor.new_zeros(padded.shape[1:])
            ours[: len(tensor)] = tensor
            wait_limited(lane.allgather([[_bytes(part) for part in padded]], [_bytes(ours)]), ours)
        results.append(torch.cat([part[:count] for part, count in zip(padded, rows, strict=True)]))
    return results


def alltoall(lane: dist.ProcessGroup, match: Match, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the rows that it received from each rank, too."""
    (tensor,) = tensors
    sent = match.requests[lane.rank()].splits
    received = [match.requests[rank].splits[lane.rank()] for rank in range(lane.size())]
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    row = math.prod(tensor.shape[1:]) * tensor.element_size()
    _exchange(lane, result, tensor[: sum(sent)], [row * n for n in received], [row * n for n in sent])
    return [result, torch.tensor(received, dtype=torch.int32)]


def rows_by_rank(match: Match, index: int) -> list[int]:
    return [request.forms[index].shape[0] for _, request in sorted(match.requests.items())]


def _adasum(lane: dist.ProcessGroup, flat: Tensor, sizes: list[int]) -> None:
    """In pairs, then pairs of pairs. Parallel vectors are averaged, and orthogonal ones are added."""
    theirs = torch.empty_like(flat)
    for distance in (1 << level for level in range(lane.size().bit_length() - 1)):
        partner = lane.rank() ^ distance
        counts = [flat.nbytes * (rank == partner) for rank in range(lane.size())]
        _exchange(lane, theirs, flat, counts, counts)
        for ours, other in zip(flat.split(sizes), theirs.split(sizes), strict=True):
            # In the same order on both ranks, so that they round alike.
            pair = [each.double() for each in ((ours, other) if partner > lane.rank() else (other, ours))]
            dot, norms = pair[0] @ pair[1], [each @ each for each in pair]
            low, high = (torch.where(norm > 0, 1 - dot / (2 * norm), 1) for norm in norms)
            ours.copy_(low * pair[0] + high * pair[1])


def _exchange(
    lane: dist.ProcessGroup, into: Tensor, out: Tensor, received: list[int], sent: list[int]
) -> None:
    wait_limited(lane.alltoall_base(_bytes(into), _bytes(out), received, sent, dist.AllToAllOptions()), out)


def _bytes(tensor: Tensor) -> Tensor:
    """Gloo moves only some types, but any as bytes."""
    flat = tensor.view(-1) if tensor.numel() else tensor.new_empty(0)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
