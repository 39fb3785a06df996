"""Keeps the place of Lightning's training loaders and their global batch, and goes on from there."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler

from reconvene._compat import lightning_fit as private
from reconvene.recovery import random_states
from reconvene.recovery.data import global_batch, seeds
from reconvene.recovery.data.loader import ElasticLoader
from reconvene.recovery.data.position import FollowedLoader, LoaderPass, LoaderPosition, Start

# The trainer's settings that count one rank's batches if they are whole numbers.
_IN_BATCHES = ("accumulate_grad_batches", "val_check_interval", "limit_train_batches")


class TrainingData:
    """The training loaders of one `fit`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._given = {name: getattr(trainer, name) for name in _IN_BATCHES}
        self._positions: list[LoaderPosition] = []
        self._batch: dict[str, Any] | None = None
        self._whole_epoch: tuple[Any, Any] | None = None
        self._made: dict[str, Any] | None = None
        self.is_held_back = False
        """Whether a pass reads nothing, as that which Lightning begins while it sets up for a resume."""
        self._ended: list[LoaderPosition] = []
        self.earlier: dict[str, Any] | None = None
        """What `describe` has returned in the training that goes on."""

    def values(self) -> dict[str, Any]:
        """Returns the values for the State."""
        if len(self._positions) == 1:
            return {"loader": self._positions[0]}
        return {f"loader_{number}": each for number, each in enumerate(self._positions)}

    def make(self, real: Callable[[], None]) -> None:
        """Has Lightning make the loaders if they are due. It notes what reloaded ones come from."""
        trainer, earlier = self._trainer, private.loaders(self._trainer)
        states = random_states.read_globals() if trainer.reload_dataloaders_every_n_epochs else None
        real()
        if states and private.loaders(trainer) is not earlier:
            self._made = {"epoch": trainer.current_epoch, "random": states}

    def set_up(self) -> None:
        """Makes the loaders, and reloaded ones as they were made, which may have been epochs ago."""
        if not (self.earlier and (made := self.earlier["made"])):
            self._trainer.fit_loop.setup_data()
            return
        with seeds.preserved():
            random_states.restore_globals(made["random"])
            private.reload_as_in(self._trainer, made["epoch"])

    def follow(self) -> None:
        """Follows the loaders that Lightning has just made, and fits the accumulation to them."""
        combined = private.loaders(self._trainer)
        for number, loader in enumerate(combined.flattened):
            if number == len(self._positions):
                self._positions.append(
                    _ElasticPosition() if isinstance(loader, ElasticLoader) else LoaderPosition()
                )
            self._positions[number].follow(loader)
        private.read_through(combined, self._stand_ins)
        self._plan()

    def prepare(self) -> None:
        """Settles the global batch, and loads a checkpoint's places. A commit's take their place later."""
        self._plan()
        if self.earlier and self._batch:
            global_batch.announce(self.earlier["batch"], self._batch)
            for position, saved in zip(self._positions, self.earlier["places"], strict=False):
                position.load_state_dict(saved)
        accumulation = self._trainer.accumulate_grad_batches
        engine = getattr(self._trainer.strategy, "deepspeed_engine", None)
        if engine and accumulation != engine.gradient_accumulation_steps():
            engine.set_train_batch_size(
                engine.train_batch_size() // engine.gradient_accumulation_steps() * accumulation
            )

    def describe(self, *, ends_pass: bool = False) -> dict[str, Any]:
        """Returns the global batch and each loader's place, as plain values."""
        for position in self._positions:
            position.unused = private.batches_read_ahead(self._trainer)
        places = [each.state_dict(ends_pass=ends_pass) for each in self._positions]
        return {"batch": self._batch, "places": places, "made": self._made}

    def resume(self) -> None:
        """Begins the first pass after a resume, and has Lightning count the batches as that does."""
        trainer, self.is_held_back = self._trainer, False
        fit, progress = trainer.fit_loop, trainer.fit_loop.epoch_loop.batch_progress
        was_mid_epoch = 0 < progress.current.ready < fit.max_batches and not progress.is_last_batch
        if was_mid_epoch and not self.earlier:
            for position in self._positions:
                self._assume(position, progress.current.ready)
        is_mid_epoch = any(each.is_mid_pass for each in self._positions)
        done = max((each.done()[0] for each in self._positions), default=0)
        private.loaders(trainer).reset()
        # One that had run out before the others stays so.
        self._ended = [
            each for each in self._positions if is_mid_epoch and each.saved and not each.is_mid_pass
        ]
        length = private.begin_pass(trainer)
        if not is_mid_epoch:
            return
        if length is not None and length != fit.max_batches:
            self._whole_epoch = fit.max_batches, trainer.val_check_batch
            fit.max_batches = length
            if isinstance(trainer.val_check_interval, float):
                trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))
        progress.current.reset()
        progress.current.increment_by(min(done, fit.max_batches))
        if done >= fit.max_batches:  # What was left is too little for so many ranks.
            fit.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def end_epoch(self) -> None:
        """Ends the epoch's passes, which Lightning does not read to their ends."""
        for position in self._positions:
            position.end_passes()
        if self._whole_epoch:
            self._trainer.fit_loop.max_batches, self._trainer.val_check_batch = self._whole_epoch
            self._whole_epoch = None

    def close(self) -> None:
        """Leaves the trainer and its loaders as they were given."""
        self.end_epoch()
        if (combined := private.loaders(self._trainer)) is not None:
            private.read_directly(combined)
        if self._batch and self._batch["accumulation"] != self._given["accumulate_grad_batches"]:
            vars(self._trainer).update(self._given)

    def _assume(self, position: LoaderPosition, batches: int) -> None:
        """Finds a loader's place from Lightning's count, for a checkpoint that has no more than that."""
        if hasattr(position.loader, "load_state_dict"):
            return  # Lightning has loaded its state.
        position.assume(batches % len(position.loader) if position.division.has_indices else batches)

    def _stand_ins(self) -> list[Any]:
        return [
            self._stand_in(each) for each in self._positions[: len(private.loaders(self._trainer).flattened)]
        ]

    def _stand_in(self, position: LoaderPosition) -> Any:
        def begin() -> Any:
            has_ended = position in self._ended
            self._ended = [each for each in self._ended if each is not position]
            return (
                iter(()) if self.is_held_back or has_ended else position.begin(lambda: iter(position.loader))
            )

        return FollowedLoader(position.loader, begin)

    def _plan(self) -> None:
        trainer, given = self._trainer, self._given["accumulate_grad_batches"]
        is_scheduled = any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks)
        can_change = trainer.lightning_module.automatic_optimization and not is_scheduled
        earlier = self.earlier and self.earlier["batch"]
        self._batch = global_batch.plan(earlier, self._positions[0].division, given, can_change=can_change)
        accumulation = self._batch["accumulation"]
        for position in self._positions:
            position.accumulation = accumulation
        if accumulation == given:
            return
        for name, batches in self._given.items():
            if isinstance(batches, int):
                setattr(trainer, name, max(1, batches * accumulation // given))
        if isinstance(trainer.limit_train_batches, int):
            private.loaders(trainer).limits = trainer.limit_train_batches


class _ElasticPosition(LoaderPosition):
    """The place of an ElasticLoader, which cannot see that Lightning reads a stream one batch ahead."""

    fits_any_size = True

    def follow(self, loader: Any) -> None:
        super().follow(loader)
        self.division.samples = self.division.batch_size = loader.global_batch_size

    def state_dict(self, *, ends_pass: bool = False) -> dict[str, Any]:
        place = super().state_dict(ends_pass=ends_pass)
        return place if self.saved or self.unused else place | {"loader": self.own_state()}

    def done(self) -> tuple[int, int]:
        return self.saved.get("batches", 0) if self.saved else 0, 0

    def repeat(self, new: LoaderPass, start: Start, saved: dict[str, Any], batches: int) -> None:
        self.loader.load_state_dict(saved["loader"])
        new.open(start)
