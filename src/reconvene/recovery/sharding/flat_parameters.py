"""Reads and loads FullyShardedDataParallel's modules and optimizers, whose own ways need collectives.

A module's state has the keys and whole shapes that it has without the wrappers. So has its optimizer's with
`use_orig_params`; without, that has one flat tensor for each wrapper.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from reconvene._compat.torch import fsdp1
from reconvene._compat.torch import state as torch_state
from reconvene._compat.torch.fsdp1 import FlatRange, ParameterShard
from reconvene.recovery.sharding import layouts, zero
from reconvene.recovery.sharding.layouts import Blocks, LayoutError

_EXTRA_STATE = "_extra_state"  # How a state_dict's key for `get_extra_state` ends.
_NO_WRAPPER = (
    "FullyShardedDataParallel has flattened its parameters; give the outermost wrapper to the same State"
)


def is_wrapped(module: nn.Module) -> bool:
    """Tells whether a module is a FullyShardedDataParallel, or holds one."""
    return bool(fsdp1.wrappers(module))


def refuse_shards(parameters: Iterable[Tensor]) -> None:
    """Raises LayoutError if one of these is a shard, which only its wrapper could place."""
    if any(map(fsdp1.is_flattened, parameters)):
        raise LayoutError(_NO_WRAPPER)


def parameters(module: nn.Module) -> Iterator[Tensor]:
    """Yields a module's parameters, in an order that does not depend on whether FSDP has gathered them."""
    if not is_wrapped(module):
        yield from module.parameters()
        return
    yield from (each for each in module.parameters() if not fsdp1.is_flattened(each))
    yield from (each.parameter for each in _shards(module) if each.parameter is not None)


def _shards(root: nn.Module) -> list[ParameterShard]:
    try:
        return [shard for wrapper in fsdp1.wrappers(root) for shard in fsdp1.parameter_shards(wrapper)]
    except ValueError as error:
        raise LayoutError(str(error)) from None


def _named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in torch_state.children(module):
        yield from _named_modules(child, prefix if name in fsdp1.WRAPPED else f"{prefix}{name}.")


def _entries(root: nn.Module) -> Iterator[tuple[str, nn.Module, Any, FlatRange | None]]:
    """Yields each key of a module's state, with its module, its value and, if it is sharded, its range."""
    sharded: dict[int, dict[str, tuple[Blocks, FlatRange]]] = {}
    for shard in _shards(root):
        blocks = layouts.split(shard.range, shard.local)
        for module, name in shard.places:
            sharded.setdefault(id(module), {})[name] = blocks, shard.range
    flat = {id(each) for wrapper in fsdp1.wrappers(root) for each, _ in fsdp1.flat_parameters(wrapper)}
    for prefix, module in _named_modules(root):
        hooks = torch_state.saving_hooks(module)
        if torch_state.overrides_state_dict(module) or not all(map(fsdp1.is_own_hook, hooks)):
            raise LayoutError(
                f"its {type(module).__name__} changes its state_dict, which FullyShardedDataParallel makes "
                "only with all ranks; use get_extra_state, or fully_shard"
            )
        own = sharded.get(id(module), {})
        yield from ((prefix + name, module, *entry) for name, entry in own.items())
        for name, value in torch_state.own_state(module).items():
            if name not in own and id(value) not in flat:
                refuse_shards([value] if isinstance(value, Tensor) else [])
                yield prefix + name, module, value, None


def read(root: nn.Module) -> OrderedDict[str, Any]:
    """Returns a module's state, with views of this rank's blocks for each sharded parameter."""
    return OrderedDict((key, value) for key, _, value, _ in _entries(root))


def ranges_by_key(root: nn.Module) -> dict[str, FlatRange]:
    """Returns the range that this rank has of each sharded parameter in a module's state."""
    return {key: found for key, _, _, found in _entries(root) if found}


def load(root: nn.Module, saved: dict[str, Any]) -> None:
    """Copies a result of `read` into a module."""
    for wrapper in fsdp1.wrappers(root):
        fsdp1.reshard(wrapper)
    entries = list(_entries(root))
    if different := saved.keys() ^ {key for key, *_ in entries}:
        raise LayoutError(f"it has {min(different)} on one side only: here, or where it was saved")
    for key, module, live, _ in entries:
        if isinstance(live, Blocks):
            layouts.copy_blocks(live, saved[key])
        elif key.rpartition(".")[2] == _EXTRA_STATE:
            module.set_extra_state(saved[key])
        elif live.shape == getattr(saved[key], "shape", None):
            live.copy_(saved[key])
        else:
            raise LayoutError(f"its {key} was saved with another shape than {tuple(live.shape)}")
    for wrapper in fsdp1.wrappers(root):
        for flat, _ in fsdp1.flat_parameters(wrapper):
            flat.grad = None  # `zero_grad` does not reach it under `use_orig_params`.


def ranges_by_index(optimizer: Optimizer, modules: Iterable[nn.Module]) -> dict[int, FlatRange]:
    """Returns the range that this rank has of each of an optimizer's parameters that these modules shard."""
    wanted = {
        index: each for index, each in enumerate(zero.parameters(optimizer)) if fsdp1.is_flattened(each)
    }
    if not wanted:
        return {}
    ranges: dict[int, FlatRange] = {}
    for root in modules:
        ranges |= {id(shard.parameter): shard.range for shard in _shards(root)}
        for wrapper in fsdp1.wrappers(root):
            ranges |= {id(flat): found for flat, found in fsdp1.flat_parameters(wrapper)}
    refuse_shards(parameter for parameter in wanted.values() if id(parameter) not in ranges)
    return {index: ranges[id(parameter)] for index, parameter in wanted.items()}


def split_state(optimizer: Optimizer, state: Any, modules: Iterable[nn.Module]) -> Any:
    """Returns an optimizer's state_dict with blocks for each tensor that is sharded like its parameter."""
    if not (ranges := ranges_by_index(optimizer, modules)):
        return state
    split = dict(state["state"])
    for index in split.keys() & ranges.keys():
        split[index] = {key: _split(key, value, ranges[index]) for key, value in split[index].items()}
    return {**state, "state": split}


def _split(key: str, value: object, found: FlatRange) -> object:
    if isinstance(value, Tensor) and value.ndim and value.shape == found.local_shape and key != "step":
        return layouts.split(found, value.detach())
    return value


def join_state(optimizer: Optimizer, state: Any, modules: Iterable[nn.Module]) -> Any:
    """Undoes `split_state`, in a state_dict that is the caller's to change."""
    parameters = zero.parameters(optimizer)
    for index, found in ranges_by_index(optimizer, modules).items():
        entry = state["state"].get(index, {})
        for key, blocks in entry.items():
            if isinstance(blocks, Blocks):
                like = blocks[0].tensor if blocks else parameters[index]
                entry[key] = like.new_zeros(found.local_shape)
                layouts.copy_blocks(layouts.split(found, entry[key]), blocks)
    return state
