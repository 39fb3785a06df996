"""Follows one call of Lightning's `Trainer.fit`, to commit its steps and to resume it."""

import contextlib
import copy
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ProgressBar,
)
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import move_data_to_device

from reconvene._compat import attributes
from reconvene._compat import lightning_fit as private
from reconvene.frameworks.lightning_data import TrainingData
from reconvene.frameworks.lightning_hooks import CheckpointHooks
from reconvene.frameworks.lightning_manual import ManualOptimizers
from reconvene.frameworks.lightning_metrics import EpochMetrics
from reconvene.frameworks.training import PROGRESS, Training, own_entry, say_without_commits
from reconvene.recovery import random_states
from reconvene.recovery.data import seeds
from reconvene.worker import work
from reconvene.worker.heartbeat import heartbeat

Method = Callable[..., Any]
# Where the loops are at a commit. Lightning's own checkpoints are made inside a batch or a validation.
MID_EPOCH, EPOCH_END = "mid-epoch", "epoch end"
_KEY = "reconvene"  # Checkpoints have this entry.


class FitLoop:
    """Wraps the steps of one training. Each wrapper gets Lightning's own method first."""

    def __init__(self, trainer: Any, ours: Sequence[Callback], folder: str, save: Callable[[], None]) -> None:
        """Looks for a commit to go on from. `save` makes a checkpoint when all ranks have stopped."""
        self._trainer = trainer
        self._callbacks = [each for each in trainer.callbacks if each not in ours]
        self._save = save
        self._training = Training(folder, lambda: int(trainer.global_step))
        self._data = TrainingData(trainer)
        self._metrics = EpochMetrics(trainer)
        self._has_whole_metrics = False
        self._manual: ManualOptimizers | None = None
        self._late: dict[str, Any] = {}  # What has been loaded, and must outlast the hooks of the start.
        self._cleanup = contextlib.ExitStack()
        self._stage: str | None = None  # It is None wherever no commit is made.
        self._is_resuming = False
        self._committed_steps = 0
        self._random: dict[str, Any] = {}  # The checkpoint's random states.
        # They run the loop themselves before the training. So does Tuner, with no training after it.
        self._finders = [
            each for each in self._callbacks if isinstance(each, BatchSizeFinder | LearningRateFinder)
        ]
        self._is_followed = not self._finders and private.has_known_loop(trainer)
        if self._training.recalled and not self._training.recalled["stage"]:
            self._training.pass_over_memory()  # It was made before the first step.
        saving = attributes.wrapped(trainer, {"save": "save_checkpoint"}, {"save": self._time_save})
        self._cleanup.enter_context(saving)
        if not self._is_followed:
            return
        self._cleanup.callback(self._data.close)
        self._cleanup.callback(setattr, trainer, "num_sanity_val_steps", trainer.num_sanity_val_steps)
        wrappers = private.wrapped(
            trainer,
            load_checkpoint=self._load_checkpoint,
            load_training_state=self._load_training_state,
            make_loaders=self._data.make,
            loaders_are_made=self._follow_loaders,
            run=self._run,
            reset_epochs=self._reset,
            start_training=self._start_training,
            reset_batches=self._reset_batches,
            start_epoch=self._start_epoch,
            train_batch=self._train_batch,
            end_epoch=self._end_epoch,
            end_training=self._end_training,
        )
        self._cleanup.enter_context(wrappers)
        if self._training.recalled:  # The loaders may be made before any checkpoint is loaded.
            self._expect(self._training.recalled)

    def close(self, error: BaseException | None = None) -> None:
        """Ends the training, whether it has finished or has raised this error."""
        self._cleanup.close()
        self._training.close(error)

    def on_train_start(self) -> None:
        """Begins to count the steps of a loop that has not come through our wrappers."""
        if not self._training.has_begun:
            if self._finders:
                say_without_commits(
                    f"{type(self._finders[0]).__name__} may set a new worker's training up differently"
                )
            self._is_followed, self._committed_steps = False, self._steps
            self._begin({}, self._trainer.global_step)

    def on_train_batch_end(self) -> None:
        """Sends a heartbeat for a batch that ends in no step, and counts a step of such a loop."""
        if self._steps == self._committed_steps:
            heartbeat()
        elif not self._is_followed:
            self._commit(None)

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """Adds each rank's place in the data and random states to one of Lightning's checkpoints."""
        if self._is_followed and self._training.has_begun:
            progress = self._trainer.fit_loop.epoch_loop.batch_progress
            is_over = progress.is_last_batch or progress.current.ready >= self._trainer.num_training_batches
            own = {"stage": self._stage, "data": self._data.describe(ends_pass=is_over)}
            own["random"] = random_states.read_globals(with_cuda=True)
            own["frozen"] = self._frozen()
            if self._stage or not is_over:  # Else Lightning may resume with the next epoch, and reset none.
                own["metrics"] = move_data_to_device(self._metrics.read(), "cpu")
            # After an exception the other ranks may not come.
            checkpoint[_KEY] = [own] if self._trainer.interrupted else self._training.gather(own)

    def take_from(self, checkpoint: dict[str, Any]) -> None:
        """Notes what `add_to` has added to the checkpoint that Lightning loads."""
        recalled = self._training.recalled
        if recalled and checkpoint.get("global_step", 0) > recalled["step"]:
            self._training.pass_over_memory()
        if self._is_followed and not self._training.recalled:
            entries = checkpoint.get(_KEY, [{"stage": None, "data": None, "random": {}}])
            self._expect(own_entry(entries))
            self._note_late(entries[self._trainer.global_rank % len(entries)])
            if len(entries) == self._trainer.world_size:  # Else all would draw what rank 0 does.
                self._random = own_entry(entries)["random"]

    @property
    def _engine(self) -> Any:
        return getattr(self._trainer.strategy, "deepspeed_engine", None)

    @property
    def _steps(self) -> int:
        """DeepSpeed's steps drift from Lightning's if an epoch ends in the middle of one."""
        if engine := self._engine:
            return int(engine.global_steps)
        return int(self._trainer.global_step + (self._manual.steps if self._manual else 0))

    def _begin(self, values: dict[str, Any], step: int) -> None:
        # Lightning's handler starts a collective, which waits out the grace if a peer has gone silent.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._training.begin(values, step, self._save)

    def _expect(self, saved: dict[str, Any]) -> None:
        self._is_resuming, self._stage, self._data.earlier = True, saved["stage"], saved["data"]
        self._data.is_held_back = True
        self._note_late(saved)

    def _note_late(self, saved: dict[str, Any]) -> None:
        self._late = {key: saved[key] for key in ("metrics", "frozen") if key in saved}

    def _load_checkpoint(self, real: Method, path: Any = None, *arguments: Any, **keywords: Any) -> None:
        """Restores the callbacks at their usual time, as some change the optimizers before their load."""
        real(path if self._training.needs_checkpoint else None, *arguments, **keywords)
        if recalled := self._training.recalled:
            self._restore_callbacks(copy.deepcopy(recalled))
            self._trainer.num_sanity_val_steps = 0

    def _load_training_state(self, real: Method) -> None:
        """Passes over a checkpoint that is before the commit, as its optimizers may have fewer groups."""
        if not self._training.recalled:
            real()

    def _time_save(self, real: Method, filepath: Any, *rest: Any, **named: Any) -> None:
        with work.saving():
            real(filepath, *rest, **named)
        if self._training.has_begun and not (rest[0] if rest else named.get("weights_only")):
            self._training.note_save(self._trainer.global_step, os.path.dirname(filepath) or os.curdir)

    def _follow_loaders(self, real: Method) -> None:
        real()
        self._data.follow()

    def _run(self, real: Method) -> None:
        """Loads the commit, or else commits what Lightning has set up, and then trains."""
        trainer, recalled = self._trainer, self._training.recalled
        if recalled:  # The loaders may depend on the epoch, and a new rank loads no progress of its own.
            self._restore(copy.deepcopy(recalled))
        had_loaders = private.loaders(trainer) is not None
        self._data.set_up()
        if private.loaders(trainer) is None or (trainer.fit_loop.skip and not recalled):
            self._begin({}, trainer.global_step)  # So that the next training does not pass for the first.
            real()
            return
        if had_loaders:  # They may be those of an earlier `fit`.
            self._data.follow()
        self._data.prepare()
        random_states.restore_globals(self._random)
        if not (trainer.lightning_module.automatic_optimization or self._engine):
            self._manual = ManualOptimizers(list(trainer.optimizers))
            self._cleanup.callback(self._manual.close)
        self._begin(self._values(), trainer.global_step)
        self._committed_steps = self._steps
        if self._stage:
            private.go_on_between_batches(trainer, is_mid_epoch=self._stage == MID_EPOCH)
        if self._stage == EPOCH_END:  # Lightning begins the next pass as it would have.
            self._is_resuming = self._data.is_held_back = False
        if trainer.fit_loop.skip and self._stage != MID_EPOCH:  # Only the end of the training is left.
            trainer.fit_loop.on_run_start()
            trainer.fit_loop.on_run_end()
        else:
            real()

    def _values(self) -> dict[str, Any]:
        trainer = self._trainer
        module = (
            trainer.strategy.model if isinstance(trainer.strategy, FSDPStrategy) else trainer.lightning_module
        )
        values = {
            PROGRESS: self._training.progress(self._read, self._restore),
            "model": self._engine or module,
            "optimizers": [] if self._engine else list(trainer.optimizers),
            "schedulers": [each.scheduler for each in trainer.lr_scheduler_configs],
            "gradients": self._manual,
            "checkpoint_hooks": CheckpointHooks(trainer, self._callbacks),
        }
        return {
            name: value for name, value in values.items() if name == "model" or value
        } | self._data.values()

    def _reset(self, real: Method) -> None:
        if not self._stage:
            real()

    def _reset_batches(self, real: Method) -> None:
        if self._stage != MID_EPOCH:
            real()

    def _start_training(self, real: Method) -> None:
        """Keeps the hooks from drawing again what they drew when the training first started."""
        with seeds.preserved() if self._training.recalled or self._random else contextlib.nullcontext():
            real()
        late, self._late = self._late, {}
        self._set_frozen(late.get("frozen", {}))
        if metrics := late.get("metrics"):
            origins = self._training.gather(metrics["rank"])
            self._metrics.restore(metrics, is_copy=metrics["rank"] in origins[: self._trainer.global_rank])
            self._has_whole_metrics = True
        if self._manual:
            self._manual.put_back()

    def _start_epoch(self, real: Method, *arguments: Any) -> None:
        trainer, was_resuming, self._is_resuming = self._trainer, self._is_resuming, False
        if was_resuming:
            self._data.resume()
        for callback in self._callbacks:  # Lightning does not start an epoch twice, but these have no state.
            if isinstance(callback, GradientAccumulationScheduler) and was_resuming:
                callback.on_train_epoch_start(trainer)
            elif isinstance(callback, ProgressBar) and self._stage == MID_EPOCH:
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        self._metrics.find()
        self._stage = None
        real(*arguments)

    def _train_batch(self, real: Method, *arguments: Any) -> None:
        """Commits the step before, which has been logged, validated and saved by now."""
        self._commit(MID_EPOCH)
        real(*arguments)

    def _end_epoch(self, real: Method) -> None:
        if self._has_whole_metrics:  # After its own resume Lightning lacks them, and skips a plateau's step.
            private.go_on_between_batches(self._trainer, is_mid_epoch=False)
            self._has_whole_metrics = False
        real()
        self._data.end_epoch()
        if not self._engine or self._engine.micro_steps % self._engine.gradient_accumulation_steps() == 0:
            self._commit(EPOCH_END)

    def _commit(self, stage: str | None) -> None:
        if self._steps != self._committed_steps:
            self._committed_steps, self._stage = self._steps, stage
            self._training.commit()
            self._stage = None

    def _end_training(self, real: Method) -> None:
        self._stage = EPOCH_END  # The ranks may yet stop here, and save.
        self._training.finish()
        self._stage = None
        real()

    def _read(self) -> dict[str, Any]:
        trainer = self._trainer
        states = {each.state_key: each.state_dict() for each in self._callbacks}
        return {
            "stage": self._stage,
            "step": trainer.global_step,
            "data": self._data.describe(),
            "counters": private.read_counters(trainer),
            "callbacks": {key: state for key, state in states.items() if state},
            "datamodule": trainer.datamodule and trainer.datamodule.state_dict(),
            "precision": trainer.precision_plugin.state_dict(),
            "metrics": self._metrics.read(),
            "frozen": self._frozen(),
        } | self._late

    def _restore(self, saved: dict[str, Any]) -> None:
        self._note_late(saved)
        private.restore_counters(self._trainer, saved["counters"])
        self._restore_callbacks(saved)
        if saved["precision"]:
            self._trainer.precision_plugin.load_state_dict(saved["precision"])

    def _frozen(self) -> dict[str, bool]:
        return {name: getattr(owner, flag) for name, owner, flag in self._finetuned()}

    def _set_frozen(self, saved: dict[str, bool]) -> None:
        for name, owner, flag in self._finetuned():
            setattr(owner, flag, saved.get(name, getattr(owner, flag)))

    def _finetuned(self) -> Iterator[tuple[str, object, str]]:
        """Yields the flags that BaseFinetuning sets. At a resume it freezes again what it had unfrozen."""
        if any(isinstance(each, BaseFinetuning) for each in self._callbacks):
            module, flag = self._trainer.lightning_module, "track_running_stats"
            yield from ((name, each, "requires_grad") for name, each in module.named_parameters())
            yield from ((name, each, flag) for name, each in module.named_modules() if hasattr(each, flag))

    def _restore_callbacks(self, saved: dict[str, Any]) -> None:
        for callback in self._callbacks:
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        if saved["datamodule"]:
            self._trainer.datamodule.load_state_dict(saved["datamodule"])
