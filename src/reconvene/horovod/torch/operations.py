"""The collective operations that scripts call. `allreduce` explains the arguments that they share.

A `grouped_` form takes and returns a list. A form that ends in `_` writes into its input. An `_async` form
returns a handle for `poll` and `synchronize`. No gradient flows through a `_` or an `_async` form.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reconvene._compat.torch.horovod import indices_and_values
from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.core import collectives
from reconvene.horovod.core.negotiation import Kind, Op
from reconvene.horovod.core.world import current_world
from reconvene.horovod.torch import handles
from reconvene.horovod.torch.compression import Compression
from reconvene.horovod.torch.handles import Splits

_Pass = Callable[[Sequence[Tensor]], list[Tensor]]


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns a new tensor that combines those of all ranks, element by element.

    Args:
        tensor: A dense, contiguous tensor, with one shape and type on all ranks.
        average: A deprecated way to choose between `op=Average` and `op=Sum`.
        name: What matches this call with those of the other ranks. Calls without one match by their order.
        compression: How the tensor is packed for the way, such as `Compression.fp16`.
        op: `Average`, which is the default, `Sum`, `Adasum`, `Min`, `Max` or `Product`.
        prescale_factor: A factor for each rank's input.
        postscale_factor: A factor for the result.
        process_set: The ranks that take part.

    Raises:
        ValueError: This rank's arguments are wrong, or the name is still in flight.
        HorovodInternalError: A peer is lost, or the ranks' arguments do not match.
    """
    scales = (prescale_factor, postscale_factor)
    return grouped_allreduce([tensor], None, name, compression, _op_of(average, op), *scales, process_set)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Returns the `allreduce` of each tensor, from one operation."""
    chosen, scales = _op_of(average, op), (prescale_factor, postscale_factor)

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return handles.start_reduction(Kind.ALLREDUCE, inputs, name, chosen, scales, process_set).wait()

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return grouped_allreduce(gradients, None, None, Compression.none, chosen, *scales, process_set)

    return _compressed(compression, forward, backward, tensors)


def allreduce_(tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Does an `allreduce` in place, and returns the tensor. It takes no `compression`."""
    return _start_allreduce([tensor], *arguments, **keywords, in_place=True).wait()[0]


def allreduce_async(tensor: Tensor, *arguments: Any, **keywords: Any) -> int:
    """Starts an `allreduce`, and returns its handle. It takes no `compression`."""
    return _start_allreduce([tensor], *arguments, **keywords, in_place=False).handle()


def allreduce_async_(tensor: Tensor, *arguments: Any, **keywords: Any) -> int:
    """Starts an `allreduce_`, and returns its handle."""
    return _start_allreduce([tensor], *arguments, **keywords, in_place=True).handle()


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Does a `grouped_allreduce` in place, and returns the tensors."""
    scales = (prescale_factor, postscale_factor)
    return _start_allreduce(tensors, average, name, op, *scales, process_set, in_place=True).wait()


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `grouped_allreduce`, and returns its handle."""
    scales = (prescale_factor, postscale_factor)
    return _start_allreduce(tensors, average, name, op, *scales, process_set, in_place=False).handle(list)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a `grouped_allreduce_`, and returns its handle."""
    scales = (prescale_factor, postscale_factor)
    return _start_allreduce(tensors, average, name, op, *scales, process_set, in_place=True).handle(list)


def _start_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    in_place: bool,
) -> handles.InFlight:
    op, scales = _op_of(average, op, stacklevel=4), (prescale_factor, postscale_factor)
    return handles.start_reduction(Kind.ALLREDUCE, tensors, name, op, scales, process_set, in_place)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the `Average` or `Sum` of a sparse tensor. Returns a function that waits for the result."""
    if Op(op) not in (Op.Average, Op.Sum):
        raise ValueError("a sparse allreduce is an Average or a Sum")
    indices, values = indices_and_values(tensor)
    in_flight = handles.start(
        Kind.ALLGATHER, [indices.t().contiguous(), values.contiguous()], name, process_set
    )

    def finish() -> Tensor:
        indices, values = in_flight.wait()
        values = values / len(in_flight.engine.ranks) if op == Op.Average else values
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)

    return finish


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's share of the rows of an `allreduce`. The lowest ranks get the remainder."""
    scales = (prescale_factor, postscale_factor)
    return grouped_reducescatter([tensor], name, compression, op, process_set, *scales)[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Returns the `reducescatter` of each tensor, from one operation."""
    scales = (prescale_factor, postscale_factor)

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return handles.start_reduction(Kind.REDUCESCATTER, inputs, name, op, scales, process_set).wait()

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Op.Sum else 1)
        return grouped_allgather([each * factor for each in gradients], process_set=process_set)

    return _compressed(compression, forward, backward, tensors)


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a `reducescatter`, and returns its handle."""
    scales = (prescale_factor, postscale_factor)
    return handles.start_reduction(Kind.REDUCESCATTER, [tensor], name, op, scales, process_set).handle()


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts a `grouped_reducescatter`, and returns its handle."""
    scales = (prescale_factor, postscale_factor)
    return handles.start_reduction(Kind.REDUCESCATTER, tensors, name, op, scales, process_set).handle(list)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Returns the rows of all ranks' tensors, in the order of the ranks. Their numbers may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """Returns the `allgather` of each tensor, from one operation."""
    rows: list[list[int]] = []

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        in_flight = handles.start_allgather(inputs, name, process_set)
        results = in_flight.wait()
        rows.extend(collectives.rows_by_rank(in_flight.operation.match, i) for i in range(len(inputs)))
        return results

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        means, ours = _mean(gradients, process_set), process_set.rank() or 0
        return [mean.split(counts)[ours] for mean, counts in zip(means, rows, strict=True)]

    return _differentiable(forward, backward, tensors)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts an `allgather`, and returns its handle."""
    return handles.start_allgather([tensor], name, process_set).handle()


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `grouped_allgather`, and returns its handle."""
    return handles.start_allgather(tensors, name, process_set).handle(list)


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Returns a copy of the root's tensor. `root_rank` is a rank of the job, not one within the set."""

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        return handles.start_broadcast(inputs[0], root_rank, name, process_set).wait()

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        (mean,) = _mean(gradients, process_set)
        return [mean if current_world().rank == root_rank else torch.zeros_like(mean)]

    return _differentiable(forward, backward, [tensor])[0]


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Does a `broadcast` in place, and returns the tensor."""
    return handles.start_broadcast(tensor, root_rank, name, process_set, in_place=True).wait()[0]


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `broadcast`, and returns its handle."""
    return handles.start_broadcast(tensor, root_rank, name, process_set).handle()


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts a `broadcast_`, and returns its handle."""
    return handles.start_broadcast(tensor, root_rank, name, process_set, in_place=True).handle()


def alltoall(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends each rank its share of the tensor's rows, and returns those that this rank receives.

    The shares are equal, unless `splits` counts them. Then it returns the counts that it received too.
    """
    received: list[Tensor] = []

    def forward(inputs: Sequence[Tensor]) -> list[Tensor]:
        result, counts = handles.start_alltoall(inputs[0], splits, name, process_set).wait()
        received.append(counts)
        return [result]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        returned = alltoall(gradients[0], received[0], process_set=process_set)[0]
        return [torch.cat([returned, returned.new_zeros(len(tensor) - len(returned), *tensor.shape[1:])])]

    (result,) = _differentiable(forward, backward, [tensor])
    return result if splits is None else (result, received[0])


def alltoall_async(
    tensor: Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an `alltoall`, and returns its handle. The result always comes with the counts."""
    return handles.start_alltoall(tensor, splits, name, process_set).handle(tuple)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every rank of the set has called it."""
    handles.start(Kind.BARRIER, [], None, process_set).wait()


def join(device: int = -1) -> int:
    """Adds zeros to the others' allreduces until all ranks have joined. Returns the last rank that did.

    Zeros for GPU tensors are made on the GPU that this rank has used, or before that on `device`.
    """
    gpu = torch.device("cuda", device) if device >= 0 else None
    began = time.monotonic()
    in_flight = handles.start(Kind.JOIN, [], None, global_process_set, gpu=gpu)
    in_flight.wait()
    # All are let go together, so the last has waited the shortest. That needs no common clock.
    waits = allgather(torch.tensor(time.monotonic() - began, device="cpu"), "join").tolist()
    return min(sorted(in_flight.operation.match.latest), key=lambda rank: waits[rank])


def _op_of(average: bool | None, op: int | None, stacklevel: int = 3) -> Op:
    if average is None:
        return Op.Average if op is None else Op(op)
    if op is not None:
        raise ValueError("The op parameter supersedes average. Please provide only one of them.")
    message = "Parameter `average` has been replaced with `op` and will be removed in v1.0"
    warnings.warn(message, DeprecationWarning, stacklevel=stacklevel)
    return Op.Average if average else Op.Sum


def _mean(tensors: Sequence[Tensor], process_set: ProcessSet) -> list[Tensor]:
    return handles.start(Kind.ALLREDUCE, tensors, None, process_set, op=Op.Average).wait()


def _compressed(compression: Any, forward: _Pass, backward: _Pass, tensors: Sequence[Tensor]) -> list[Tensor]:
    packed = [compression.compress(tensor) for tensor in tensors]
    results = _differentiable(forward, backward, [tensor for tensor, _ in packed])
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=True)]


def _differentiable(forward: _Pass, backward: _Pass, tensors: Sequence[Tensor]) -> list[Tensor]:
    if torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors):
        return list(_Collective.apply(forward, backward, *tensors))  # type: ignore[no-untyped-call]
    return forward(tensors)


class _Collective(torch.autograd.Function):
    """An operation in autograd's graph, with the given functions as its two passes."""

    @staticmethod
    def forward(ctx: Any, forward: _Pass, backward: _Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.collective_backward = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.collective_backward([gradient.contiguous() for gradient in gradients])
