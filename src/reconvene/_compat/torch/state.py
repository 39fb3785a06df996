"""The private names of torch with which a State is committed and restored."""

import functools

import torch
from torch import Tensor, nn

from reconvene._compat import available, require

_HAS_FOREACH = available(torch, "_foreach_copy_", otherwise="commits are slower")
_SHOWS_HOOKS = available(
    nn.Module(),
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_save_to_state_dict",
    otherwise="commits are slower, and hold tied weights twice",
)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, in one call if torch can."""
    if _HAS_FOREACH:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def has_default_state_dict(root: nn.Module) -> bool:
    """Tells whether no hook and no override takes part in making a module's `state_dict`."""
    return _SHOWS_HOOKS and not any(
        module._state_dict_hooks or module._state_dict_pre_hooks or _overrides_saving(type(module))  # type: ignore[arg-type]
        for module in root.modules()
    )


def check_scaler(scaler: torch.amp.GradScaler) -> None:
    """Raises UnsupportedRelease unless `reset_scaler` works on this enabled scaler."""
    require(scaler, "_per_optimizer_states", feature="a GradScaler in a State")


def reset_scaler(scaler: torch.amp.GradScaler) -> None:
    """Makes an enabled scaler forget which optimizers it has unscaled or stepped since its last `update`."""
    scaler._per_optimizer_states.clear()


@functools.cache
def _overrides_saving(kind: type) -> bool:
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state")
    return any(getattr(kind, name) is not getattr(nn.Module, name) for name in methods)
