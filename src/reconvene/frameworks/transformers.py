"""For Hugging Face's `Trainer`."""

import os
import re
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from reconvene.frameworks.files import is_whole
from reconvene.frameworks.guest import guest
from reconvene.processes.progress import heartbeat

# Trainer writes this last.
_STATE = "trainer_state.json"


class ReconveneCallback(TrainerCallback):
    """Beats at every step, and when the job is to stop or change, has Trainer save first."""

    _is_stopping = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        guest().begin()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if guest().step():
            self._is_stopping = control.should_save = True
            control.should_evaluate = False  # There may be no time for it.

    def on_save(self, *_: Any, **__: Any) -> None:
        heartbeat()
        if self._is_stopping:
            guest().stay()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        guest().end()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        heartbeat()


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The latest `checkpoint-N` that is whole, for `resume_from_checkpoint`. None if there is none."""
    found = (
        path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)
    )
    for folder in sorted(found, key=lambda path: -int(path.name.partition("-")[2])):
        if (folder / _STATE).is_file() and all(map(is_whole, filter(Path.is_file, folder.rglob("*")))):
            return str(folder)
    return None
