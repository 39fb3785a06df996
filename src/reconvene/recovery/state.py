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
    """Holds everything that must survive a failure, as attributes.

    Objects with `state_dict` and `load_state_dict`, parameters, random generators, and lists or dicts of
    these are restored in place. A module also gets back its training mode and `requires_grad`. Give all of
    these to the state before the elastic function. A list, dict, set, tensor or array that is given then is
    refilled in place too. Any other value is pickled at each commit, so keep it small.

    The global generators of torch, the GPUs, `random` and `numpy.random` are committed without being named.
    So are modules' buffers. A buffer that is not persistent is restored only from memory, and only if it
    still has its shape and type.

    When the elastic function is first entered, every rank takes rank 0's plain values, schedulers, scalers
    and `ElasticLoader`. It also takes rank 0's unsharded modules and optimizers, unless their structure
    differs by rank. Each rank keeps its own shards, generators and other objects. When the job grows, a new
    worker copies a peer's values, except for a generator that differs between the ranks.

    A `StatefulDataLoader` continues with the samples that it would have given, but keeps the job from
    resizing. It cannot restore what torchdata does not save: its workers' random states, a Hugging Face
    shuffle buffer, or the order of a stateless random sampler that has its own generator or persistent
    workers.

    Args:
        **values: The values to keep, each under the name of its attribute.

    Raises:
        AttributeError: A name starts with `_`, or is the name of a method.
        TypeError: A list or a dict mixes plain values with objects that have state.
    """

    _state_store: StateStore

    def __init__(self, **values: Any) -> None:
        vars(self)["_state_store"] = state_store = StateStore()
        super().__init__(state_store.main, values)
        joining.take_memory_for(state_store.main.values.values())

    @property
    def commits(self) -> int:
        """The number of commits that the job has made, including those before its checkpoint."""
        return self._state_store.commits

    def commit(self) -> None:
        """Copies the current values to the node's memory. A recovery returns to the last commit.

        Call it after the optimizer's step, equally often on every rank. It uses no collective and waits for
        no rank. It does nothing outside the elastic function, or while accelerate accumulates gradients.

        Raises:
            RecoveryError: A value cannot be pickled, a resume from a checkpoint would refuse it, or
                accelerate has each worker train alone.
        """
        if self._state_store.commit and not prepared.is_accumulating():
            prepared.refuse_training_apart()  # The Accelerator may have been made after `rc.init`.
            self._state_store.commit()

    def rollback(self) -> None:
        """Restores the last commit on this rank, for example after a loss that is not finite.

        The global random states are not restored, so that a second try can differ from the first. With a
        large model, it waits up to 60 s for the node's other workers to make that commit. If a DeepSpeed
        engine has stepped since the commit, call it on every rank.

        Raises:
            RecoveryError: No commit is in memory, or the script changed its parameters while the commit was
                still being copied from a GPU. Call `torch.cuda.synchronize()` before such a change.
        """
        store = self._state_store
        if not store.memory:
            raise RecoveryError("there is no commit in memory: training has not begun, or there is no room")
        keep = [(SHARED, name) for name in store.main.values if name.startswith("_") and name != SETS]
        check = runtime.current().check if store.commit else lambda: None
        store.memory.load_latest(lambda values: store.restore(values, keep=keep), check)

    def part(self, process_set: ProcessSet, /, **values: Any) -> Values:
        """Declares values that belong to the members of one process set. Other ranks need not call it.

        They are committed with the state. If no member's copy survives, they come from the last checkpoint or
        start from their first values. All ranks return to a commit that every set has, except that sets which
        have drifted more than one commit apart each continue from their own last one.

        Returns:
            An object with the `values` as attributes.

        Raises:
            RecoveryError: It is called inside an elastic function.
        """
        if self._state_store.commit:
            raise RecoveryError(
                "call state.part() before the elastic function, so that a new worker has it too"
            )
        return Values(self._state_store.of_sets.setdefault(process_set, Partition()), values)

    def on_reset(self, callback: Callback) -> Callback:
        """Registers a function that every rank calls after a recovery or a resume.

        The call comes just before the elastic function is entered. This method can be used as a decorator.
        """
        self._state_store.reset_callbacks.append(callback)
        return callback

    def on_stop(self, callback: Callback) -> Callback:
        """Registers a function that every rank calls when the job stops at a commit, as on SIGTERM.

        The call comes after the checkpoint is written, while the process group still works. It is skipped if
        the signal has also killed DataLoader workers, which `--checkpoint-signal` avoids. This method can be
        used as a decorator.
        """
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
        """Resumes from the latest checkpoint in a directory, and saves there at intervals and at the end.

        Call it on every rank, before the elastic function. Saves are written in the background. If the
        previous one is not finished, training waits up to 10 s for it, and then skips the new one.

        A resume leaves a module's training mode and `requires_grad` as the script has set them. Values that
        the script has gained since keep their first values. The global batch size may change, but the
        dataset's length may change only between epochs.

        Args:
            folder: A path that all nodes share, or any fsspec URL, such as `s3://bucket/run`. `~` and
                environment variables are expanded.
            every_commits: Save whenever the number of commits reaches a multiple of this.
            every_seconds: Save at the first commit after this much time.
            keep: How many of the latest checkpoints to keep. Up to as many again are kept while they hold the
                part of a process set that is inactive.
            storage_options: Credentials and endpoints for the URL's fsspec driver.
            timeout: How many seconds the job waits for storage that fails or does not answer.

        Raises:
            RecoveryError: The directory cannot be written within 15 s, its driver is missing, or training has
                begun.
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
