"""The private names of torch with which a DTensor is taken apart and put together, with no collective."""

import copy
import functools
import operator
import sys
from typing import Any

from torch import Tensor

from reconvene._compat import require

local_tensor = operator.attrgetter("_local_tensor")
spec_of = operator.attrgetter("_spec")


def types() -> tuple[type, ...]:
    """Returns the class of DTensors, or none if this process has not loaded it."""
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module else ()


def check(tensor: Tensor) -> None:
    """Raises UnsupportedRelease unless the functions here work on this DTensor."""
    require(tensor, "_local_tensor", "_spec.tensor_meta._replace", feature="a DTensor in a State")


def finished_local_tensor(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, once a collective that is still making it has ended."""
    local = local_tensor(tensor)
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local  # type: ignore[no-any-return]


def from_local(local: Tensor, spec: Any) -> Tensor:
    """Returns a DTensor around a shard. Unlike `DTensor.from_local`, it leaves that on its device."""
    if spec.tensor_meta.dtype != local.dtype:
        spec = copy.copy(spec)
        spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
    return types()[0](local, spec, requires_grad=False)  # type: ignore[no-any-return]


def split_factor(placement: object) -> int:
    """Returns into how many parts later dimensions of the mesh have split what this placement splits."""
    return int(getattr(placement, "split_factor", 1))


def sharded_dimension(placement: Any) -> int | None:
    """Returns the dimension of the tensor that a placement splits, if it splits one."""
    return placement.dim if placement.is_shard() or hasattr(placement, "split_factor") else None


@functools.cache
def strided_shard(dimension: int, factor: int) -> Any:
    """Returns FSDP2's placement for a dimension that tensor parallelism has split already."""
    from torch.distributed.tensor import placement_types

    require(placement_types, "_StridedShard", feature="FSDP2 with tensor parallelism in a State")
    return placement_types._StridedShard(dimension, split_factor=factor)
