"""`rc.State`, which holds all that a job must not lose."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from reconvene.recovery import joining, prepared, runtime
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.partitions import SETS, Partition
from reconvene.recovery.process_sets import ProcessSet
from reconvene.recovery.sharing import SHARED
from reconvene.recovery.state_store import StateStore

Callback = TypeVar("Callback", bound=Callable[[], object])


class Values:
    """The values of one part of a State, as attributes."""

    _part: Partition

    def __init__(self, part: Partition, values: dict[str, Any]) -> None:
        vars(self)["_part"] = part
        for name, value in values.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._part.values:
            return self._part.wrappers.get(name, self._part.values[name])
        raise AttributeError(f"the state has no {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            raise AttributeError(f"{name!r} cannot name a value: it starts with _, or is State's own")
        self._part.put(name, value)

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        self._part.put(name, None)  # It refuses what may not be replaced now.
        del self._part.values[name]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(name for name in self._part.values if name[0] != '_')})"


class State(Values):
    """Holds all that must survive a failure, as attributes.

    At the first entry, all ranks take rank 0's modules, optimizers and plain values. Whatever differs by rank
    after that stays with its slot.

    Args:
        **values: Objects with `state_dict` and `load_state_dict`, parameters, generators, and lists or dicts
            of these are restored in place. Any other value must be one that can be pickled.

    Raises:
        AttributeError: A name starts with `_`, or is one of this class's own.
        TypeError: A list or a dict mixes the two kinds of value.
    """

    _state_store: StateStore

    def __init__(self, **values: Any) -> None:
        vars(self)["_state_store"] = state_store = StateStore()
        super().__init__(state_store.main, values)
        joining.take_memory_for(state_store.main.values.values())

    @property
    def commits(self) -> int:
        """Returns how many commits the job has made, over all restarts from a checkpoint."""
        return self._state_store.commits

    def commit(self) -> None:
        """Makes the present values the ones to come back to.

        Every rank commits equally often, but none waits for another. Outside the elastic function it does
        nothing, as entering that commits. Nor does it while accelerate is accumulating gradients.

        Raises:
            RecoveryError: A value cannot be pickled, or a resume from the State's folder would refuse it.
        """
        if self._state_store.commit and not prepared.is_accumulating():
            self._state_store.commit()

    def rollback(self) -> None:
        """Goes back to the last commit, on this rank. Raises RecoveryError if none is in memory.

        The global random states go on as they are, so that a second try can differ from the first.
        """
        store = self._state_store
        if not store.memory:
            raise RecoveryError("there is no commit in memory: training has not begun, or there is no room")
        keep = [(SHARED, name) for name in store.main.values if name.startswith("_") and name != SETS]
        check = runtime.current().check if store.commit else lambda: None
        store.memory.load_latest(lambda values: store.restore(values, keep=keep), check)

    def part(self, process_set: ProcessSet, /, **values: Any) -> Values:
        """Declares values that only one process set's members share and heal. Other ranks need not call it.

        Returns an object with the `values` as attributes. Raises RecoveryError inside an elastic function.
        """
        if self._state_store.commit:
            raise RecoveryError(
                "call state.part() before the elastic function, so that a new worker has it too"
            )
        return Values(self._state_store.of_sets.setdefault(process_set, Partition()), values)

    def on_reset(self, callback: Callback) -> Callback:
        """Has every rank call this after a healing or a resume, before the elastic function. Returns it."""
        self._state_store.reset_callbacks.append(callback)
        return callback

    def on_stop(self, callback: Callback) -> Callback:
        """Has every rank call this when all have stopped at one commit and are about to end. Returns it."""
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
            RecoveryError: The folder cannot be written, its driver is missing, or training has begun.
            ValueError: A number is not above 0.
        """
        from reconvene.recovery.checkpoint.checkpoints import Checkpoints

        if self._state_store.commit:
            raise RecoveryError("call state.checkpoint_to() before the elastic function")
        caller = (frame := inspect.currentframe()) and frame.f_back
        package = (caller and (caller.f_globals.get("__package__") or caller.f_globals.get("__name__"))) or ""
        del frame, caller  # A frame that holds itself would keep the caller's variables alive.
        self._state_store.checkpoints = Checkpoints(
            folder, every_commits, every_seconds, keep, storage_options, timeout, package
        )
