"""Broadcasting and gathering parameters, optimizers and objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.core import world
from reconvene.horovod.torch import data_movement


def broadcast_parameters(params: Mapping[str, Any] | Sequence[Any], root_rank: int) -> None:
    """In place. A new worker on its way to the elastic function skips it, and gets the state there."""
    if isinstance(params, Mapping):
        named = sorted(params.items())
    elif isinstance(params, list | tuple):
        named = [each if isinstance(each, tuple) else (None, each) for each in params]
    else:
        raise ValueError(f"invalid params of type: {type(params)}; expected a state_dict or a list")
    if world.current().run.is_alone:
        return
    tensors = [tensor.data for _, tensor in named if isinstance(tensor, Tensor)]
    dense = [tensor.contiguous() for tensor in tensors]
    data_movement.start_broadcast(dense, root_rank, None, global_process_set, in_place=True).wait()
    for tensor, copy in zip(tensors, dense, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int, model: Any = None) -> None:
    """Broadcasts its state and hyperparameters. If the root has no state yet, all first take a step of zeros.

    As in Horovod, a rank that had no state is left with gradients of zeros.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast torch.optim.LBFGS state")
    if not optimizer.state:
        _fill_gradients_with_zeros(optimizer, model)
    if world.current().run.is_alone:
        return
    if not broadcast_object(bool(optimizer.state), root_rank):
        if optimizer.state:
            _fill_gradients_with_zeros(optimizer, model)
        getattr(optimizer, "step_locally", optimizer.step)()
    is_root = world.current().rank == data_movement.real_root(root_rank, global_process_set)
    state = broadcast_object(_on_the_cpu(optimizer.state_dict()) if is_root else None, root_rank)
    if not is_root:
        optimizer.load_state_dict(state)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    is_root = world.current().rank == data_movement.real_root(root_rank, process_set)
    data = _as_tensor(obj) if is_root else None
    length = data_movement.broadcast(
        torch.tensor([0 if data is None else len(data)], device="cpu"), root_rank, name, process_set
    )
    data = torch.empty(int(length), dtype=torch.uint8, device="cpu") if data is None else data
    data_movement.broadcast_(data, root_rank, name, process_set)
    return obj if is_root else _as_object(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    data = _as_tensor(obj)
    lengths, everything = data_movement.grouped_allgather(
        [torch.tensor([len(data)], device="cpu"), data], name
    )
    return [_as_object(piece) for piece in everything.split(lengths.tolist())]


def takes_sparse_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Tells whether it may be given one. Only those of torch's own that refuse them are known not to."""
    ancestors = set(type(optimizer).__mro__) - {torch.optim.Optimizer}
    is_torchs = any(each.__module__.startswith("torch.optim.") for each in ancestors)
    takes_them = isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad | torch.optim.SparseAdam)
    decays = any(group.get("weight_decay") for group in optimizer.param_groups)
    return not is_torchs or (takes_them and not decays)


def _as_tensor(value: object) -> Tensor:
    return torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)


def _as_object(data: Tensor) -> Any:
    buffer = bytearray(len(data))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(data)
    return cloudpickle.loads(buffer)


def _on_the_cpu(value: Any) -> Any:
    """Else every rank would open the root's GPU."""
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
            _give_way_to_a_sparse_gradient(parameter)


def _give_way_to_a_sparse_gradient(parameter: Tensor) -> None:
    """Drops the zeros if the first gradient is sparse. The sum would be dense, on some ranks only."""

    def on_gradient(gradient: Tensor) -> None:
        hook.remove()
        if gradient.is_sparse and parameter.grad is not None and not parameter.grad.is_sparse:
            parameter.grad = None

    hook = parameter.register_hook(on_gradient)
