"""What a job must not lose."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from reconvene.recovery import gpus, runtime
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.partitions import Partition
from reconvene.recovery.process_sets import ProcessSet, name_of_part
from reconvene.worker import heartbeat

if TYPE_CHECKING:
    from reconvene.recovery.checkpoint.checkpoints import Checkpoints

Callback = TypeVar("Callback", bound=Callable[[], object])

# The part that every rank holds, and its entry that lists the process sets.
EVERYONE = ""
SETS = "_process_sets"


class Values:
    """Its attributes are a part's values."""

    _part: Partition

    def __init__(self, part: Partition, values: dict[str, Any]) -> None:
        vars(self)["_part"] = part
        for name, value in values.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._part.values:
            return self._part.values[name]
        raise AttributeError(f"the state has no {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            raise AttributeError(f"{name!r} cannot name a value: it starts with _, or is State's own")
        self._part.put(name, value)

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        self._part.delete(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(name for name in self._part.values if name != SETS)})"


class StateStore:
    """A State as the rest of recovery sees it."""

    def __init__(self) -> None:
        self.main = Partition()
        self.of_sets: dict[ProcessSet, Partition] = {}
        self.number = 0
        """Its place among the script's States, in the order in which they first enter an elastic function."""
        self.lock = threading.RLock()
        """Held while a commit overwrites the snapshots, and while another thread saves them."""
        self.captured: list[torch.cuda.Event] = []
        """They fire when the GPUs have finished copying the last commit."""
        self.commits = 0
        self.generation = 0
        """The last in which it was healed."""
        self.depth = 1
        """How many commits are kept. If a set's members are one behind, all must go back to theirs."""
        self.sharded = False
        self.checkpoints: Checkpoints | None = None
        self.reset_callbacks: list[Callable[[], object]] = []
        self.stop_callbacks: list[Callable[[], object]] = []
        self.commit: Callable[[], None] | None = None
        """Set while an elastic function runs."""
        self.parts: dict[str, Partition] = {}
        """Those that this rank shares in this generation."""

    def find_parts(self) -> None:
        me = runtime.current().me
        named = {name_of_part(each, me): part for each, part in self.of_sets.items()}
        parts = {EVERYONE: self.main} | {name: part for name, part in named.items() if name}
        for name, part in named.items():
            if name is None or self.parts.get(name) is not part:  # This rank has changed sets.
                part.snapshots.clear()
        self.parts = parts

    def note_sets(self) -> None:
        self.main.values[SETS] = list(runtime.current().sets.definitions)

    def capture(self, depth: int | None = None) -> None:
        self.note_sets()
        generation = runtime.current().generation
        with self.lock:
            for part in () if self.sharded else self.parts.values():
                part.capture(generation, self.commits, depth or self.depth)
            if self.checkpoints:
                self.captured = gpus.record_events()
            heartbeat.note_commit(generation, self.number, self.commits)


class State(Values):
    """Modules, optimizers, anything else with `state_dict`, and plain values, as attributes."""

    _state_store: StateStore

    def __init__(self, **values: Any) -> None:
        vars(self)["_state_store"] = state_store = StateStore()
        super().__init__(state_store.main, values)

    @property
    def commits(self) -> int:
        """How many the job has made, over all restarts from a checkpoint."""
        return self._state_store.commits

    def commit(self) -> None:
        """Make this the point to come back to. Every rank commits equally often, but none waits for another.

        Outside the elastic function it does nothing, as entering that commits.
        """
        if self._state_store.commit:
            self._state_store.commit()

    def rollback(self) -> None:
        """Go back to the last commit, on this rank."""
        parts = self._state_store.parts.values()
        if not (parts and all(part.snapshots for part in parts)):
            raise RecoveryError(
                "there is no commit in memory: the state is sharded, or training has not begun"
            )
        for part in parts:
            part.restore(part.snapshots[-1].records)

    def part(self, process_set: ProcessSet, /, **values: Any) -> Values:
        """Values that only this set's members share and heal. Other ranks need not call it."""
        if self._state_store.commit:
            raise RecoveryError(
                "call state.part() before the elastic function, so that a new worker has it too"
            )
        return Values(self._state_store.of_sets.setdefault(process_set, Partition()), values)

    def on_reset(self, callback: Callback) -> Callback:
        """Called on every rank once the state is healed or resumed, before the elastic function."""
        self._state_store.reset_callbacks.append(callback)
        return callback

    def on_stop(self, callback: Callback) -> Callback:
        """Called on every rank when all have stopped at one commit and are about to be ended."""
        self._state_store.stop_callbacks.append(callback)
        return callback

    def checkpoint_to(
        self,
        folder: str | os.PathLike[str],
        *,
        every_commits: int | None = None,
        every_seconds: float | None = None,
        keep: int = 3,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float = 600.0,
    ) -> None:
        """Resumes from a folder, and saves there: at these intervals, and however the job ends.

        Args:
            folder: A path that all nodes share, or any fsspec URL, such as `s3://bucket/run`.
            every_commits: Save whenever the number of commits reaches a multiple of this.
            every_seconds: Save at the first commit after this much time.
            keep: How many of the latest checkpoints stay.
            storage_options: Credentials and endpoints, for the URL's fsspec driver.
            timeout: The seconds for which the job waits for storage that fails or does not answer.

        Raises:
            RecoveryError: The folder cannot be written, or its driver is not installed.
        """
        from reconvene.recovery.checkpoint.checkpoints import Checkpoints  # Slow to load.

        if self._state_store.commit:
            raise RecoveryError("call state.checkpoint_to() before the elastic function")
        self._state_store.checkpoints = Checkpoints(
            folder, every_commits, every_seconds, keep, storage_options, timeout
        )
