"""Keeps the metrics that a Lightning epoch has gathered so far, by which schedulers and callbacks decide."""

import collections
import itertools
import operator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from reconvene._compat import lightning_results as private

_BLOCK = 128  # So many tensors of a list are stacked once, and not again at each commit.
_spec = operator.attrgetter("shape", "dtype", "device")


class EpochMetrics:
    """This rank's sums of what is logged with `on_epoch`, and the states of the module's torchmetrics."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._metrics: dict[str, Metric] = {}
        self._stackers: dict[tuple[str, str], _ListStacker] = collections.defaultdict(_ListStacker)

    def find(self) -> None:
        """Looks for the module's metrics, which would take too long at each step."""
        modules = self._trainer.lightning_module.named_modules()
        self._metrics = {name: each for name, each in modules if isinstance(each, Metric)}
        self._stackers.clear()

    def read(self) -> dict[str, Any]:
        """Returns them as plain values and tensors."""
        passing = set(map(id, private.metrics_in_validation(self._trainer)))
        return {
            "rank": self._trainer.global_rank,
            "logged": private.read(self._trainer),
            "states": {
                name: (each.update_count, self._pack(name, each))
                for name, each in self._metrics.items()
                if each.update_called and id(each) not in passing
            },
        }

    def restore(self, saved: dict[str, Any], *, is_copy: bool) -> None:
        """Goes on from what `read` has returned. A copy of a peer's adds nothing to what ranks add up."""
        self.find()
        private.restore(self._trainer, saved["logged"], self._metrics, is_copy=is_copy)
        for name, (count, states) in saved["states"].items():
            metric = self._metrics.get(name)
            if metric is not None and not is_copy and states.keys() == metric.metric_state.keys():
                _load(metric, count, states)

    def _pack(self, name: str, metric: Metric) -> dict[str, Any]:
        return {key: self._stackers[name, key].pack(state) for key, state in metric.metric_state.items()}


class _ListStacker:
    """Stacks the tensors of a list state, which may have one for each batch, as a commit pays for each."""

    def __init__(self) -> None:
        self._stacks: list[torch.Tensor] = []  # Those of the list's whole blocks.
        self._count = 0
        self._last: object = None

    def pack(self, state: Any) -> Any:
        """Returns what `_unpack` takes. A list that has only grown keeps its earlier blocks."""
        if not isinstance(state, list):
            return state
        if self._count and not (len(state) >= self._count and state[self._count - 1] is self._last):
            self._stacks, self._count = [], 0
        rest = state[self._count :]
        if not {torch.Tensor}.issuperset(map(type, rest)):
            return state
        if len(rest) >= _BLOCK:
            self._stacks, self._count, self._last = self._stacks + _stack(rest), len(state), state[-1]
            rest = []
        return {"stacks": self._stacks + _stack(rest)}


def _stack(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.stack(list(run)) for _, run in itertools.groupby(tensors, _spec)]


def _unpack(state: Any) -> Any:
    return [each for stack in state["stacks"] for each in stack] if isinstance(state, dict) else state


def _load(metric: Metric, count: int, states: dict[str, Any]) -> None:
    """Loads copies, as the metrics of a collection share their states, and each would add to those."""
    metric.reset()
    for name, packed in states.items():
        state = _unpack(packed)
        device = "cpu" if metric.compute_on_cpu and isinstance(state, list) else metric.device
        setattr(metric, name, apply_to_collection(state, torch.Tensor, torch.Tensor.to, device, copy=True))
    private.set_update_count(metric, count)
