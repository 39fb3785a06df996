"""The private names of torch with which the shards of FullyShardedDataParallel are found."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from reconvene._compat import require

FEATURE = "FullyShardedDataParallel in a State"
# A `state_dict` leaves these children's names out of its keys.
WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class FlatRange(NamedTuple):
    """The elements of one parameter that this rank has, in the order in which they lie in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    count: int  # type: ignore[assignment]
    local_shape: tuple[int, ...]
    """The shape that an optimizer sees, which may include padding."""


class ParameterShard(NamedTuple):
    """This rank's shard of a parameter, and each module and name under which that was registered."""

    places: list[tuple[nn.Module, str]]
    parameter: Tensor | None
    """The original parameter, which FSDP keeps only with `use_orig_params`."""
    range: FlatRange
    local: Tensor


def wrappers(root: nn.Module) -> list[Any]:
    """Returns the FullyShardedDataParallel modules in a module."""
    module = sys.modules.get("torch.distributed.fsdp")
    kind = getattr(module, "FullyShardedDataParallel", None)
    return [each for each in root.modules() if isinstance(each, kind)] if kind else []


def is_flattened(parameter: Tensor) -> bool:
    """Tells whether a tensor is a flat parameter, or one of the parameters in one."""
    return "_fsdp_flattened" in vars(parameter)


def is_own_hook(hook: object) -> bool:
    """Tells whether a hook of `state_dict` is one with which FullyShardedDataParallel gathers."""
    return getattr(hook, "__module__", None) == "torch.distributed.fsdp._state_dict_utils"


def flat_parameters(wrapper: Any) -> Iterator[tuple[Tensor, FlatRange]]:
    """Yields a wrapper's flat parameter, if it has one, with the range that this rank has of it."""
    if handle := _handle(wrapper):
        flat = handle.flat_param
        total, size = flat._unpadded_unsharded_size.numel(), flat._sharded_size.numel()
        start = min(total, handle.rank * size) if handle.uses_sharded_strategy else 0
        yield flat, FlatRange((total,), (1,), start, min(size, total - start), (size,))


def parameter_shards(wrapper: Any) -> Iterator[ParameterShard]:
    """Yields the shards in a wrapper's flat parameter, even while that is gathered.

    Raises:
        ValueError: A parameter was a DTensor before it was flattened.
    """
    if not (handle := _handle(wrapper)):
        return
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise ValueError("it has FullyShardedDataParallel around tensor parallelism; use fully_shard")
    local = getattr(flat, "_local_shard", flat).detach()  # The first forward pass sets it.
    tied: dict[tuple[int, str], list[tuple[nn.Module, str]]] = {}
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        tied.setdefault((id(first_module), first_name), []).append((module, name))
    for index, (name, module, _) in enumerate(flat._param_infos):
        shard, shape = flat._shard_param_infos[index], tuple(flat._shapes[index])
        offset, count = shard.offset_in_shard or 0, shard.numel_in_shard or 0
        local_shape = (count,) if handle.uses_sharded_strategy else shape
        strides = tuple(flat._strides[index])
        yield ParameterShard(
            [(module, name), *tied.get((id(module), name), ())],
            flat._params[index] if flat._params else None,
            FlatRange(shape, strides, shard.intra_param_start_idx or 0, count, local_shape),
            local[offset : offset + count],
        )


def reshard(wrapper: Any) -> None:
    """Undoes a forward pass that had no backward pass, as the next would use what that one has gathered."""
    if not (handle := _handle(wrapper)) or not hasattr(handle.flat_param, "_local_shard"):
        return
    handle.reshard(handle.uses_sharded_strategy and not handle.needs_unshard())
    handle._prefetched = False
    # Under mixed precision the hook is now on a stale node, and no new one is added while it is noted.
    if hook := vars(handle.flat_param).pop("_post_backward_hook_state", None):
        hook[-1].remove()


def _handle(wrapper: Any) -> Any:
    require(wrapper, "_handle", feature=FEATURE)
    if handle := wrapper._handle:
        require(handle, "rank", "uses_sharded_strategy", "needs_unshard", "reshard", feature=FEATURE)
        names = "_param_infos", "_shared_param_infos", "_shard_param_infos", "_param_extensions", "_params"
        sizes = "_shapes", "_strides", "_sharded_size", "_unpadded_unsharded_size"
        require(handle.flat_param, *names, *sizes, feature=FEATURE)
    return handle
