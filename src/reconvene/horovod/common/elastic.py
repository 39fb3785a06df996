"""Horovod's elastic loop, which runs inside recovery's: restore, reset, synchronise, and enter the function.

Recovery can neither hold these states nor choose their donor, since a subclass saves and synchronises itself,
and may check for new hosts more often than it saves. So recovery gets an empty `rc.State` for each.
"""

import contextlib
import copy
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from reconvene import log
from reconvene.horovod import MOST_WORKERS_VARIABLE
from reconvene.horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from reconvene.horovod.core.world import current_world, has_world
from reconvene.ipc.worker_protocol import WorkerPhase
from reconvene.recovery import interruption, loop, runtime
from reconvene.recovery.errors import Aborted, Interrupted
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.state import State as RecoveryState
from reconvene.worker import work

logger = log.get_logger(__name__)

R = TypeVar("R")

# Seconds between checks, while a job with too many workers waits for those that are to leave.
HANDOVER_PAUSE = 0.02


@contextlib.contextmanager
def _as_horovods_errors() -> Iterator[None]:
    try:
        yield
    except (Interrupted, Aborted) as error:
        if _has_stopped():
            raise HostsUpdatedInterrupt from None
        raise HorovodInternalError("the job's workers have changed") from error


def _has_stopped() -> bool:
    """Tells whether all ranks have stopped at one commit, by which point the GPUs had finished."""
    agent = runtime.current().agent
    return agent is not None and agent.status.phase in (WorkerPhase.STOPPED, WorkerPhase.SAVED)


class State:
    """What an elastic function must not lose. A subclass says how to `save`, `restore` and `sync` it."""

    def __init__(self, bcast_object: Callable[..., Any] | None = None, get_rank: Any = None) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._elastic_loop = _ElasticLoop()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions to call after the workers have changed, in those that were there before."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset`, and then the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state as the point to come back to, and then calls `check_host_updates`."""
        self._elastic_loop.save(self)
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt if the workers are about to change.

        Every rank calls it equally often, and all raise at the same call.
        """
        with _as_horovods_errors():
            self._elastic_loop.recovery_state.commit()

    def save(self) -> None:
        """Keeps a copy of the present values in this rank's memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to the values of the last `save`."""
        raise NotImplementedError

    def sync(self) -> None:
        """Makes all ranks' values equal. In it, rank 0 stands for the rank with the latest commit."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts the state to a change of the workers. Only a subclass does anything here."""


class ObjectState(State):
    """A state of plain values. Each keyword becomes an attribute, and `bcast_object` sends them."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Any, **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = self._copies(kwargs)
        for name, value in kwargs.items():
            setattr(self, name, value)

    def save(self) -> None:
        """Keeps a deep copy of each value that can be copied."""
        self._saved_state = self._copies({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        """Sets each attribute to a copy of its saved value."""
        for name, value in self._copies(self._saved_state).items():
            setattr(self, name, value)

    def sync(self) -> None:
        """Broadcasts the saved values, and restores them."""
        if self._saved_state and self._bcast_object:
            self._saved_state = self._bcast_object(self._saved_state)
            ObjectState.restore(self)

    def _not_to_copy(self) -> Iterable[object]:
        return ()

    def _copies(self, values: dict[str, Any]) -> dict[str, Any]:
        copies = dict(values)
        for name, value in values.items():
            with log.suppress(Exception):  # Such as a loss with its graph. It is kept as it is.
                copies[name] = copy.deepcopy(value, {id(each): each for each in self._not_to_copy()})
        return copies


def run(func: Callable[..., R]) -> Callable[..., R]:
    """Decorates a function whose first argument is a `State`, so that it survives changes of the workers.

    After each change the state is restored and synchronised, and the function is entered again.
    """

    @functools.wraps(func)
    def wrapper(state: State, *arguments: Any, **keywords: Any) -> R:
        if not isinstance(state, State):
            raise TypeError(f"the first argument of {func.__name__}() must be a state, such as a TorchState")
        if current_world().subset is not None:
            raise ValueError("an elastic job cannot be limited with hvd.init(comm=...)")
        elastic_loop = state._elastic_loop  # noqa: SLF001
        attempt: Any = functools.partial(
            elastic_loop.attempt, state, lambda: interruption.call(func, state, *arguments, **keywords)
        )
        attempt.__code__ = getattr(func, "__code__", func)  # Recovery tells elastic functions apart by this.
        result: R = loop.elastic(attempt)(elastic_loop.recovery_state)
        return result

    return wrapper


class _ElasticLoop:
    """Takes one `State` from generation to generation, and knows how recent its saved values are."""

    def __init__(self) -> None:
        self._version = -1
        """How many commits are in what this rank has saved. At -1 it has nothing to give its peers."""
        self.recovery_state = RecoveryState()
        """It holds no values. Its commits are where all ranks can stop together."""
        state_store = self.recovery_state._state_store  # noqa: SLF001
        state_store.private_files, state_store.read_step = NodeFiles((), None), lambda: max(self._version, 0)
        self._sets: dict[int, tuple[int, ...]] = {}
        self._generation = 0

    def save(self, state: State) -> None:
        """Saves the state and the process sets. Raises instead if the state may hold an aborted result."""
        if runtime.is_started() and not _has_stopped():
            with _as_horovods_errors():
                runtime.current().confirm()
        state.save()
        self._sets = dict(current_world().sets) if has_world() else {}
        if self._generation:
            self._version += 1

    def attempt(self, state: State, function: Callable[[], R], _: RecoveryState) -> R:
        """Synchronises the state and calls the function, within one generation."""
        generation = runtime.current().generation
        is_new, is_reset = not self._generation, self._generation not in (0, generation)
        self._generation = generation
        while True:
            try:
                self._synchronize(state, is_new=is_new, is_reset=is_reset)
                while _has_too_many_workers():
                    state.check_host_updates()
                    time.sleep(HANDOVER_PAUSE)
                return function()
            except HostsUpdatedInterrupt as error:
                log.swallowed(error)
                self.save(state)
                runtime.current().check()
                is_reset = True  # The script has raised it itself.
            except HorovodInternalError:
                runtime.current().check()
                raise

    def _synchronize(self, state: State, *, is_new: bool, is_reset: bool) -> None:
        world = current_world()
        offers = world.runtime.gather((self._version, self._sets))
        donor = max(range(len(offers)), key=lambda rank: offers[rank][0])
        version, sets = offers[donor]
        logger.info("taking version %d of the state from rank %d; ours is %d", version, donor, self._version)
        if (is_new or is_reset) and version >= 0:
            world.sets = dict(sets)
            world.declared.clear()
        world.connect()
        if is_reset:
            state.restore()
            state.on_reset()
        if self._version < version:  # If this fails half-way, it holds a mixture and must not heal others.
            self._version = -1
        world.donor = donor
        try:
            state.sync()
        finally:
            world.donor = None
        self.save(state)
        self._version = max(version, 0)
        work.go_on_from(self._version)


def _has_too_many_workers() -> bool:
    """Tells whether workers that are about to leave are still here, to heal those that replace them."""
    members = current_world().members
    places = {(member.host, member.local_rank) for member in members}
    most = int(os.environ.get(MOST_WORKERS_VARIABLE, len(members)))
    return "HOROVOD_ELASTIC" in os.environ and len(members) > min(most, len(places))
