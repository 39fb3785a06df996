"""The part of a model that a commit must hold. With PEFT that is the adapters, as in a checkpoint."""

from typing import Any

from torch import Tensor, nn

from reconvene.recovery import replication
from reconvene.recovery.sharding import flat_parameters


def trained_part(model: nn.Module) -> nn.Module:
    """Returns a module with the tensors of a PEFT model that training changes, and any other model as it is.

    The frozen base is most of such a model, and a new worker's script loads it again.
    """
    adapters: Any = getattr(model, "peft_config", None)
    if not adapters or flat_parameters.is_wrapped(model):
        return model

    part = nn.Module()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or _is_adapters(adapters, name):
            part.register_parameter(name.replace(".", "/"), parameter)
    for name, module in model.named_modules():
        # The module itself is kept, as it may put another tensor in a buffer's place.
        has_own_buffers = any(isinstance(each, Tensor) for each in module.buffers(recurse=False))
        is_leaf = next(module.children(), None) is None
        if (
            has_own_buffers
            and is_leaf
            and (_is_adapters(adapters, name) or getattr(module, "track_running_stats", False))
        ):
            part.add_module(name.replace(".", "/"), module)
    return part


def base_checksum(model: nn.Module) -> int:
    """Returns a checksum of a PEFT model's frozen base, as far as each rank holds that whole, or else 0."""
    if not (adapters := getattr(model, "peft_config", None)) or flat_parameters.is_wrapped(model):
        return 0
    frozen = (
        parameter
        for name, parameter in model.named_parameters()
        if not (parameter.requires_grad or _is_adapters(adapters, name))
    )
    return replication.checksum(each for each in frozen if type(each) is nn.Parameter and not each.is_meta)


def _is_adapters(adapters: Any, name: str) -> bool:
    return not adapters.keys().isdisjoint(name.split("."))
