"""Reading and restoring the things that a State can hold."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from reconvene.recovery.makeup import makeup


def is_stateful(value: object) -> bool:
    """Its state is loaded into it. A plain value is replaced."""
    if isinstance(value, list | tuple | dict):
        return bool(value) and is_stateful(next(iter(value.values() if isinstance(value, dict) else value)))
    if isinstance(value, Tensor):
        return value.is_leaf and value.requires_grad
    loadable = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return isinstance(value, torch.Generator) or (loadable and not isinstance(value, type))


def check(name: str, value: object) -> None:
    if isinstance(value, list | tuple | dict):
        items = list(value.values() if isinstance(value, dict) else value)
        if len({is_stateful(item) for item in items}) > 1:
            raise TypeError(f"state.{name} mixes plain values with objects that have state; give them apart")
        for item in items:
            check(name, item)


def read(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: read(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [read(item) for item in value]
    if isinstance(value, Tensor):
        return value
    if isinstance(value, nn.Module) and makeup(value):
        return value.state_dict(keep_vars=True)
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def modes(value: object) -> list[bool]:
    """What a state_dict leaves out: which modules are in training mode, and which parameters are frozen."""
    return [getattr(owner, flag) for owner, flag in _switches(value)]


def set_modes(value: object, saved: list[bool]) -> None:
    for (owner, flag), setting in zip(_switches(value), saved, strict=False):
        if getattr(owner, flag) != setting:
            setattr(owner, flag, setting)


def _switches(value: object) -> Iterator[tuple[object, str]]:
    if isinstance(value, nn.Module):
        yield from ((module, "training") for module in value.modules())
        yield from ((parameter, "requires_grad") for parameter in value.parameters())
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _switches(item)


def keeps_what_it_loads(value: object) -> bool:
    """Optimizers do, so they must be given copies."""
    return not (isinstance(value, nn.Module) and all(map(_only_copies, value.modules())))


@torch.no_grad()
def load(value: Any, saved: Any) -> None:
    """Also drops what a step that was cut short has left half done."""
    if isinstance(value, dict):
        for key, item in value.items():
            load(item, saved[key])
    elif isinstance(value, list | tuple):
        for item, its in zip(value, saved, strict=True):
            load(item, its)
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
            value._per_optimizer_states.clear()


@torch.no_grad()
def refill(original: Any, saved: Any) -> Any:
    """The saved value, in the original object if that can be done, so that other names for it stay right."""
    numpy = sys.modules.get("numpy")
    if type(original) is not type(saved):
        return saved
    if isinstance(original, list):
        original[:] = saved
    elif isinstance(original, dict | set):
        original.clear()
        original.update(saved) if isinstance(original, set) else _insert_all(original, saved)
    elif isinstance(original, Tensor) or (numpy and isinstance(original, numpy.ndarray)):
        if (original.shape, original.dtype) != (saved.shape, saved.dtype):
            return saved
        original[...] = saved
    else:
        return saved
    return original


def _insert_all(target: dict[Any, Any], source: dict[Any, Any]) -> None:
    for key, item in source.items():  # A Counter's `update` would add.
        target[key] = item


def _only_copies(module: nn.Module) -> bool:
    return type(module).set_extra_state is nn.Module.set_extra_state
