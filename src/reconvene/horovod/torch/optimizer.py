"""`DistributedOptimizer`."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reconvene.horovod.common.process_sets import ProcessSet, global_process_set
from reconvene.horovod.core import world
from reconvene.horovod.core.negotiation import Op
from reconvene.horovod.torch import reductions
from reconvene.horovod.torch.compression import Compression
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
        raise ValueError("gradient_predivide_factor is for op=Average only")
    if op == Op.Adasum and process_set.slots is not None:
        raise ValueError("Adasum needs the global process set")
    if num_groups:
        warnings.warn("`num_groups` is deprecated; use `groups`", DeprecationWarning, stacklevel=2)
    parameters = _parameters(optimizer)
    names, together = _names(parameters, named_parameters), _groups(groups or num_groups, parameters)
    base = type(optimizer)
    made: Any = object.__new__(type(base.__name__, (_Adasum if op == Op.Adasum else _Reducing, base), {}))
    # Not through the class's own `__init__`, whose arguments we do not know.
    own = {name: value for name, value in vars(optimizer).items() if not callable(getattr(base, name, None))}
    vars(made).update(own)
    torch.optim.Optimizer.__init__(made, optimizer.param_groups, optimizer.defaults)
    if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state as it is built.
        made.state.update(optimizer.state)
    made.process_set, made.op, made._compression = process_set, Op(op), compression
    if op != Op.Adasum:
        scales = (1 / gradient_predivide_factor, float(gradient_predivide_factor))
        made._reducer = Reducer(
            process_set, Op(op), scales, compression, together, sparse_as_dense=sparse_as_dense
        )
        made._reducer.watch(names)
    made.set_backward_passes_per_step(backward_passes_per_step)
    return made


class _Distributed(torch.optim.Optimizer):
    backward_passes_per_step = 1

    def set_backward_passes_per_step(self, passes: int) -> None:
        if passes <= 0:
            raise ValueError(f"backward_passes_per_step={passes}: expected 1 or more")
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
    _is_synchronized = False
    _skips_synchronize = False

    def set_backward_passes_per_step(self, passes: int) -> None:
        super().set_backward_passes_per_step(passes)
        self._reducer.passes_per_step = passes

    def synchronize(self) -> None:
        self._reducer.synchronize()
        self._is_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a step after `synchronize`, as when gradients are clipped in between."""
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self._skips_synchronize:
            if self._is_synchronized:
                words = (
                    "step() reduces the gradients again; call it inside `with optimizer.skip_synchronize():`"
                )
                warnings.warn(words, stacklevel=3)
            self.synchronize()
        self._is_synchronized = False
        return self.step_locally(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._reducer.is_in_flight:
            raise AssertionError(
                "zero_grad() was called after backward(), but before step() or synchronize()"
            )
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reducer.forget()
        self._is_synchronized = False
        super().load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if "_reducer" in vars(self):
            self._reducer.watch(_names(_parameters(self), None))


class _Adasum(_Distributed):
    """Each rank takes its own step, and the steps are combined."""

    _compression: Any

    def synchronize(self) -> None:
        pass

    def skip_synchronize(self) -> None:
        raise AssertionError("Adasum combines steps and not gradients, so there is nothing to skip")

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


def _names(parameters: list[Tensor], named: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    if named is None:
        return {parameter: f"parameter.{index}" for index, parameter in enumerate(parameters)}
    pairs = list(named)
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError(
            "named_parameters takes pairs of a name and a parameter, as model.named_parameters()"
        )
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(
            f"the names in named_parameters must be unique, but these repeat: {', '.join(twice)}"
        )
    names, wanted = {parameter: name for name, parameter in pairs}, set(parameters)
    if unnamed := len(wanted - names.keys()):
        raise ValueError(f"named_parameters lacks {unnamed} of the optimizer's parameters")
    return {parameter: name for parameter, name in names.items() if parameter in wanted}


def _groups(groups: int | Sequence[Sequence[Tensor]], parameters: list[Tensor]) -> Sequence[Sequence[Tensor]]:
    if isinstance(groups, int) and groups >= 0:
        count = len(parameters)
        return [parameters[count * each // groups : count * (each + 1) // groups] for each in range(groups)]
    if isinstance(groups, list) and all(isinstance(group, list) for group in groups):
        return groups
    raise ValueError("groups takes a count, or a list of lists of parameters")
