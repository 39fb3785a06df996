"""The private names of torch with which a State is committed and restored."""

import operator
from collections.abc import Iterator
from typing import Any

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
_TABLES = ("_parameters", "_buffers", "_modules", "_state_dict_hooks", "_state_dict_pre_hooks")
_SAVING_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
# The first only reshards, and the second only renames keys.
_HARMLESS_HOOKS = (
    "FSDPParamGroup._register_state_dict_hooks.<locals>.to_sharded_hook",
    "ActivationWrapper._post_state_dict_hook",
)

saving_methods = operator.attrgetter(*_SAVING_METHODS)
module_tables = operator.itemgetter(*_TABLES)
"""Takes a module's `vars`, and returns the dicts from which its `state_dict` is made."""
non_persistent_names = operator.itemgetter("_non_persistent_buffers_set")


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, in one call if torch can."""
    if _HAS_FOREACH:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


@torch.no_grad()
def changes_of(tensor: Any) -> int:
    """Returns how often a tensor or this rank's shard of it was written to, other than through its `data`."""
    require(Tensor, "_version", feature="committing what a framework's training has changed")
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return 0 if local.is_inference() else int(local._version)


def has_default_state_dict(root: nn.Module) -> bool:
    """Tells whether a module's `state_dict` holds just its parameters and buffers, whatever hooks it has."""
    return _SHOWS_HOOKS and not any(
        saving_hooks(module) or "state_dict" in vars(module) or _overrides(type(module), _SAVING_METHODS)
        for module in root.modules()
    )


def has_plain_tables(module: nn.Module) -> bool:
    """Tells whether `module_tables` and `non_persistent_names` work on a module. A scripted one differs."""
    attributes = vars(module)
    has_names = isinstance(attributes.get("_non_persistent_buffers_set"), set)
    return has_names and all(isinstance(attributes.get(name), dict) for name in _TABLES)


def overrides_state_dict(module: nn.Module) -> bool:
    """Tells whether a module's class puts more into a `state_dict` than its tensors and its extra state."""
    return _overrides(type(module), _SAVING_METHODS[:2])


def saving_hooks(module: nn.Module) -> list[object]:
    """Returns the hooks of one module that may change what its `state_dict` holds."""
    hooks = (*module._state_dict_hooks.values(), *module._state_dict_pre_hooks.values())
    return [hook for hook in hooks if getattr(hook, "__qualname__", "") not in _HARMLESS_HOOKS]


def loads_by_copying(module: nn.Module) -> bool:
    """Tells whether only torch's own code, which keeps none of them, sees the tensors that a module loads."""
    hooks = vars(module).get("_load_state_dict_pre_hooks", {}).values()
    methods = ("load_state_dict", "_load_from_state_dict")
    code = [
        *(getattr(hook, "hook", hook) for hook in hooks),
        *(getattr(module, name, None) for name in methods),
    ]
    return type(module).set_extra_state is nn.Module.set_extra_state and all(
        str(getattr(each, "__module__", "")).startswith(("torch.nn.modules.", "torch.distributed."))
        for each in code
    )


def is_managed_by_fsdp2(module: nn.Module) -> bool:
    """Tells whether `fully_shard` has sharded this module's own parameters."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields a module's children. Unlike `named_children`, it yields a shared one under each of its names."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def own_state(module: nn.Module) -> dict[str, Any]:
    """Returns a module's own entries in a `state_dict`, without its children's and without running hooks."""
    found: dict[str, Any] = {}
    module._save_to_state_dict(found, "", True)
    return found


def non_persistent_buffers(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the buffers that a module's `state_dict` omits, with their names."""
    for prefix, module in root.named_modules():
        for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
            if isinstance(buffer := getattr(module, name, None), Tensor):
                yield f"{prefix}.{name}", buffer


def has_default_optimizer_state(optimizer: torch.optim.Optimizer) -> bool:
    """Tells whether no hook and no override takes part in making an optimizer's `state_dict`."""
    attributes = vars(optimizer)
    return (
        type(optimizer).state_dict is torch.optim.Optimizer.state_dict
        and "state_dict" not in attributes
        and not attributes.get("_optimizer_state_dict_pre_hooks", True)
        and not attributes.get("_optimizer_state_dict_post_hooks", True)
    )


def check_scaler(scaler: torch.amp.GradScaler) -> None:
    """Raises UnsupportedRelease unless `reset_scaler` works on this enabled scaler."""
    require(scaler, "_per_optimizer_states", feature="a GradScaler in a State")


def reset_scaler(scaler: torch.amp.GradScaler) -> None:
    """Makes an enabled scaler forget which optimizers it has unscaled or stepped since its last `update`."""
    scaler._per_optimizer_states.clear()


def _overrides(kind: type, methods: tuple[str, ...]) -> bool:
    return any(getattr(kind, name) is not getattr(nn.Module, name) for name in methods)


def give_sampler_to_workers(loader: Any, sampler: object) -> None:
    """Has a DataLoader's persistent workers, if it has started any, take their indices from this sampler."""
    require(loader, "_iterator", feature="resuming a DataLoader")
    if loader._iterator is not None:
        require(loader._iterator, "_index_sampler", feature="resuming a DataLoader")
        loader._iterator._index_sampler = sampler
