"""Lets Lightning's `Trainer` send heartbeats, save before a stop, and resume from a whole checkpoint."""

import fnmatch
import os
import re
import signal
import threading
from typing import Any

from lightning.pytorch import Callback, Trainer

from reconvene import log
from reconvene.frameworks import files
from reconvene.frameworks.callback_client import callback_client
from reconvene.recovery.checkpoint.storage import DirectoryListing, Storage
from reconvene.worker.client import has_agent
from reconvene.worker.heartbeat import heartbeat

_STOPPED = "stopped-step={}.ckpt"
# A sharded checkpoint is a directory. FSDP writes the first of these files last, and DeepSpeed the second.
_WRITTEN_LAST = ("meta.pt", "latest")


class ReconveneCallback(Callback):
    """Sends a heartbeat at every batch, and saves before the job stops or its workers change.

    Without a launcher it does nothing. Training raises RuntimeError if the script has called `rc.init`.

    Args:
        folder: The path or fsspec URL, shared by all nodes, where it keeps its latest `stopped-step=N.ckpt`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = files.open_folder(folder)
        self._step = 0

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        """Tells the agent from which step the training starts."""
        self._step, client = trainer.global_step, callback_client()
        # Lightning's handler starts a collective, which waits out the grace if a peer has gone silent.
        if has_agent() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        client.begin(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Counts an optimizer step. At the step where all ranks are to stop, it saves and exits."""
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if not has_stepped:
            heartbeat()
        elif callback_client().step():
            self._save(trainer)
            callback_client().exit_saved()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Tells the agent that the training is over, whether it has finished or failed."""
        callback_client().end()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        """Sends a heartbeat for a batch that is not trained on."""
        heartbeat()

    on_exception = on_train_end
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _save(self, trainer: Trainer) -> None:
        name = _STOPPED.format(trainer.global_step)
        trainer.save_checkpoint(f"{self._folder.url}/{name}")
        if trainer.is_global_zero:
            listing = self._folder.list()
            for earlier in fnmatch.filter([*listing.sizes, *listing.directories], _STOPPED.format("*")):
                if earlier != name:
                    trainer.strategy.remove_checkpoint(f"{self._folder.url}/{earlier}")


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """Returns the newest `.ckpt` in a folder that is whole, for `ckpt_path`, or None if there is none.

    A newer checkpoint that is not whole is named on standard error.

    Args:
        folder: A path or any fsspec URL.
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
