"""allreduce and reducescatter, in all their forms."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reconvene.horovod.common.exceptions import HorovodInternalError
from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.core.negotiation import Kind, Op
from reconvene.horovod.torch import data_movement, handles
from reconvene.horovod.torch.compression import Compression
from reconvene.horovod.torch.differentiable import differentiable

Scales = tuple[float, float]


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
    scales = (prescale_factor, postscale_factor)
    return grouped_allreduce([tensor], None, name, compression, _chosen(average, op), *scales, process_set)[0]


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
    chosen, scales = _chosen(average, op), (prescale_factor, postscale_factor)

    def forward(given: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = start(Kind.ALLREDUCE, given, name, chosen, scales, process_set).wait()
        return results

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        return grouped_allreduce(gradients, None, None, Compression.none, chosen, *scales, process_set)

    return _compressed(compression, tensors, lambda given: differentiable(forward, backward, given))


def _allreduce_form(*, grouped: bool, in_place: bool, waits: bool) -> Callable[..., Any]:
    def grouped_form(
        tensors: Sequence[Tensor],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        scales = (prescale_factor, postscale_factor)
        pending = start(Kind.ALLREDUCE, tensors, name, _chosen(average, op), scales, process_set, in_place)
        pending.shape_result = list if grouped else handles.ONLY
        return pending.wait() if waits else handles.register(pending)

    def single_form(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return grouped_form([tensor], *arguments, **keywords)

    return grouped_form if grouped else single_form


allreduce_ = _allreduce_form(grouped=False, in_place=True, waits=True)
allreduce_async = _allreduce_form(grouped=False, in_place=False, waits=False)
allreduce_async_ = _allreduce_form(grouped=False, in_place=True, waits=False)
grouped_allreduce_ = _allreduce_form(grouped=True, in_place=True, waits=True)
grouped_allreduce_async = _allreduce_form(grouped=True, in_place=False, waits=False)
grouped_allreduce_async_ = _allreduce_form(grouped=True, in_place=True, waits=False)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Calling the result waits, and gives a sparse tensor."""
    if Op(op) not in (Op.Average, Op.Sum):
        raise ValueError("a sparse allreduce is an Average or a Sum")
    parts = [tensor._indices().t().contiguous(), tensor._values().contiguous()]
    pending = handles.start(Kind.ALLGATHER, parts, name, process_set)

    def finish() -> Tensor:
        indices, values = pending.wait()
        values = values / len(pending.engine.ranks) if op == Op.Average else values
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
    return grouped_reducescatter(
        [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    scales = (prescale_factor, postscale_factor)

    def forward(given: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = start(Kind.REDUCESCATTER, given, name, Op(op), scales, process_set).wait()
        return results

    def backward(gradients: list[Tensor]) -> list[Tensor]:
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Op.Sum else 1)
        return data_movement.grouped_allgather([each * factor for each in gradients], process_set=process_set)

    return _compressed(compression, tensors, lambda given: differentiable(forward, backward, given))


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    scales = (prescale_factor, postscale_factor)
    return handles.register(start(Kind.REDUCESCATTER, tensors, name, Op(op), scales, process_set))


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Op.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    pending = start(
        Kind.REDUCESCATTER, [tensor], name, Op(op), (prescale_factor, postscale_factor), process_set
    )
    pending.shape_result = handles.ONLY
    return handles.register(pending)


def start(
    kind: Kind,
    tensors: Sequence[Tensor],
    name: str | None,
    op: Op,
    scales: Scales,
    where: ProcessSet,
    in_place: bool = False,
) -> handles.Pending:
    if op is Op.Adasum and kind is Kind.REDUCESCATTER:
        raise HorovodInternalError("Reducescatter does not support Adasum.")
    scales = (float(scales[0]), float(scales[1]))
    return handles.start(kind, handles.checked(kind, tensors), name, where, in_place, op=op, scales=scales)


def _chosen(average: bool | None, op: int | None) -> Op:
    if average is None:
        return Op.Average if op is None else Op(op)
    if op is not None:
        raise ValueError("The op parameter supersedes average. Please provide only one of them.")
    words = "Parameter `average` has been replaced with `op` and will be removed in v1.0"
    warnings.warn(words, DeprecationWarning, stacklevel=3)
    return Op.Average if average else Op.Sum


def _compressed(
    compression: Any, tensors: Sequence[Tensor], reduce: Callable[[Sequence[Tensor]], list[Tensor]]
) -> list[Tensor]:
    packed = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in packed])
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=True)]
