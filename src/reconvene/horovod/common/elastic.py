"""Horovod's elastic loop on our recovery: restore, reset, synchronise, and enter the function again."""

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
from reconvene.horovod.core import world
from reconvene.ipc.worker_protocol import WorkerPhase
from reconvene.recovery import interruption, loop, runtime
from reconvene.recovery.errors import Aborted, Interrupted
from reconvene.recovery.state import State as Ledger

R = TypeVar("R")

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


def _confirm() -> None:
    """Raises if the state may hold the output of an aborted collective, which must not replace a commit."""
    if runtime.is_started() and not _has_stopped():
        with _as_horovods_errors():
            runtime.current().confirm()


class State:
    """A subclass says how to `save`, `restore` and `sync`.

    During `sync`, a broadcast from rank 0 comes from the rank that has the latest commit.
    """

    def __init__(self, bcast_object: Callable[..., Any] | None = None, get_rank: Any = None) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._ledger = Ledger()
        """It holds no values. Its commits are where all ranks can stop together."""
        self._version = -1
        """How many commits are in what this rank has saved."""
        self._sets: dict[int, tuple[int, ...]] = {}
        self._generation = 0

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        _confirm()
        self._keep()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Every rank calls it equally often, and all raise at the same call."""
        with _as_horovods_errors():
            self._ledger.commit()

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        pass

    def _keep(self) -> None:
        self.save()
        self._sets = dict(world.current().sets) if world.is_started() else {}
        self._version += self._generation > 0


class ObjectState(State):
    """Plain values, saved as copies."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Any, **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = self._copies(kwargs)
        for name, value in kwargs.items():
            setattr(self, name, value)

    def save(self) -> None:
        self._saved_state = self._copies({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        for name, value in self._copies(self._saved_state).items():
            setattr(self, name, value)

    def sync(self) -> None:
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
    """For a function whose first argument is the state. It is entered again whenever the workers change."""

    @functools.wraps(func)
    def wrapper(state: State, *arguments: Any, **keywords: Any) -> R:
        if not isinstance(state, State):
            raise TypeError(f"the first argument of {func.__name__}() must be a state, such as a TorchState")
        if world.current().subset is not None:
            raise ValueError("an elastic job cannot be limited with hvd.init(comm=...)")
        stint: Any = functools.partial(
            _stint, state, lambda: interruption.call(func, state, *arguments, **keywords)
        )
        stint.__code__ = getattr(func, "__code__", func)  # What tells one elastic function from another.
        result: R = loop.elastic(stint)(state._ledger)
        return result

    return wrapper


def _stint(state: State, function: Callable[[], R], _ledger: Ledger) -> R:
    run = runtime.current()
    is_new, is_reset = not state._generation, state._generation not in (0, run.generation)
    state._generation = run.generation
    while True:
        try:
            _synchronise(state, is_new=is_new, is_reset=is_reset)
            while _is_handing_over():
                state.check_host_updates()
                time.sleep(HANDOVER_PAUSE)
            return function()
        except HostsUpdatedInterrupt as error:
            log.swallowed(error)
            _confirm()
            state._keep()
            run.check()
            is_reset = True  # The script has raised it itself.
        except HorovodInternalError:
            run.check()
            raise


def _is_handing_over() -> bool:
    """Workers that are about to leave have stayed to heal their heirs, so there are too many to train."""
    members = world.current().members
    places = {(member.host, member.local_rank) for member in members}
    most = int(os.environ.get(MOST_WORKERS_VARIABLE, len(members)))
    return "HOROVOD_ELASTIC" in os.environ and len(members) > min(most, len(places))


def _synchronise(state: State, *, is_new: bool, is_reset: bool) -> None:
    here = world.current()
    offers = here.run.gather((state._version, state._sets))
    donor = max(range(len(offers)), key=lambda rank: offers[rank][0])
    version, sets = offers[donor]
    if (is_new or is_reset) and version >= 0:
        here.sets = dict(sets)
        here.declared.clear()
    here.connect()
    if is_reset:
        state.restore()
        state.on_reset()
    if state._version < version:  # If this fails half-way, it holds a mixture and must not heal others.
        state._version = -1
    here.stands_for_rank_0 = donor
    try:
        state.sync()
    finally:
        here.stands_for_rank_0 = None
    _confirm()
    state._keep()
    state._version = max(version, 0)
