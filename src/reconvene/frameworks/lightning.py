"""For Lightning's `Trainer`."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from reconvene.frameworks.files import is_whole
from reconvene.frameworks.guest import guest
from reconvene.processes.progress import heartbeat

_OURS = "stopped-step={}.ckpt"


class ReconveneCallback(Callback):
    """Beats at every batch, and when the job is to stop or change, saves in this folder first."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._step = 0

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._step = trainer.global_step
        guest().begin()
        # Lightning's handler starts a collective, which waits out the grace if a peer has gone silent.
        if guest().link and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if not has_stepped:
            heartbeat()
        elif guest().step():
            self._save(trainer)
            guest().stay()

    def on_train_end(self, *_: Any) -> None:
        guest().end()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    def _save(self, trainer: Trainer) -> None:
        path = self._folder / _OURS.format(trainer.global_step)
        trainer.save_checkpoint(path)
        if trainer.is_global_zero:
            for earlier in set(self._folder.glob(_OURS.format("*"))) - {path}:
                trainer.strategy.remove_checkpoint(earlier)


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The newest `.ckpt` there that is whole, for `ckpt_path`. None if there is none."""
    found = [path for path in Path(folder).glob("*.ckpt") if path.exists()]
    for path in sorted(found, key=lambda path: -path.stat().st_mtime_ns):
        # A sharded one is a folder, in which this file is written last.
        if is_whole(path / "meta.pt" if path.is_dir() else path):
            return str(path)
    return None
