"""Keeps the metrics that a Lightning epoch has gathered so far, by which schedulers and callbacks decide."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from reconvene._compat import lightning_results as private


class EpochMetrics:
    """This rank's sums of what is logged with `on_epoch`, and the states of the module's torchmetrics."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._metrics: dict[str, Metric] = {}

    def find(self) -> None:
        """Looks for the module's metrics, which would take too long at each step."""
        modules = self._trainer.lightning_module.named_modules()
        self._metrics = {name: each for name, each in modules if isinstance(each, Metric)}

    def read(self) -> dict[str, Any]:
        """Returns them as plain values and tensors, which are not copied."""
        passing = set(map(id, private.metrics_in_validation(self._trainer)))
        return {
            "rank": self._trainer.global_rank,
            "logged": private.read(self._trainer),
            "states": {
                name: (each.update_count, each.metric_state)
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


def _load(metric: Metric, count: int, states: dict[str, Any]) -> None:
    """Loads copies, as the metrics of a collection share their states, and each would add to those."""
    metric.reset()
    for name, state in states.items():
        device = "cpu" if metric.compute_on_cpu and isinstance(state, list) else metric.device
        setattr(metric, name, apply_to_collection(state, torch.Tensor, torch.Tensor.to, device, copy=True))
    private.set_update_count(metric, count)
