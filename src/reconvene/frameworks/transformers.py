"""Has Hugging Face's `Trainer` commit each step, save before a stop, and resume from a whole checkpoint."""

import functools
import os
import re
from typing import Any, Self

from transformers import Trainer, TrainerCallback

from reconvene.frameworks import files
from reconvene.frameworks.trainer_loop import TrainerLoop
from reconvene.recovery.checkpoint import location
from reconvene.worker.client import has_agent
from reconvene.worker.heartbeat import beat, heartbeat

# Trainer writes this last.
_STATE = "trainer_state.json"

_loops: list[TrainerLoop] = []  # That of the training that runs.


class ReconveneCallback(TrainerCallback):
    """Commits each step to memory, from where a restart goes on, and has Trainer save before the job stops.

    Without a launcher it does nothing. Training raises RuntimeError if the script has called `rc.init` first.
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Makes the callback. It has no `__init__` that a subclass would have to call."""
        if has_agent():
            _follow_trainings()
        return super().__new__(cls)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Tells the agent from which step the training starts."""
        for loop in _loops:
            loop.on_train_begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Counts an optimizer step of a training that makes no commits, and stops there if asked to."""
        for loop in _loops:
            loop.on_step_end()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        """Sends a heartbeat for work that ends in no optimizer step."""
        heartbeat()

    on_prediction_step = on_substep_end

    def on_save(self, *_: Any, **__: Any) -> None:
        """Tells the agent of a checkpoint."""
        beat()
        for loop in _loops:
            loop.on_save()


@functools.cache
def _follow_trainings() -> None:
    """Wraps `Trainer.train`, as a callback is neither given its trainer, nor called before that is set up."""
    real: Any = Trainer.train

    @functools.wraps(real)
    def train(
        trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **named: Any
    ) -> Any:
        if _loops or not any(
            isinstance(each, ReconveneCallback) for each in trainer.callback_handler.callbacks
        ):
            return real(trainer, resume_from_checkpoint, trial, *rest, **named)
        _loops.append(loop := TrainerLoop(trainer, resume_from_checkpoint, trial))
        try:
            with loop.following():
                return real(trainer, loop.checkpoint, trial, *rest, **named)
        finally:
            _loops.clear()

    Trainer.train = train  # type: ignore[assignment]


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
