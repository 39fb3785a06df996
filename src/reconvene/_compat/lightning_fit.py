"""The private steps and counters of Lightning's `fit`, between which a training is committed and resumed."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from lightning.pytorch.loops import fit_loop
from lightning.pytorch.trainer.connectors.logger_connector import result

from reconvene._compat import attributes, available, lightning_results

# Our name for each method that the callback wraps, and the path to it from the trainer.
_METHODS = {
    "load_checkpoint": "_checkpoint_connector._restore_modules_and_callbacks",
    "load_training_state": "_checkpoint_connector.restore_training_state",
    "make_loaders": "fit_loop.setup_data",
    "loaders_are_made": "fit_loop._load_combined_loader_states",
    "run": "fit_loop.run",
    "reset_epochs": "fit_loop.reset",
    "start_training": "fit_loop.on_run_start",
    "reset_batches": "fit_loop.epoch_loop.reset",
    "start_epoch": "fit_loop.epoch_loop.on_run_start",
    "train_batch": "fit_loop.epoch_loop.advance",
    "end_epoch": "fit_loop.on_advance_end",
    "end_training": "fit_loop.on_run_end",
}
_COUNTERS = (
    "fit_loop.epoch_progress",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_loop.scheduler_progress",
    "fit_loop.epoch_loop.automatic_optimization.optim_progress",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress",
    "fit_loop.epoch_loop.val_loop.batch_progress",
    "fit_loop.epoch_loop._batches_that_stepped",
    "_logger_connector._callback_metrics",
    "should_stop",
)
_OTHERS = (
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._restart_stage",
    "fit_loop._resuming_from_checkpoint",
    "fit_loop.on_iteration_done",
)
_read_counters = operator.attrgetter(*_COUNTERS)


def has_known_loop(trainer: Any) -> bool:
    """Tells whether this release trains in the steps that this module knows. If not, it says so."""
    needs = (
        (trainer, (*_METHODS.values(), *_COUNTERS, *_OTHERS, *lightning_results.NAMES)),
        (fit_loop, ("RestartStage.RESTARTED_MID_EPOCH",)),
        (result, lightning_results.MODULE_NAMES),
    )
    otherwise = (
        "a failure costs the steps since the last checkpoint, and its epoch may repeat or omit samples"
    )
    return all(available(owner, *names, otherwise=otherwise) for owner, names in needs)


def wrapped(trainer: Any, **wrappers: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Has a trainer call these functions in place of its methods, each with the real method first."""
    return attributes.wrapped(trainer, _METHODS, wrappers)


def read_counters(trainer: Any) -> tuple[Any, ...]:
    """Returns how far the loops have come, and the metrics that callbacks and schedulers go by."""
    counters: tuple[Any, ...] = _read_counters(trainer)
    return counters


def restore_counters(trainer: Any, saved: tuple[Any, ...]) -> None:
    """Sets the loops' counters and the metrics to what `read_counters` has returned."""
    for path, value in zip(_COUNTERS, saved, strict=True):
        setattr(*attributes.owner_of(trainer, path), value)


def go_on_between_batches(trainer: Any, *, is_mid_epoch: bool) -> None:
    """Has the loops take their counters as they are. After a restart they would guess where they had been."""
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in (fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
        loop.on_iteration_done()
    if is_mid_epoch:
        fit._restart_stage = fit_loop.RestartStage.RESTARTED_MID_EPOCH


def loaders(trainer: Any) -> Any:
    """Returns the CombinedLoader of the training, or None before it is made."""
    return trainer.fit_loop._combined_loader


def reload_as_in(trainer: Any, epoch: int) -> None:
    """Has Lightning make its loaders anew, as if it were in this epoch."""
    fit, progress = trainer.fit_loop, trainer.fit_loop.epoch_progress
    present, progress.current = progress.current, type(progress.current)(epoch, epoch, epoch, epoch)
    fit._last_train_dl_reload_epoch = float("-inf")
    try:
        fit.setup_data()
    finally:
        progress.current = present


def read_through(combined: Any, stand_ins: Callable[[], list[Any]]) -> None:
    """Has a CombinedLoader iterate over these objects in place of its loaders, which it still shows."""
    kind = getattr(type(combined), "lightnings_own", type(combined))

    def iterate(self: Any) -> Any:
        own, self._flattened = self._flattened, stand_ins()
        try:
            return kind.__iter__(self)
        finally:
            self._flattened = own

    combined.__class__ = type(kind.__name__, (kind,), {"__iter__": iterate, "lightnings_own": kind})


def read_directly(combined: Any) -> None:
    """Has a CombinedLoader iterate over its own loaders again, after `read_through`."""
    combined.__class__ = getattr(type(combined), "lightnings_own", type(combined))


def batches_read_ahead(trainer: Any) -> int:
    """Returns how many batches Lightning has fetched and not trained on, as it does for a stream."""
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def begin_pass(trainer: Any) -> int | None:
    """Begins the epoch's pass over the data, in Lightning's place. Returns its length, if it has one."""
    fit = trainer.fit_loop
    iter(fit._data_fetcher)
    fit._resuming_from_checkpoint = True  # Or Lightning would begin another.
    length: int | None = fit._data_fetcher.length
    return length
