"""Reads and loads optimizers, including ZeroRedundancyOptimizer, whose own way needs collectives.

Its state is that of an ordinary optimizer over the same parameters, less the entries that other ranks have.
"""

import gc
import sys
import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from reconvene.recovery.sharding.layouts import LayoutError

_owners: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Optimizer] | None] = weakref.WeakKeyDictionary()


def _zero_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())


def is_zero(optimizer: object) -> bool:
    """Tells whether this is a ZeroRedundancyOptimizer."""
    return isinstance(optimizer, _zero_class())


def parameters(optimizer: Optimizer) -> list[Tensor]:
    """Returns an optimizer's parameters, in the order in which its state_dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """Returns a ZeroRedundancyOptimizer's inner optimizer, and any other as it is."""
    inner = getattr(optimizer, "optim", None) if is_zero(optimizer) else None
    return inner if isinstance(inner, Optimizer) else optimizer


def owner(optimizer: Optimizer) -> Optimizer | None:
    """Returns the ZeroRedundancyOptimizer whose inner optimizer this is, if there is one."""
    if not (kind := _zero_class()) or is_zero(optimizer):
        return None
    if optimizer not in _owners:  # Nothing leads from the inner one to it, so the collector is asked.
        near = gc.get_referrers(optimizer)
        attributes = [each for each in near if type(each) is dict and each.get("optim") is optimizer]
        near += gc.get_referrers(*attributes) if attributes else []
        found = (each for each in near if issubclass(type(each), kind) and local_optimizer(each) is optimizer)
        _owners[optimizer] = next(map(weakref.ref, found), None)
    reference = _owners[optimizer]
    return reference() if reference else None


def own_indices(optimizer: Optimizer) -> list[int]:
    """Returns the number in a ZeroRedundancyOptimizer of each parameter of its inner optimizer."""
    if (inner := local_optimizer(optimizer)) is optimizer:
        raise LayoutError("overlap_with_ddp=True leaves a ZeroRedundancyOptimizer no state_dict to read")
    numbers = {id(parameter): index for index, parameter in enumerate(parameters(optimizer))}
    return [numbers[id(parameter)] for parameter in parameters(inner)]


def read(optimizer: Optimizer) -> Any:
    """Returns the state that this rank has of any optimizer."""
    if not is_zero(optimizer):
        if outer := owner(optimizer):  # A scheduler steers that one, which passes it on only at a step.
            _copy_settings(outer, optimizer)
        return optimizer.state_dict()
    indices, inner = own_indices(optimizer), local_optimizer(optimizer).state_dict()
    state = {indices[key] if isinstance(key, int) else key: entry for key, entry in inner["state"].items()}
    return {"state": state, "param_groups": Optimizer.state_dict(optimizer)["param_groups"]}


def load(optimizer: Optimizer, saved: Any) -> None:
    """Loads a result of `read`. Raises LayoutError if it has the state of another rank's parameters."""
    if not is_zero(optimizer):
        optimizer.load_state_dict(saved)
        if outer := owner(optimizer):
            _copy_settings(optimizer, outer)
        return
    numbers = {index: number for number, index in enumerate(own_indices(optimizer))}
    if any(isinstance(key, int) and key not in numbers for key in saved["state"]):
        raise LayoutError("it was saved with the state of parameters that another rank has now")
    Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": saved["param_groups"]})
    _copy_settings(optimizer, inner := local_optimizer(optimizer))
    state = {numbers.get(key, key): entry for key, entry in saved["state"].items()}
    inner.load_state_dict({**inner.state_dict(), "state": state})


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for settings, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update({key: value for key, value in settings.items() if key != "params"})
