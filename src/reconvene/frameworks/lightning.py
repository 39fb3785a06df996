"""Has Lightning's `Trainer` commit each step, save before a stop, and resume from a whole checkpoint."""

import fnmatch
import os
import re
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from reconvene import log
from reconvene.frameworks import files
from reconvene.frameworks.lightning_loop import FitLoop
from reconvene.recovery.checkpoint.storage import DirectoryListing, Storage
from reconvene.worker.client import has_agent
from reconvene.worker.heartbeat import heartbeat

_STOPPED = "stopped-step={}.ckpt"
# A sharded checkpoint is a directory. FSDP writes the first of these files last, and DeepSpeed the second.
_WRITTEN_LAST = ("meta.pt", "latest")


class ReconveneCallback(Callback):
    """Commits each of Lightning's steps to memory, and saves a checkpoint before the job stops.

    A commit holds the module, the optimizers, the schedulers, the scaler, Lightning's counters, the random
    states, the position in the data, the epoch's `on_epoch` values and torchmetrics, and the `state_dict` of
    each callback and data module. A restart continues from it and does not read the checkpoint. Each
    checkpoint gets an entry `reconvene`, with the position in the data, the random states, the epoch's
    metrics and what `BaseFinetuning` has unfrozen.

    - If a module or a callback has both `on_save_checkpoint` and `on_load_checkpoint`, the first is called at
      every commit, so keep it cheap. Plain attributes are restored only through these hooks.
    - As in Lightning's own resume, `on_train_epoch_start` is not called again in the middle of an epoch.
    - A metric that keeps every batch, as `AUROC` without `thresholds` does, makes the commits grow.
    - Under manual optimization, a batch in which any optimizer steps is committed, with the gradients that no
      step has used yet. Zero the used ones before the next backward pass. Checkpoints hold no gradients.
    - Lightning's SIGTERM handler is removed, as it would delay a restart.

    **Resizing.** A `val_check_interval` or `limit_train_batches` in batches is scaled with the accumulation.
    Manual optimization and `GradientAccumulationScheduler` keep their own accumulation. If the global batch
    changes, a schedule that counts steps does not follow. That epoch's metrics lack the batches of the ranks
    that left, so monitor a mean and not a sum. Gradients that are accumulated by hand without being reduced
    keep the job from resizing, and so do layers that are unfrozen after DDP has wrapped the model.

    Without a launcher it does nothing. Training raises RuntimeError if the script has called `rc.init` first.

    Args:
        folder: A path or fsspec URL that all nodes share, where it keeps its latest `stopped-step=N.ckpt`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = files.open_folder(folder)
        self._loop: FitLoop | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Looks for a commit to go on from, before Lightning loads its checkpoint."""
        ours = [each for each in vars(trainer)["callbacks"] if isinstance(each, ReconveneCallback)]
        if stage == "fit" and has_agent() and ours[0] is self and not self._loop:
            self._loop = FitLoop(trainer, ours, str(self._folder), lambda: self._save(trainer))

    def on_train_start(self, *_: Any, **__: Any) -> None:
        """Tells the agent from which step the training starts."""
        if self._loop:
            self._loop.on_train_start()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Sends a heartbeat, and counts an optimizer step."""
        if self._loop:
            self._loop.on_train_batch_end()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        """Sends a heartbeat for a batch that is not trained on."""
        heartbeat()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Adds the place in the data, which Lightning does not save."""
        if self._loop:
            self._loop.add_to(checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Has the data go on where it was at the checkpoint."""
        if self._loop:
            self._loop.take_from(checkpoint)

    def teardown(self, *_: Any, **__: Any) -> None:
        """Leaves the trainer as it was given."""
        self._close(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Tells the agent that the training has failed."""
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.close(error)

    def _save(self, trainer: Trainer) -> None:
        name = _STOPPED.format(trainer.global_step)
        trainer.save_checkpoint(f"{self._folder.url}/{name}")
        if trainer.is_global_zero:
            listing = self._folder.list()
            for earlier in fnmatch.filter([*listing.sizes, *listing.directories], _STOPPED.format("*")):
                if earlier != name:
                    trainer.strategy.remove_checkpoint(f"{self._folder.url}/{earlier}")


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """Returns the newest complete `.ckpt` in a directory, for `ckpt_path`, or None if there is none.

    A newer one that is half-written is named on standard error. Nothing is unpickled.

    Args:
        folder: A path or any fsspec URL. It must hold no other run's checkpoints.
    """
    storage = files.open_folder(folder)
    listing = storage.list()
    names = fnmatch.filter([*listing.sizes, *listing.directories], "*.ckpt")
    for name in sorted(names, key=lambda name: _recency(storage, name, listing), reverse=True):
        if name in listing.sizes:
            problem = None if files.is_whole(storage, name, listing.sizes[name]) else "it is not whole"
        elif storage.list(name).sizes.keys().isdisjoint(_WRITTEN_LAST):
            problem = f"it has neither {' nor '.join(_WRITTEN_LAST)}"
        else:
            problem = files.find_damage(storage, name)
        if not problem:
            return files.path_of(folder, storage, name)
        files.pass_over(storage, name, problem)
    return None


def _recency(storage: Storage, name: str, listing: DirectoryListing) -> tuple[float, list[int]]:
    """Sorts by time. An object store counts whole seconds, so the numbers in a name break a tie."""
    inside = [name] if name in listing.sizes else [f"{name}/{file}" for file in storage.list(name).sizes]
    times = []
    for file in inside:
        with log.suppress(FileNotFoundError):  # It is being removed, or is a link to nothing.
            times.append(storage.modified(file))
    return max(times, default=0.0), [int(number) for number in re.findall(r"[0-9]+", name)]
