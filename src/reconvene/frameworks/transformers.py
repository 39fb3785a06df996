"""Lets Hugging Face's `Trainer` send heartbeats, save before a stop, and resume from a whole checkpoint."""

import os
import re
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from reconvene.frameworks import files
from reconvene.frameworks.callback_client import callback_client
from reconvene.recovery.checkpoint import location
from reconvene.worker.heartbeat import heartbeat

# Trainer writes this last.
_STATE = "trainer_state.json"


class ReconveneCallback(TrainerCallback):
    """Sends a heartbeat at every step, and has Trainer save before the job stops or its workers change.

    Without a launcher it does nothing. Training raises RuntimeError if the script has called `rc.init`.
    """

    _is_stopping = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Tells the agent from which step the training starts."""
        callback_client().begin(state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Counts an optimizer step, and asks for a save at the one where all ranks are to stop."""
        if callback_client().step():
            self._is_stopping = control.should_save = True
            control.should_evaluate = False  # There may be no time for it.

    def on_save(self, *_: Any, **__: Any) -> None:
        """Sends a heartbeat, and exits if this was the save before a stop."""
        heartbeat()
        if self._is_stopping:
            callback_client().exit_saved()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Tells the agent that the training is over."""
        callback_client().end()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        """Sends a heartbeat for a batch that ends in no optimizer step."""
        heartbeat()

    on_prediction_step = on_substep_end


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """Returns the latest `checkpoint-N` that is whole, for `resume_from_checkpoint`, or else None.

    A later one that is not whole is named on standard error.

    Raises:
        ValueError: `output_dir` is a URL, which Trainer would take for the name of a local folder.
    """
    if "://" in (text := os.fspath(output_dir)):
        raise ValueError(
            f"Trainer cannot save to {location.without_password(text)}; give it a local output_dir"
        )
    storage = files.open_folder(os.path.abspath(os.path.expanduser(text)))
    names = (name for name in storage.list().directories if re.fullmatch(r"checkpoint-\d+", name))
    for name in sorted(names, key=lambda name: -int(name.partition("-")[2])):
        has_state = _STATE in storage.list(name).sizes
        problem = files.find_damage(storage, name) if has_state else f"it has no {_STATE}"
        if not problem:
            return files.path_of(output_dir, storage, name)
        files.pass_over(storage, name, problem)
    return None
