"""The part of a model that a commit must hold. With PEFT that is the adapters, as in a checkpoint."""

from typing import Any

from torch import Tensor, nn

from reconvene.recovery import frozen_base
from reconvene.recovery.sharding import flat_parameters


def model_values(model: nn.Module) -> dict[str, object]:
    """Returns a model as a value, or for PEFT what training changes of it, and its frozen base."""
    adapters: Any = getattr(model, "peft_config", None)
    if not adapters or flat_parameters.is_wrapped(model):
        return {"model": model}

    part, frozen = nn.Module(), frozen_base.parameters(model)
    for name, parameter in model.named_parameters():
        if name not in frozen:
            part.register_parameter(name.replace(".", "/"), parameter)
    for name, module in model.named_modules():
        # The module itself is kept, as it may put another tensor in a buffer's place.
        has_own_buffers = any(isinstance(each, Tensor) for each in module.buffers(recurse=False))
        is_leaf = next(module.children(), None) is None
        is_trained = frozen_base.is_adapters(adapters, name) or getattr(module, "track_running_stats", False)
        if has_own_buffers and is_leaf and is_trained:
            part.add_module(name.replace(".", "/"), module)
    return {"model": part, "base": frozen_base.FrozenBase(frozen)}
