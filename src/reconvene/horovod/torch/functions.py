"""Broadcasts and gathers parameters, optimizers and objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.core import collectives
from reconvene.horovod.core.negotiation import Kind
from reconvene.horovod.core.world import current_world
from reconvene.horovod.torch import handles, operations


def broadcast_parameters(params: Mapping[str, Any] | Sequence[Any], root_rank: int) -> None:
    """Overwrites the tensors of a `state_dict`, or of a list with or without names, with the root's.

    A new worker on its way to the elastic function skips it, and gets the state there.
    """
    if isinstance(params, Mapping):
        named = sorted(params.items())
    elif isinstance(params, list | tuple):
        named = [each if isinstance(each, tuple) else (None, each) for each in params]
    else:
        raise ValueError(f"invalid params of type: {type(params)}; expected a state_dict or a list")
    if current_world().runtime.has_placeholder_group:
        return
    tensors = [tensor.data for _, tensor in named if isinstance(tensor, Tensor)]
    dense = [tensor.contiguous() for tensor in tensors]
    root = handles.torch_root(root_rank, global_process_set)
    handles.start(Kind.BROADCAST, dense, None, global_process_set, in_place=True, root=root).wait()
    for tensor, copy in zip(tensors, dense, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int, model: Any = None) -> None:
    """Gives an optimizer the root's state and hyperparameters. `model` shows which gradients are sparse.

    If the root has no state yet, all first take a step of zeros. As in Horovod, a rank that had no state is
    left with gradients of zeros. A new worker skips the broadcast, as in `broadcast_parameters`.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast torch.optim.LBFGS state")
    if not optimizer.state:
        _fill_gradients_with_zeros(optimizer, model)
    if current_world().runtime.has_placeholder_group:
        return
    if not broadcast_object(bool(optimizer.state), root_rank):
        if optimizer.state:
            _fill_gradients_with_zeros(optimizer, model)
        step = getattr(optimizer, "step_locally", optimizer.step)
        step()
    is_root = current_world().rank == current_world().root(root_rank)
    state = broadcast_object(_on_the_cpu(optimizer.state_dict()) if is_root else None, root_rank)
    if not is_root:
        optimizer.load_state_dict(state)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns the root's object, which may be anything that cloudpickle takes."""
    is_root = current_world().rank == current_world().root(root_rank, process_set.slots)
    data = collectives.pickled(obj) if is_root else None
    length = torch.tensor([0 if data is None else len(data)], device="cpu")
    operations.broadcast_(length, root_rank, name, process_set)
    if data is None:
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    operations.broadcast_(data, root_rank, name, process_set)
    return obj if is_root else collectives.unpickled(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns the objects of all ranks in their order. Each may be anything that cloudpickle takes."""
    return current_world().gather(obj, name or "")


def takes_sparse_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Tells whether an optimizer may take sparse gradients. Only some of torch's own are known not to."""
    ancestors = set(type(optimizer).__mro__) - {torch.optim.Optimizer}
    is_torchs = any(each.__module__.startswith("torch.optim.") for each in ancestors)
    takes_them = isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad | torch.optim.SparseAdam)
    decays = any(group.get("weight_decay") for group in optimizer.param_groups)
    return not is_torchs or (takes_them and not decays)


def _on_the_cpu(value: Any) -> Any:
    """Moves a state's tensors to the CPU, or else every rank would open the root's GPU."""
    if isinstance(value, dict):
        return {key: _on_the_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value


def _fill_gradients_with_zeros(optimizer: torch.optim.Optimizer, model: Any) -> None:
    modules = model.modules() if model is not None and takes_sparse_gradients(optimizer) else ()
    sparse = {module.weight for module in modules if getattr(module, "sparse", False) is True}
    parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    for parameter in parameters:
        zeros = torch.zeros_like(parameter)
        is_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
        parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
        if not is_sparse:
            _drop_zeros_if_gradient_is_sparse(parameter)


def _drop_zeros_if_gradient_is_sparse(parameter: Tensor) -> None:
    """Drops the zeros if the first gradient is sparse. The sum would be dense, on some ranks only."""

    def on_gradient(gradient: Tensor) -> None:
        hook.remove()
        if gradient.is_sparse and parameter.grad is not None and not parameter.grad.is_sparse:
            parameter.grad = None

    hook = parameter.register_hook(on_gradient)
