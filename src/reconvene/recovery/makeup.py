"""Tells that a state_dict would have the same structure and tensors as last time, without making it."""

import functools
import itertools
from typing import cast

from torch import Tensor, nn
from torch.optim import Optimizer

_SCALARS = frozenset([bool, int, float, str, type(None)])


def makeup(value: object) -> list[object] | None:
    """None if we cannot tell. Tensors appear by id, so the caller must keep them alive."""
    if isinstance(value, nn.Module):
        return _of_module(value)
    return _of_optimizer(value) if isinstance(value, Optimizer) else None


def _of_module(root: nn.Module) -> list[object] | None:
    found: list[object] = [id(root)]
    for module in (modules := [root]):
        if (
            module._state_dict_hooks
            or module._state_dict_pre_hooks
            or not _saves_plainly(cast(type, type(module)))
        ):
            return None
        for table in (module._parameters, module._buffers, module._modules):
            if table:
                found += table
                found += map(id, table.values())
        found.append(module.training)
        found += [
            parameter.requires_grad for parameter in module._parameters.values() if parameter is not None
        ]
        found += module._non_persistent_buffers_set
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return found


def _of_optimizer(optimizer: Optimizer) -> list[object] | None:
    hooked = optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks
    states = optimizer.state.values()
    if (
        hooked
        or type(optimizer).state_dict is not Optimizer.state_dict
        or not {dict}.issuperset(map(type, states))
    ):
        return None
    held = list(itertools.chain.from_iterable(map(dict.values, states)))
    if not {Tensor}.issuperset(map(type, held)):
        return None
    found: list[object] = [
        id(optimizer),
        *map(id, optimizer.state),
        *itertools.chain(*states),
        *map(id, held),
    ]
    for group in optimizer.param_groups:
        for name, setting in group.items():
            if name == "params":
                found += (name, *map(id, setting))
            elif _SCALARS.issuperset(map(type, setting if type(setting) is tuple else [setting])):
                found += (name, setting)
            else:
                return None
    return found


@functools.cache
def _saves_plainly(kind: type) -> bool:
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state")
    return all(getattr(kind, name) is getattr(nn.Module, name) for name in methods)
