"""The private sums in which Lightning keeps what a training logs with `on_epoch`, and a metric's count."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.trainer.connectors.logger_connector import result

NAMES = (
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.val_loop._results",
    "_logger_connector._first_loop_iter",
)
"""The paths from the trainer that this module needs."""
MODULE_NAMES = ("_Metadata.sync", "_Sync.should", "_ResultMetric")
"""The private names that this module needs from Lightning's module `result`."""
_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")


def read(trainer: Any) -> dict[str, Any]:
    """Returns what has been logged for the epoch's end, and how, as plain values and tensors."""
    return {
        key: {
            "arguments": {name: getattr(each.meta, name) for name in _ARGUMENTS},
            "reduce_fx": each.meta.reduce_fx.__name__,
            # A group cannot be stored. The next call of `log` names it again.
            "sync_dist": each.meta.sync.should and each.meta.sync.group is None,
            "rank_zero_only": each.meta.sync.rank_zero_only,
            "sums": each.metric_state if each.is_tensor else None,
        }
        for key, each in trainer.fit_loop.epoch_loop._results.items()
        if each.meta.on_epoch and not each.has_reset
    }


def restore(trainer: Any, saved: dict[str, Any], metrics: Mapping[str, Any], *, is_copy: bool) -> None:
    """Logs again what `read` has returned. In a copy of a peer's, the sums that ranks add up are empty."""

    class Restored(result._Metadata):
        """Takes the arguments of the next call of `log`, which Lightning would refuse if any had changed."""

        def __ne__(self, other: Any) -> bool:
            vars(self).update(vars(other))
            self.__class__ = type(other)
            return False

    for key, entry in saved.items():
        meta = Restored(**entry["arguments"], reduce_fx=entry["reduce_fx"])
        meta.sync = result._Sync(trainer.strategy.reduce, entry["sync_dist"], entry["rank_zero_only"])
        logged = result._ResultMetric(meta, is_tensor=entry["sums"] is not None)
        if logged.is_tensor:
            is_empty = is_copy and entry["sync_dist"]
            vars(logged).update({} if is_empty else {n: entry["sums"][n] for n in logged.metric_state})
        elif (metric := metrics.get(meta.metric_attribute or "")) is not None:
            logged.value = metric
        else:
            continue
        set_update_count(logged, 1)
        trainer.fit_loop.epoch_loop._results[key] = logged.to(trainer.strategy.root_device)
        trainer._logger_connector._first_loop_iter = False  # An epoch's first batch empties the sums.


def metrics_in_validation(trainer: Any) -> list[Any]:
    """Returns the metrics that the validation under way has logged, which Lightning resets at its end."""
    logged = trainer.fit_loop.epoch_loop.val_loop._results.values()
    return [each.value for each in logged if not (each.is_tensor or each.has_reset)]


def set_update_count(metric: Any, count: int) -> None:
    """Sets how often one of torchmetrics' metrics has been updated, by which it weighs a running mean."""
    metric._update_count = count
