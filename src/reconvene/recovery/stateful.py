"""Reads and restores the objects in a State that have state of their own, such as modules and optimizers."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from reconvene._compat.torch import state as torch_state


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


def read(value: Any) -> Any:
    """Returns the state of a stateful value, without copying its tensors."""
    if isinstance(value, dict):
        return {key: read(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [read(item) for item in value]
    if isinstance(value, Tensor):
        return value
    if isinstance(value, nn.Module) and torch_state.has_default_state_dict(value):
        return value.state_dict(keep_vars=True)  # Tied weights then stay one tensor.
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def modes(value: object) -> list[bool]:
    """Returns what a `state_dict` omits: each module's `training`, and each parameter's `requires_grad`."""
    return [getattr(owner, flag) for owner, flag in _mode_flags(value)]


def set_modes(value: object, saved: list[bool]) -> None:
    """Restores what `modes` has returned."""
    for (owner, flag), setting in zip(_mode_flags(value), saved, strict=False):
        if getattr(owner, flag) != setting:
            setattr(owner, flag, setting)


def copies_on_load(value: object) -> bool:
    """Tells whether `load` surely copies all tensors. An optimizer keeps them, and `set_extra_state` may."""
    return isinstance(value, nn.Module) and all(
        type(module).set_extra_state is nn.Module.set_extra_state for module in value.modules()
    )


@torch.no_grad()
def load(value: Any, saved: Any) -> None:
    """Loads a result of `read` into a value, and drops what an interrupted step has left half done."""
    if isinstance(value, dict):
        for key, item in value.items():
            load(item, saved[key])
    elif isinstance(value, list | tuple):
        for item, saved_item in zip(value, saved, strict=True):
            load(item, saved_item)
    elif isinstance(value, Tensor):
        value.copy_(saved).grad = None
    elif isinstance(value, torch.Generator):
        value.set_state(saved)
    else:
        value.load_state_dict(saved)
        if isinstance(value, nn.Module):
            value.zero_grad()
        elif isinstance(value, torch.optim.Optimizer):
            for parameter in (parameter for group in value.param_groups for parameter in group["params"]):
                parameter.grad = None
        elif isinstance(value, torch.amp.GradScaler) and value.is_enabled():
            torch_state.reset_scaler(value)


@torch.no_grad()
def restore_in_place(original: Any, saved: Any) -> Any:
    """Returns a saved plain value, in the original object if possible, so that its other names stay right."""
    if type(original) is not type(saved):
        return saved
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
        original[...] = saved
    else:
        return saved
    return original


def _items(value: object) -> Iterator[object]:
    """Returns the items of a list or a tuple, the values of a dict, and nothing for any other object."""
    if isinstance(value, dict):
        return iter(value.values())
    return iter(value if isinstance(value, list | tuple) else ())


def _mode_flags(value: object) -> Iterator[tuple[object, str]]:
    if isinstance(value, nn.Module):
        yield from ((module, "training") for module in value.modules())
        yield from ((parameter, "requires_grad") for parameter in value.parameters())
    else:
        for item in _items(value):
            yield from _mode_flags(item)
