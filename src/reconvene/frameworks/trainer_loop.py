"""Follows one call of Hugging Face's `Trainer.train`, to commit its steps and to resume it."""

import contextlib
import json
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint, has_length

from reconvene import log
from reconvene._compat import transformers as private
from reconvene.console import say
from reconvene.frameworks.adapters import model_values
from reconvene.frameworks.trainer_attributes import TrainerAttributes
from reconvene.frameworks.training import PROGRESS, Training, own_entry, say_without_commits
from reconvene.recovery import prepared
from reconvene.recovery.data import global_batch
from reconvene.recovery.data.division import Division
from reconvene.recovery.data.position import FollowedLoader, LoaderPosition
from reconvene.recovery.errors import RecoveryError
from reconvene.worker import work

Method = Callable[..., Any]
# The file in a checkpoint with each rank's epoch, place in the data and global batch.
_PLACES = "reconvene.pth"
# The fields of a TrainerState that training changes, apart from its log. The others follow the arguments.
_COUNTERS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


class TrainerLoop:
    """Wraps the steps of one training. Each wrapper gets Trainer's own method first."""

    def __init__(
        self, trainer: Trainer, checkpoint: str | os.PathLike[str] | bool | None, trial: object
    ) -> None:
        """Decides whether the training goes on from memory, from this checkpoint, or from the start."""
        self._trainer: Any = trainer
        self._trial = trial
        self._given_accumulation = trainer.args.gradient_accumulation_steps
        self._ignores_data_skip = trainer.args.ignore_data_skip
        self._output_folder = os.path.abspath(str(trainer.args.output_dir))
        self._training = training = Training(self._output_folder)
        self._position, self._history = LoaderPosition(), _History()
        self._attributes = TrainerAttributes(trainer)
        self._saved_step = self._committed_step = -1
        self._epoch = self._batches_in_epoch = 0
        self._seconds, self._began = 0.0, time.monotonic()
        self._batch: dict[str, Any] = {}
        self._loss_sums: dict[str, float] | None = None
        self._only_counts = self._is_running = self._is_in_epoch = self._must_stop = False
        self.checkpoint = checkpoint if training.needs_checkpoint else None
        """What Trainer is to resume from."""
        self._folder: Any = self.checkpoint
        if self.checkpoint is True:
            self._folder = get_last_checkpoint(trainer.args.output_dir)  # type: ignore[no-untyped-call]
        if training.recalled and _step_of(self._folder) > training.recalled["step"]:
            training.pass_over_memory()
        self._earlier = training.recalled or self._read_place()
        if self._folder:  # What a subclass loads from it must be committed, as a restart does not load that.
            self._attributes.watch()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Wraps Trainer's steps for the length of the block, if a new worker could go on from a commit."""
        args, evaluates_on_start = self._trainer.args, self._trainer.args.eval_on_start
        wrappers: dict[str, Method] = {
            "count_steps": self._count_steps,
            "make_state": self._make_state,
            "prepare": self._prepare,
            "begin": self._begin,
            "run_epoch": self._run_epoch,
            "get_batches": self._get_batches,
            "skip_batches": self._skip_batches,
            "finalize": self._finalize,
            "save": self._time_save,
            "save_random_states": self._save_place,
            "load_random_states": lambda *_: None,  # They are loaded before the first commit.
        }
        if args.auto_find_batch_size or self._trial is not None:
            searcher = "auto_find_batch_size" if args.auto_find_batch_size else "a hyperparameter search"
            say_without_commits(f"{searcher} may set a new worker's training up differently")
            wrappers = {}
        elif private.generates_asynchronously(self._trainer):
            say_without_commits("another process has the trainer's place in the data")
            wrappers = {}
        try:
            with (
                private.wrapped(self._trainer, **wrappers if private.has_known_loop(Trainer) else {}),
                self._training.or_else_from_checkpoint(self._attributes.may_explain),
            ):
                yield
        except BaseException as error:
            self._training.close(error)
            raise
        else:
            self._training.close()
        finally:
            self._position.end_passes()
            args.gradient_accumulation_steps = self._given_accumulation
            args.eval_on_start, args.ignore_data_skip = evaluates_on_start, self._ignores_data_skip

    def on_train_begin(self) -> None:
        """Begins to count the steps of a loop that has not come through our wrappers."""
        if not self._training.has_begun:
            self._only_counts = True
            self._training.begin({}, self._trainer.state.global_step, self._save)

    def on_step_end(self) -> None:
        """Counts a step, if the loop has not come through our wrappers and so makes no commits."""
        if self._only_counts:
            self._training.commit()

    def on_save(self) -> None:
        """Tells the agent of a checkpoint."""
        self._training.note_save(self._trainer.state.global_step, self._output_folder)

    def _time_save(self, real: Method, *arguments: Any, **keywords: Any) -> Any:
        with work.saving():
            return real(*arguments, **keywords)

    def _read_place(self) -> dict[str, Any] | None:
        if not (self._folder and (path := Path(self._folder, _PLACES)).is_file()):
            return None
        try:
            place: dict[str, Any] = own_entry(torch.load(path, "cpu", weights_only=True))
        except pickle.UnpicklingError as error:
            log.swallowed(error)
            say(f"the loader's state in {path} is not safe to load, so the data goes by Trainer's count")
            return None
        return place

    def _save_place(self, real: Method, folder: str) -> None:
        real(folder)
        trainer, current = self._trainer, self._position.current
        is_over = not current or current.batches >= self._batches_in_epoch
        place = self._place() | {
            "epoch": self._epoch + int(is_over and self._is_in_epoch),
            "position": self._position.state_dict(ends_pass=is_over),
        }
        places = self._training.gather(place)
        if trainer.args.should_save:  # It writes trainer_state.json after this.
            torch.save(places, Path(folder, _PLACES))
        self._saved_step = trainer.state.global_step

    def _place(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "step": self._trainer.state.global_step, "batch": self._batch}

    def _count_steps(self, real: Method, args: Any, loader: Any) -> tuple[Any, ...]:
        """Sets the accumulation, and makes the number of steps fit the epochs that are left."""
        position, earlier = self._position, self._earlier
        position.follow(loader)
        self._batch = self._plan(args, position.division)
        global_batch.announce(earlier and earlier["batch"], self._batch)
        self._set_accumulation(self._batch["accumulation"])
        epochs, steps_per_epoch, *others, batches, max_steps = real(args, loader)
        self._batches_in_epoch = batches
        if earlier:
            self._epoch = earlier["epoch"]
            position.load_state_dict(earlier["position"])
        if self._batch["has_changed"] and earlier and has_length(loader):
            done, batches_now = self._resumed_epoch()
            left = max(0, math.ceil((batches_now - done) / position.accumulation))
            # The step at which this epoch would have begun, had all of it the present global batch.
            first = earlier["step"] + left - steps_per_epoch
            if args.max_steps < 0:
                max_steps = first + math.ceil((args.num_train_epochs - self._epoch) * steps_per_epoch)
            else:
                epochs = self._epoch + max(1, math.ceil((max_steps - first) / steps_per_epoch))
        return epochs, steps_per_epoch, *others, batches, max_steps

    def _plan(self, args: Any, division: Division) -> dict[str, Any]:
        can_change, given = True, self._given_accumulation
        rebalances = getattr(args, "train_sampling_strategy", None) == "batch_rebalance"
        if not division.order and (rebalances or private.buffers_generations(self._trainer)):
            # The loader's batches are not what is trained on, and most were made for this accumulation.
            division.batch_size = args.train_batch_size
            division.samples = self._trainer.get_total_train_batch_size(args) // given
            can_change = hasattr(args, "steps_per_generation")
        return global_batch.plan(
            self._earlier and self._earlier["batch"], division, given, can_change=can_change
        )

    def _set_accumulation(self, accumulation: int) -> None:
        trainer = self._trainer
        earlier = trainer.args.gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = self._position.accumulation = accumulation
        if trainer.is_deepspeed_enabled and accumulation != earlier:
            settings = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
            settings["gradient_accumulation_steps"] = accumulation
            if isinstance(settings.get("train_batch_size"), int):
                settings["train_batch_size"] = settings["train_batch_size"] // earlier * accumulation

    def _resumed_epoch(self) -> tuple[int, int]:
        """Returns how many batches of the next epoch are done, and how many it has with those."""
        done, offset = self._position.done()
        if not offset or not has_length(self._position.loader):
            return done, self._batches_in_epoch
        with self._position.division.without_first(offset):
            return done, len(self._position.loader)

    def _make_state(self, real: Method, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """Has Trainer's loop begin with the epoch that the data is in."""
        epoch, batches = real(*arguments, **keywords)
        trainer, recalled = self._trainer, self._training.recalled
        is_quick = self._position.division.has_indices
        if not self._earlier:
            self._epoch = epoch
            self._position.assume(batches)
        elif trainer.args.ignore_data_skip and not (recalled and is_quick):
            self._position.assume(0)
        if recalled:
            self._restore(recalled)
        return self._epoch, 0

    def _prepare(self, real: Method, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        """Loads the commit into the model and the optimizer, as soon as Trainer has made them."""
        model, loader = real(*arguments, **keywords)
        trainer = self._trainer
        if self._folder:
            private.load_random_states(trainer, os.fspath(self._folder))
            self._attributes.note_changes()
        self._attributes.watch(self._trained(model).values())
        values = {PROGRESS: self._training.progress(self._read, self._load), "loader": self._position}
        self._training.begin(values | self._trained(model), trainer.state.global_step, self._save)
        self._committed_step = trainer.state.global_step
        if self._training.recalled and trainer.state.global_step:
            trainer.args.eval_on_start = False
        return model, loader

    def _begin(self, real: Method, *arguments: Any, **keywords: Any) -> Any:
        """Restores the subclass's attributes, once the callbacks have set theirs up."""
        control = real(*arguments, **keywords)
        attributes = self._attributes
        attributes.watch(self._trained(self._trainer.model_wrapped).values())
        attributes.restore()
        if attributes.saved and attributes.saved["lost"] and self._trainer.is_world_process_zero():
            say(f"{_describe(attributes.saved['lost'])}, so that is not restored")
        return control

    def _trained(self, wrapped_model: Any) -> dict[str, Any]:
        trainer = self._trainer
        values = {"scheduler": getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)}
        if trainer.is_deepspeed_enabled:
            values["model"] = wrapped_model
        else:
            values |= model_values(trainer.model)
            values["optimizer"] = prepared.unwrap(trainer.optimizer)
            values["scaler"] = trainer.accelerator.scaler
        if getattr(trainer.args, "sync_ref_model", False):  # TRL then moves it toward the model.
            values["reference"] = trainer.ref_model
        return {name: value for name, value in values.items() if hasattr(value, "state_dict")}

    def _run_epoch(self, real: Method, *, epoch: int, train_dataloader: Any, **others: Any) -> None:
        """Runs what is left of an epoch, and commits its last step once that is evaluated and saved."""
        trainer = self._trainer
        if not self._is_running and self._loss_sums:
            private.restore_loss_sums(trainer, self._loss_sums)
        if self._position.is_mid_pass:  # Trainer has told the callbacks once more that the epoch begins.
            self._attributes.restore()
        self._is_running, self._attributes.saved = True, None
        if self._must_stop or trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
            return
        whole = self._batches_in_epoch = others["steps_in_epoch"]
        done, self._batches_in_epoch = self._resumed_epoch()
        if self._batches_in_epoch != whole:
            others["steps_in_epoch"] = self._batches_in_epoch
            others["num_update_steps_per_epoch"] = math.ceil(
                self._batches_in_epoch / self._position.accumulation
            )
        others |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": done}
        others["resume_from_checkpoint"] = "resumed" if done else None
        if done:  # Else Trainer would count the epoch's batches from 0, although the pass goes on.
            trainer.args.ignore_data_skip = False
        self._epoch, self._is_in_epoch = epoch, True
        real(epoch=epoch, train_dataloader=self._followed(train_dataloader), **others)
        self._position.end_passes()
        self._epoch, self._is_in_epoch = epoch + 1, False
        self._must_stop = trainer.control.should_training_stop
        self._commit()

    def _skip_batches(self, real: Method, loader: FollowedLoader, batches: int) -> FollowedLoader:
        """Leaves the skipping to a subclass that has its own way, where that may be quicker or better."""
        self._trainer.args.ignore_data_skip = self._ignores_data_skip
        if self._position.skips_best or getattr(real, "__func__", None) is Trainer.get_resumed_dataloader:
            return loader
        return self._followed(real(loader.loader, batches), has_skipped=True)

    def _followed(self, loader: Any, *, has_skipped: bool = False) -> FollowedLoader:
        return FollowedLoader(
            loader, lambda: self._position.begin(lambda: iter(loader), has_skipped=has_skipped)
        )

    def _get_batches(self, real: Method, *arguments: Any, **keywords: Any) -> Any:
        """Commits the step before, which has been logged, evaluated and saved by now."""
        if self._position.current:  # Else a stream has ended, and the epoch's end is to be committed.
            self._commit()
        return real(*arguments, **keywords)

    def _commit(self) -> None:
        if (step := self._trainer.state.global_step) != self._committed_step:
            self._committed_step = step
            self._training.commit()

    def _finalize(self, real: Method, trial: object, samples: int, start_time: float) -> Any:
        if not self._is_running and self._loss_sums:
            private.restore_loss_sums(self._trainer, self._loss_sums)
        self._training.finish()
        return real(trial, samples, start_time - self._seconds)

    def _save(self) -> None:
        if self._saved_step != self._trainer.state.global_step:
            private.save_checkpoint(self._trainer, self._trial)

    def _stateful_callbacks(self) -> list[Any]:
        return [
            each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)
        ]

    def _read(self) -> dict[str, Any]:
        trainer = self._trainer
        return self._place() | {
            "position": self._position.state_dict(),
            "counters": {name: getattr(trainer.state, name) for name in _COUNTERS},
            "history": self._history.encode(trainer.state),
            "callbacks": [(type(each).__name__, each.state()) for each in self._stateful_callbacks()],
            "attributes": self._attributes.read(),
            "loss_sums": private.read_loss_sums(trainer) if self._is_running else self._loss_sums,
            "seconds": self._seconds + time.monotonic() - self._began,
            "must_stop": self._must_stop,
        }

    def _load(self, saved: dict[str, Any]) -> None:
        if saved["attributes"]["lost"] and private.loads_own_state(self._trainer):
            raise RecoveryError(_describe(saved["attributes"]["lost"]))
        self._restore(saved)

    def _restore(self, saved: dict[str, Any]) -> None:
        state = self._trainer.state
        vars(state).update(saved["counters"])
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            state.best_model_checkpoint = None  # A step that is lost has saved a better one.
        state.log_history[:] = map(json.loads, saved["history"].splitlines())
        self._epoch, self._must_stop, self._loss_sums = saved["epoch"], saved["must_stop"], saved["loss_sums"]
        self._seconds, self._began, self._history = saved["seconds"], time.monotonic(), _History()
        self._attributes.saved = saved["attributes"]
        waiting = list(saved["callbacks"])
        for callback in self._stateful_callbacks():
            if found := next((each for each in waiting if each[0] == type(callback).__name__), None):
                waiting.remove(found)
                _restore_callback(callback, found[1])


def _describe(attributes: list[str]) -> str:
    return f"a commit cannot hold the trainer's {', '.join(attributes)}"


def _restore_callback(callback: object, state: dict[str, Any]) -> None:
    """Restores a callback in place, as the script may hold it too. Trainer would make a new one."""
    arguments = {name: value for name, value in state.get("args", {}).items() if hasattr(callback, name)}
    for name, value in (arguments | state.get("attributes", {})).items():
        setattr(callback, name, value)


class _History:
    """Trainer's log as lines of JSON, of which a commit encodes only the new ones."""

    def __init__(self) -> None:
        self._lines, self._count = b"", 0

    def encode(self, state: TrainerState) -> bytes:
        if len(state.log_history) < self._count:
            self._lines, self._count = b"", 0
        for entry in state.log_history[self._count :]:
            self._lines += json.dumps(entry, default=_plain).encode() + b"\n"
        self._count = len(state.log_history)
        return self._lines


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _step_of(checkpoint: Any) -> int:
    return (
        TrainerState.load_from_json(os.path.join(checkpoint, "trainer_state.json")).global_step
        if checkpoint
        else 0
    )
