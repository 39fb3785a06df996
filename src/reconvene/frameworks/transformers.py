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
    """Commits each of Trainer's steps to memory, and has Trainer save before the job stops.

    A commit holds the model, the optimizer, the scheduler, the scaler, Trainer's counters, the random states,
    the position in the data, and the state of each callback that is an `ExportableState`. A restart continues
    from it and does not read the checkpoint. Each checkpoint gets a file `reconvene.pth`, with the position
    in the data.

    **PEFT.** The frozen base is left out, so the script must build the same one each time, including resized
    embeddings. A checksum verifies that, though it misses a mere reordering of a tensor's elements. The
    originals of `modules_to_save` are committed.

    **Subclasses.** An attribute that a subclass or the script has added to the trainer is committed once
    training has changed it. That covers the batches that TRL has generated, its logged means, and a
    `ref_model` with `sync_ref_model`. Checkpoints hold only what the subclass saves itself.

    - Numbers, strings, tensors and arrays are restored, also inside containers and the script's own objects.
    - A module, optimizer, scheduler or generator is restored in place if it existed before the first step.
    - A bool, an iterator, a sharded module or any other new object is not restored, and a message names it.
      Nor is a value with more than about 1,000 tensors and containers, 50,000 numbers or 2.5 million array
      elements, or new tensors with 16 million elements more than the trained parameters. The job then goes
      back to its checkpoint if the subclass overrides a method that loads one, or later raises
      AttributeError, LookupError or TypeError.
    - Changes inside another library's object, a module under FSDP1, or a container beyond those limits are
      not noticed.
    - After a resize, each rank has the attributes of one earlier rank. So read the rank and the world size
      from `args`, or store them in `__init__`.

    **Data.** A collator's `generator` is restored. `ignore_data_skip` applies to checkpoints and streams. A
    subclass's `get_resumed_dataloader` must skip the batches that it is asked to. TRL's generating trainers
    and `batch_rebalance` sampling keep the job from resizing.

    **Resizing.** If the global batch changes and the length is given in epochs, the number of steps and the
    schedule follow. `batch_rebalance` and TRL's distillation keep their accumulation.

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
    """Returns the latest complete `checkpoint-N`, for `resume_from_checkpoint`, or None if there is none.

    A later one that is half-written is named on standard error. Nothing is unpickled.

    Raises:
        ValueError: `output_dir` is a URL, which Trainer would take for the name of a local directory.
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
