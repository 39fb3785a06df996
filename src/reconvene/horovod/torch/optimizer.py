"""`DistributedOptimizer`, and the classes that it mixes into the script's optimizer."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reconvene._compat.torch.horovod import probe_step_hooks, without_hooks
from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.common.util import split_list
from reconvene.horovod.core.negotiation import Op
from reconvene.horovod.core.world import current_world
from reconvene.horovod.torch import operations
from reconvene.horovod.torch.compression import Compression
from reconvene.horovod.torch.functions import takes_sparse_gradients
from reconvene.horovod.torch.reducer import Reducer


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Op.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer whose `step` first reduces the gradients over all ranks.

    Args:
        optimizer: The one to wrap. The result is of a subclass of its class, on the same parameter groups.
        named_parameters: A unique name for each parameter, as from `model.named_parameters()`.
        compression: As in `allreduce`.
        backward_passes_per_step: How many passes add up on each rank before their gradients are reduced.
        op: As in `allreduce`. With `Adasum`, each rank takes its own step and the steps are combined.
        gradient_predivide_factor: What an average divides by before the sum, and multiplies by after it.
        num_groups: A deprecated way to give `groups` a number.
        groups: Lists of parameters that are reduced together, or into how many lists to cut them.
        sparse_as_dense: Whether to reduce sparse gradients as dense ones.
        process_set: The ranks that take part.

    Raises:
        ValueError: A parameter has no name, a name or a parameter comes twice, or a number is out of range.
    """
    if gradient_predivide_factor != 1.0 and op != Op.Average:
        raise ValueError("gradient_predivide_factor not supported with op != Average")
    if op == Op.Adasum and process_set.slots is not None:
        raise NotImplementedError("Adasum does not support non-global process sets yet.")
    if num_groups:
        message = "Parameter `num_groups` has been replaced by `groups` and will be removed in v0.23.0."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
    names = _names(optimizer, named_parameters)
    fused_groups = _groups(groups or num_groups, _parameters(optimizer))
    wrapper = _copy_as_subclass(optimizer, _AdasumOptimizer if op == Op.Adasum else _GradientOptimizer)
    wrapper.process_set, wrapper.op = process_set, Op(op)
    wrapper.gradient_predivide_factor, wrapper.sparse_as_dense = gradient_predivide_factor, sparse_as_dense
    wrapper._compression, wrapper._parameter_names = compression, names  # noqa: SLF001
    if op != Op.Adasum:
        scales = (1 / gradient_predivide_factor, float(gradient_predivide_factor))
        takes_sparse = takes_sparse_gradients(optimizer)
        reducer = Reducer(
            process_set, Op(op), scales, compression, fused_groups, sparse_as_dense, takes_sparse
        )
        reducer.watch(_parameters(wrapper), names)
        wrapper._reducer = reducer  # noqa: SLF001
    wrapper.set_backward_passes_per_step(backward_passes_per_step)
    return wrapper


def _copy_as_subclass(optimizer: torch.optim.Optimizer, mixin: type) -> Any:
    base = type(optimizer)
    # Not through the class's own `__init__`, whose arguments we do not know.
    copy: Any = object.__new__(type(base.__name__, (mixin, base), {}))
    own = {name: value for name, value in vars(optimizer).items() if not callable(getattr(base, name, None))}
    vars(copy).update(own)
    torch.optim.Optimizer.__init__(copy, optimizer.param_groups, optimizer.defaults)
    probe_step_hooks(copy)
    if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state as it is built.
        copy.state.update(optimizer.state)
    return copy


class _DistributedBase(torch.optim.Optimizer):
    """What every distributed optimizer adds to the class that it wraps."""

    backward_passes_per_step = 1
    _parameter_names: dict[Tensor, str]

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many backward passes add up before their gradients are reduced."""
        if passes <= 0:
            raise ValueError(f"backward_passes_per_step must be > 0, not {passes}")
        self.backward_passes_per_step = passes

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state into the same groups, which a scheduler of the wrapped optimizer may still steer."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups

    def step_locally(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the wrapped class's step, without reducing anything or running the step's hooks again."""
        return without_hooks(super().step.__func__)(self, closure)  # type: ignore[attr-defined]


class _GradientOptimizer(_DistributedBase):
    """A distributed optimizer that reduces the gradients before each step."""

    _reducer: Reducer
    # Scripts read and set these two by Horovod's names.
    _synchronized = False
    _should_synchronize = True

    def set_backward_passes_per_step(self, passes: int) -> None:
        super().set_backward_passes_per_step(passes)
        self._reducer.passes_per_step = passes

    def synchronize(self) -> None:
        """Waits until every gradient is reduced. `step` calls it."""
        self._reducer.synchronize()
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Lets a `step` in the block follow a `synchronize`, as when gradients are clipped in between."""
        self._should_synchronize = False
        try:
            yield
        finally:
            self._should_synchronize = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._should_synchronize:
            if self._synchronized:
                message = (
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(). This can cause training slowdown."
                )
                warnings.warn(message, stacklevel=3)
            self.synchronize()
        self._synchronized = False
        return self.step_locally(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._reducer.is_in_flight:
            raise AssertionError(
                "optimizer.zero_grad() was called after loss.backward() but before optimizer.step() or "
                "optimizer.synchronize()."
            )
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reducer.forget()
        self._synchronized = False
        super().load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_reducer" in vars(self):
            self._parameter_names = _names(self, None) | self._parameter_names
            self._reducer.watch(_parameters(self), self._parameter_names)


class _AdasumOptimizer(_DistributedBase):
    """A distributed optimizer in which each rank takes its own step, and the steps are combined."""

    _compression: Any

    def synchronize(self) -> None:
        """Does nothing, since no gradient is reduced."""

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        if len(current_world().members) > 1:
            raise AssertionError("Skipping synchronization is not supported when using Adasum optimizer.")
        return contextlib.nullcontext()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        parameters = [each.data for each in _parameters(self) if each.requires_grad]
        before = [parameter.clone() for parameter in parameters]
        loss = self.step_locally(closure)
        if len(current_world().members) > 1:
            deltas = [(now - then).contiguous() for now, then in zip(parameters, before, strict=True)]
            combined = operations.grouped_allreduce(deltas, compression=self._compression, op=Op.Adasum)
            for parameter, then, delta in zip(parameters, before, combined, strict=True):
                parameter.copy_(then + delta)
        return loss


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(optimizer: torch.optim.Optimizer, named: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    if named is None:
        return {
            parameter: f"allreduce.noname.{number}.{index}"
            for number, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
        }
    pairs = list(named)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError(
            "named_parameters should be a sequence of tuples (name, parameter), usually produced by "
            "model.named_parameters()."
        )
    if duplicates := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(
            f"Parameter names in named_parameters must be unique. Found duplicates: {', '.join(duplicates)}"
        )
    names = {parameter: name for name, parameter in pairs}
    if unnamed := len(set(_parameters(optimizer)) - names.keys()):
        raise ValueError(
            "named_parameters was specified, but one or more model parameters were not named. "
            f"It lacks {unnamed} of the optimizer's parameters."
        )
    return names


def _groups(groups: int | Sequence[Sequence[Tensor]], parameters: list[Tensor]) -> Sequence[Sequence[Tensor]]:
    if isinstance(groups, int) and groups >= 0:
        return split_list(parameters, groups)
    if not (isinstance(groups, list) and all(isinstance(group, list | tuple) for group in groups)):
        raise ValueError("groups should be a non-negative integer or a list of list of torch.Tensor.")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("groups must consist of torch.Tensor.")
    if len(set(members)) < len(members):
        raise ValueError("A parameter can only appear once in groups.")
    return groups
