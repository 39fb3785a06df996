"""Follows the optimizers of a LightningModule with manual optimization, which steps each when it likes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from reconvene._compat.torch.state import changes_of


class ManualOptimizers:
    """Counts their steps. Its state is the gradients that no step has used, as one may still accumulate."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.steps = 0
        """Lightning counts only the steps that are made through its wrappers."""
        self._optimizers = optimizers
        self._used: Any = WeakTensorKeyDictionary()  # Each gradient's version at its last step.
        self._saved: dict[int, Tensor] = {}
        self._hooks = [each.register_step_post_hook(self._note_step) for each in optimizers]

    def close(self) -> None:
        """Leaves the optimizers as they were given."""
        for hook in self._hooks:
            hook.remove()

    def state_dict(self) -> dict[int, Tensor]:
        """Returns the gradients that have changed since their last step, by their parameters' numbers."""
        return self._saved or {
            number: each.grad
            for number, each in enumerate(_parameters(*self._optimizers))
            if each.grad is not None and self._used.get(each.grad) != changes_of(each.grad)
        }

    def load_state_dict(self, saved: dict[int, Tensor]) -> None:
        """Keeps gradients for `put_back`, as loading a module or an optimizer drops its own."""
        self._saved = saved

    def put_back(self) -> None:
        """Gives the parameters the gradients that have been loaded."""
        saved, self._saved = self._saved, {}
        for number, parameter in enumerate(_parameters(*self._optimizers)):
            if number in saved:
                parameter.grad = saved[number].to(parameter.device)

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.steps += 1
        for parameter in _parameters(optimizer):
            if parameter.grad is not None:
                self._used[parameter.grad] = changes_of(parameter.grad)


def _parameters(*optimizers: Optimizer) -> Iterator[Tensor]:
    return (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
