"""What a State keeps in place of the optimizers, schedulers and loaders that accelerate has prepared.

Importing this does not import accelerate.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reconvene.recovery.data import global_batch
from reconvene.recovery.data.position import LoaderPosition, Start
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.random_states import RankLocal

_positions: "weakref.WeakValueDictionary[int, PreparedPosition]" = weakref.WeakValueDictionary()
_has_accumulated = False


def is_in_use() -> bool:
    """Tells whether the script has made an Accelerator, which keeps the rank and the size for good."""
    return (module := sys.modules.get("accelerate.state")) is not None and module.is_initialized()


def refuse_training_apart() -> None:
    """Raises RecoveryError if accelerate takes each of several workers for the only one, as on CPUs."""
    if not is_in_use():
        return
    workers = int(os.environ.get("WORLD_SIZE") or 1)
    # Its count of processes would not do: on CPUs that is 1 also where DeepSpeed joins the workers.
    if workers > 1 and sys.modules["accelerate.state"].PartialState().distributed_type == "NO":
        raise RecoveryError(
            f"accelerate has not joined the {workers} workers, so each would train alone; on CPUs, give "
            "Accelerator cpu=True, or give `accelerate launch` --cpu and no --multi_gpu"
        )


def is_accumulating() -> bool:
    """Tells whether `accumulate` has held the last step back, so that the gradients are not yet used."""
    return _has_accumulated and not _gradient_state().sync_gradients


def forget_accumulation() -> None:
    """Keeps a loop that was left in the middle of a step from holding the next training's commits back."""
    global _has_accumulated
    _has_accumulated = False


def unwrap(value: Any) -> Any:
    """Returns the object that holds a prepared value's state, and any other value as it is."""
    if not is_in_use():
        return value
    if type(value) in (list, tuple):
        items = type(value)(map(unwrap, value))
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if type(value) is dict:
        items = {key: unwrap(item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    _watch_accumulation()
    match type(value).__name__ if type(value).__module__.startswith("accelerate.") else "":
        case "AcceleratedOptimizer":
            return value.optimizer
        case "AcceleratedScheduler" if value.step_with_optimizer and not value.split_batches:
            return _SteppedByEachRank(value.scheduler)
        case "AcceleratedScheduler":
            return value.scheduler
        case "DataLoaderShard" | "DataLoaderDispatcher" if not value.use_stateful_dataloader:
            return _positions.get(id(value)) or PreparedPosition(value)
    return value


def scaler_of(value: Any) -> Any:
    """Returns the GradScaler that accelerate has made for an optimizer, or None."""
    first = value[0] if type(value) in (list, tuple) and value else value
    return first.scaler if type(first).__name__ == "AcceleratedOptimizer" else None


class _SteppedByEachRank(RankLocal):
    """A scheduler that accelerate steps once for each rank, so that its schedule depends on their number."""

    fits_any_size = False

    def __init__(self, scheduler: Any) -> None:
        self.state_dict, self.load_state_dict = scheduler.state_dict, scheduler.load_state_dict


class PreparedPosition(LoaderPosition):
    """The place of a prepared loader, which the script's own loop reads, and the loop's global batch."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self.follow(loader)
        _positions[id(loader)] = self
        kind: Any = type(loader)  # Its `__class__` claims to be DataLoader.
        _watch_passes(kind)
        self._given = self.accumulation = _gradient_state().num_steps
        self._batch = global_batch.plan(None, self.division, self._given)
        self._has_accumulated = False
        sampler = self.division.sampler
        if type(sampler) is torch.utils.data.RandomSampler and sampler.generator is None:
            # accelerate does so only for several ranks, and the order must not depend on their number.
            sampler.generator = torch.Generator().manual_seed(
                int(torch.empty((), dtype=torch.int64).random_())
            )

    def batches(self, start: Start) -> Iterator[Any]:
        """Yields the rest of a pass. After a rollback it goes on from the commit's place."""
        if not self.saved and (kinds := getattr(self.loader, "rng_types", None)):
            # The loader does so at its first batch. Done now, every rank notes the state that all will use.
            sys.modules["accelerate.utils"].synchronize_rng_states(kinds, self.loader.synchronized_generator)
        yield from self.begin(start)
        while self.saved:
            yield from self.begin(start)

    def state_dict(self, *, ends_pass: bool = False) -> dict[str, Any]:
        """Returns the place and the global batch."""
        self._has_accumulated |= _has_accumulated
        own = {"batch": self._batch, "accumulates": self._has_accumulated, "epoch": self.loader.iteration}
        return super().state_dict(ends_pass=ends_pass) | own

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Goes to a saved place, and sets the accumulation that keeps its global batch."""
        super().load_state_dict(saved)
        self._has_accumulated, self.loader.iteration = saved["accumulates"], saved["epoch"]
        # DeepSpeed's engine counts its batches itself.
        has_engine = sys.modules["accelerate.state"].AcceleratorState().deepspeed_plugin is not None
        can_change = self._has_accumulated and not has_engine
        self._batch = global_batch.plan(saved["batch"], self.division, self._given, can_change=can_change)
        global_batch.announce(saved["batch"], self._batch)
        self.accumulation = self._batch["accumulation"]
        if can_change:
            _gradient_state().plugin_kwargs["num_steps"] = self.accumulation


def _gradient_state() -> Any:
    return sys.modules["accelerate.state"].GradientState()


@functools.cache
def _watch_passes(kind: Any) -> None:
    """Has those loaders of a class that are in a State yield through their positions."""
    real: Callable[[Any], Iterator[Any]] = kind.__iter__

    @functools.wraps(real)
    def iterate(loader: Any) -> Iterator[Any]:
        position = _positions.get(id(loader))
        return position.batches(lambda: real(loader)) if position else real(loader)

    kind.__iter__ = iterate


@functools.cache
def _watch_accumulation() -> None:
    """Notes whether the script leaves it to `accumulate` when to step."""
    accelerator: Any = sys.modules["accelerate"].Accelerator
    real = accelerator.accumulate

    @functools.wraps(real)
    def accumulate(*arguments: Any) -> Any:
        global _has_accumulated
        _has_accumulated = True
        return real(*arguments)

    accelerator.accumulate = accumulate
