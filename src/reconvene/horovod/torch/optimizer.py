"""`DistributedOptimizer`."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.common.util import split_list
from reconvene.horovod.core import world
from reconvene.horovod.core.negotiation import Op
from reconvene.horovod.torch import reductions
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
    """An optimizer of a subclass of the given one's class, on the same parameter groups."""
    if gradient_predivide_factor != 1.0 and op != Op.Average:
        raise ValueError("gradient_predivide_factor not supported with op != Average")
    if op == Op.Adasum and process_set.slots is not None:
        raise NotImplementedError("Adasum does not support non-global process sets yet.")
    if num_groups:
        words = "Parameter `num_groups` has been replaced by `groups` and will be removed in v0.23.0."
        warnings.warn(words, DeprecationWarning, stacklevel=2)
    parameters = _parameters(optimizer)
    names, together = _names(optimizer, named_parameters), _groups(groups or num_groups, parameters)
    base = type(optimizer)
    made: Any = object.__new__(type(base.__name__, (_Adasum if op == Op.Adasum else _Reducing, base), {}))
    # Not through the class's own `__init__`, whose arguments we do not know.
    own = {name: value for name, value in vars(optimizer).items() if not callable(getattr(base, name, None))}
    vars(made).update(own)
    torch.optim.Optimizer.__init__(made, optimizer.param_groups, optimizer.defaults)
    if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state as it is built.
        made.state.update(optimizer.state)
    made.process_set, made.op, made._compression = process_set, Op(op), compression
    made.gradient_predivide_factor, made.sparse_as_dense = gradient_predivide_factor, sparse_as_dense
    made._parameter_names = names
    if op != Op.Adasum:
        scales = (1 / gradient_predivide_factor, float(gradient_predivide_factor))
        made._reducer = Reducer(
            process_set,
            Op(op),
            scales,
            compression,
            together,
            sparse_as_dense=sparse_as_dense,
            restores_sparse=takes_sparse_gradients(optimizer),
        )
        made._watch_parameters()
    made.set_backward_passes_per_step(backward_passes_per_step)
    return made


class _Distributed(torch.optim.Optimizer):
    backward_passes_per_step = 1
    _parameter_names: dict[Tensor, str]

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes <= 0:
            raise ValueError(f"backward_passes_per_step must be > 0, not {passes}")
        self.backward_passes_per_step = passes

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Into the same groups, which a scheduler may still steer through the optimizer that was wrapped."""
        groups = self.param_groups
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups

    def step_locally(self, closure: Callable[[], Any] | None = None) -> Any:
        """Without torch's wrapper of the base class's step, which would run the step's hooks again."""
        step = super().step.__func__  # type: ignore[attr-defined]
        return (step.__wrapped__ if getattr(step, "hooked", False) else step)(self, closure)


class _Reducing(_Distributed):
    _reducer: Reducer
    # Scripts read and set these two by Horovod's names.
    _synchronized = False
    _should_synchronize = True

    def set_backward_passes_per_step(self, passes: int) -> None:
        super().set_backward_passes_per_step(passes)
        self._reducer.passes_per_step = passes

    def synchronize(self) -> None:
        self._reducer.synchronize()
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a step after `synchronize`, as when gradients are clipped in between."""
        self._should_synchronize = False
        try:
            yield
        finally:
            self._should_synchronize = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._should_synchronize:
            if self._synchronized:
                words = (
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(). This can cause training slowdown."
                )
                warnings.warn(words, stacklevel=3)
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
            self._watch_parameters()

    def _watch_parameters(self) -> None:
        ours = set(_parameters(self))
        self._reducer.watch({each: name for each, name in self._parameter_names.items() if each in ours})


class _Adasum(_Distributed):
    """Each rank takes its own step, and the steps are combined."""

    _compression: Any

    def synchronize(self) -> None:
        pass

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        if len(world.current().members) > 1:
            raise AssertionError("Skipping synchronization is not supported when using Adasum optimizer.")
        return contextlib.nullcontext()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        parameters = [each.data for each in _parameters(self) if each.requires_grad]
        before = [parameter.clone() for parameter in parameters]
        loss = self.step_locally(closure)
        if len(world.current().members) > 1:
            moves = [(now - then).contiguous() for now, then in zip(parameters, before, strict=True)]
            combined = reductions.grouped_allreduce(moves, compression=self._compression, op=Op.Adasum)
            for parameter, then, move in zip(parameters, before, combined, strict=True):
                parameter.copy_(then + move)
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
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(
            f"Parameter names in named_parameters must be unique. Found duplicates: {', '.join(twice)}"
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
