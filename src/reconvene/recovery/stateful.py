"""Reads and restores the objects in a State that have state of their own, such as modules and optimizers."""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reconvene._compat import deepspeed
from reconvene._compat.torch import fsdp1
from reconvene._compat.torch import state as torch_state
from reconvene.recovery import flat_values, random_states
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.sharding import engine_modules, engines, flat_parameters, zero
from reconvene.recovery.sharding.layouts import LayoutError

DDP_PATHS = "ddp_paths"
"""The attribute of a stored state_dict that names its DistributedDataParallel modules, outermost first.

The keys cannot tell `export` that, since any module may have a child that is called `module`.
"""


class BufferHolder:
    """A stateful value that is no module, and whose state has copies of a module's buffers."""

    def buffers(self) -> Iterator[Tensor]:
        """Yields those of the last `state_dict`. Like a module's own, they may differ by rank."""
        raise NotImplementedError


def is_stateful(value: object) -> bool:
    """Tells whether a value is restored by loading state into it. Any other is plain, and is replaced."""
    if isinstance(value, list | tuple | dict):
        return bool(value) and is_stateful(next(_items(value)))
    if isinstance(value, Tensor):
        return value.is_leaf and value.requires_grad
    loadable = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return isinstance(value, torch.Generator) or (loadable and not isinstance(value, type))


def check(name: str, value: object) -> None:
    """Raises if a State could not restore this value: TypeError for a mix of plain and stateful items."""
    if isinstance(value, torch.amp.GradScaler) and value.is_enabled():
        torch_state.check_scaler(value)
    if len(set(map(is_stateful, _items(value)))) > 1:
        raise TypeError(f"state.{name} mixes plain values with objects that have state; give them apart")
    for item in _items(value):
        check(name, item)


def objects(value: object, kind: Any = object) -> Iterator[Any]:
    """Yields the objects of one kind that a stateful value is, or has in its lists and dicts."""
    if isinstance(value, dict | list | tuple):
        for item in _items(value):
            yield from objects(item, kind)
    elif isinstance(value, kind):
        yield value


def pairs(value: Any, saved: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each object in a stateful value, with its share of what `read` has returned for the value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from pairs(item, saved[key])
    elif isinstance(value, list | tuple):
        for item, saved_item in zip(value, saved, strict=True):
            yield from pairs(item, saved_item)
    else:
        yield value, saved


def modules_in(part: Mapping[str, object]) -> Iterator[nn.Module]:
    """Yields the modules that are among a part's values, without their children."""
    for value in filter(is_stateful, part.values()):
        yield from objects(value, nn.Module)


def engines_in(part: Mapping[str, object]) -> Iterator[Any]:
    """Yields the DeepSpeedEngines that are among a part's values."""
    return filter(deepspeed.is_engine, modules_in(part) if deepspeed.engine_class() else ())


def read(value: Any, part: Mapping[str, object]) -> Any:
    """Returns the state of one of a part's stateful values, with no collective and no copy of a tensor."""
    if isinstance(value, dict):
        return {key: read(item, part) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [read(item, part) for item in value]
    if isinstance(value, Tensor):
        flat_parameters.refuse_shards([value])
        return value
    if deepspeed.is_engine(value):
        return engines.read(value)
    if deepspeed.is_optimizer(value):
        raise LayoutError("it is the optimizer of a DeepSpeedEngine; give that engine to the same State")
    if isinstance(value, nn.Module):
        engine = engine_modules.engine_of(value, engines_in(part))
        return engine_modules.read(engine) if engine else _read_module(value)
    if isinstance(value, torch.optim.Optimizer):
        return flat_parameters.split_state(value, zero.read(value), modules_in(part))
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def _read_module(module: nn.Module) -> Any:
    if flat_parameters.is_wrapped(module):
        return flat_parameters.read(module)
    flat_parameters.refuse_shards(module.parameters())
    # With `keep_vars`, tied weights stay one tensor.
    is_default = torch_state.has_default_state_dict(module)
    saved = module.state_dict(keep_vars=True) if is_default else module.state_dict()
    if isinstance(saved, OrderedDict) and any("module." in str(key) for key in saved):
        setattr(saved, DDP_PATHS, ddp_paths(module))
    return saved


def ddp_paths(root: nn.Module) -> list[str]:
    """Returns the names of the DistributedDataParallel modules in a module, outermost first."""
    modules = root.named_modules(remove_duplicate=False)
    return [path for path, module in modules if isinstance(module, nn.parallel.DistributedDataParallel)]


def buffer_numbers(value: object, flat: FlatValue) -> frozenset[int]:
    """Returns the numbers of the tensors in a flattened value that are its modules' unsharded buffers."""

    def address(tensor: Tensor) -> int:  # A state_dict may hold detached tensors.
        return tensor.data_ptr() or id(tensor)

    buffers = (
        each for owner in (*_modules(value), *objects(value, BufferHolder)) for each in owner.buffers()
    )
    plain = (each for each in buffers if flat_values.is_set_aside(each) and not flat_values.is_sharded(each))
    if not (addresses := set(map(address, plain))):
        return frozenset()
    return frozenset(number for number, tensor in enumerate(flat.tensors) if address(tensor) in addresses)


def modes(value: object) -> list[Any]:
    """Returns what a `state_dict` omits, and what ranks with equal modules may therefore differ in.

    That is each module's `training` and each parameter's `requires_grad`, and then a dict of the
    non-persistent buffers, if there are any.
    """
    flags = [getattr(owner, flag) for owner, flag in _mode_flags(value)]
    return [*flags, buffers] if (buffers := dict(_non_persistent_buffers(value))) else flags


@torch.no_grad()
def set_modes(value: object, saved: list[Any]) -> None:
    """Restores what `modes` has returned. A buffer that has been resized stays: its module knows its size."""
    flags, buffers = flat_values.split_modes(saved)
    for (owner, flag), setting in zip(_mode_flags(value), flags, strict=False):
        if getattr(owner, flag) != setting:
            setattr(owner, flag, setting)
    for name, live in _non_persistent_buffers(value):
        if name in buffers and (buffers[name].shape, buffers[name].dtype) == (live.shape, live.dtype):
            live.copy_(buffers[name])


def copies_on_load(value: object) -> bool:
    """Tells whether `load` surely copies all tensors. An optimizer keeps them, and a module's hook may."""
    if deepspeed.is_engine(value):
        return True
    return isinstance(value, nn.Module) and all(map(torch_state.loads_by_copying, value.modules()))


def wrapped_as(value: Any, saved: Any) -> Any:
    """Returns a module in or out of DistributedDataParallel, as it was saved. A lone rank may have none."""
    if type(value) in (list, tuple) and len(value) == len(saved):
        return list(map(wrapped_as, value, saved))
    if not (isinstance(value, nn.Module) and isinstance(saved, dict) and saved):
        return value
    was_wrapped = all(str(key).startswith("module.") for key in saved)
    if isinstance(value, nn.parallel.DistributedDataParallel):
        return value if was_wrapped else value.module
    return nn.ModuleDict({"module": value}) if was_wrapped and not hasattr(value, "module") else value


@torch.no_grad()
def load(value: Any, saved: Any, part: Mapping[str, object]) -> None:
    """Loads a result of `read` into a value, and drops what an interrupted step has left half done."""
    for item, state in sorted(pairs(value, saved), key=lambda pair: random_states.is_generator(pair[0])):
        if isinstance(item, Tensor):
            item.copy_(state).grad = None
        elif isinstance(item, torch.Generator):
            item.set_state(state)
        elif deepspeed.is_engine(item):
            engines.load(item, state)
        elif isinstance(item, nn.Module):
            if engine := engine_modules.engine_of(item, engines_in(part)):
                engine_modules.load(engine, state)
            elif flat_parameters.is_wrapped(item):
                flat_parameters.load(item, state)
            else:
                item.load_state_dict(state)
            item.zero_grad()
        elif isinstance(item, torch.optim.Optimizer):
            zero.load(item, flat_parameters.join_state(item, state, modules_in(part)))
            for parameter in zero.parameters(item):
                parameter.grad = None
        else:
            item.load_state_dict(state)
            if isinstance(item, torch.amp.GradScaler) and item.is_enabled():
                torch_state.reset_scaler(item)


@torch.no_grad()
def restore_in_place(original: Any, saved: Any) -> Any:
    """Returns a saved plain value, in the original object if possible, so that its other names stay right."""
    saved = _into_parameters(original, saved)
    if saved is original or type(original) is not type(saved):
        return saved
    if random_states.copy_state(original, saved):
        return original
    numpy = sys.modules.get("numpy")
    is_array = isinstance(original, Tensor) or (numpy and isinstance(original, numpy.ndarray))
    if isinstance(original, list):
        original[:] = saved
    elif isinstance(original, set):
        original.clear()
        original.update(saved)
    elif isinstance(original, dict):
        original.clear()
        for key, item in saved.items():  # A Counter's `update` would add.
            original[key] = item
    elif is_array and (original.shape, original.dtype) == (saved.shape, saved.dtype):
        if flat_values.is_sharded(original):
            if original.placements != saved.placements:
                return saved
            original.copy_(saved)
        else:
            original[...] = saved
    else:
        return saved
    return original


def _into_parameters(original: Any, saved: Any) -> Any:
    """Puts saved tensors into the frozen parameters in their places, which a module may hold too."""
    if isinstance(original, nn.Parameter) and not original.requires_grad and isinstance(saved, Tensor):
        specs = {(each.shape, each.dtype, getattr(each, "placements", ())) for each in (original, saved)}
        return original.copy_(saved) if len(specs) == 1 else saved
    if type(original) is not type(saved) or not any(flat_values.leaves(original, nn.Parameter)):
        return saved
    if isinstance(saved, dict):
        for key in saved.keys() & original.keys():
            saved[key] = _into_parameters(original[key], saved[key])
    elif type(saved) in (list, tuple) and len(saved) == len(original):
        return type(saved)(map(_into_parameters, original, saved))
    return saved


def _items(value: object) -> Iterator[object]:
    """Returns the items of a list or a tuple, the values of a dict, and nothing for any other object."""
    if isinstance(value, dict):
        return iter(value.values())
    return iter(value if isinstance(value, list | tuple) else ())


def _modules(value: object) -> Iterator[nn.Module]:
    """Yields a value's modules, less DeepSpeed's engines, whose modules are values of their own."""
    return (each for each in objects(value, nn.Module) if not deepspeed.is_engine(each))


def _mode_flags(value: object) -> Iterator[tuple[object, str]]:
    for root in _modules(value):
        yield from ((module, "training") for module in root.modules())
        yield from ((parameter, "requires_grad") for parameter in flat_parameters.parameters(root))


def _non_persistent_buffers(value: object) -> Iterator[tuple[str, Tensor]]:
    """Yields those that can be written to, named without wrappers. Any other is a constant, or a cache."""
    for index, root in enumerate(_modules(value)):
        for name, buffer in torch_state.non_persistent_buffers(root):
            if (
                flat_values.is_set_aside(buffer)
                and not (flat_values.is_sharded(buffer) or buffer.is_meta or buffer.is_inference())
                and all(step or size < 2 for size, step in zip(buffer.shape, buffer.stride(), strict=True))
            ):
                steps = (step for step in name.split(".") if step and step not in fsdp1.WRAPPED)
                yield ".".join([str(index), *steps]), buffer
