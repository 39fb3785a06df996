"""The part of a model that a commit must hold. With PEFT that is the adapters, as in a checkpoint."""

from typing import Any

from torch import Tensor, nn

from reconvene.recovery.sharding import flat_parameters


def trained_part(model: nn.Module) -> nn.Module:
    """Returns a module with the tensors of a PEFT model that training changes, and any other model as it is.

    The frozen base is most of such a model, and a new worker's script loads it again.
    """
    adapters: Any = getattr(model, "peft_config", None)
    if not adapters or flat_parameters.is_wrapped(model):
        return model

    def is_adapters(name: str) -> bool:
        return not adapters.keys().isdisjoint(name.split("."))

    part = nn.Module()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or is_adapters(name):
            part.register_parameter(name.replace(".", "/"), parameter)
    for name, module in model.named_modules():
        # The module itself is kept, as it may put another tensor in a buffer's place.
        has_own_buffers = any(isinstance(each, Tensor) for each in module.buffers(recurse=False))
        is_leaf = next(module.children(), None) is None
        if (
            has_own_buffers
            and is_leaf
            and (is_adapters(name) or getattr(module, "track_running_stats", False))
        ):
            part.add_module(name.replace(".", "/"), module)
    return part
