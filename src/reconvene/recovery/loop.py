"""The elastic function: entered again, healed, in each generation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from reconvene.diagnosis import classify
from reconvene.ipc.worker_protocol import WorkerPhase
from reconvene.recovery import flat_values, healing, interruption, runtime
from reconvene.recovery.errors import Aborted, Interrupted, RecoveryError
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state import State, StateStore
from reconvene.recovery.step_agreement import StepAgreement
from reconvene.worker import heartbeat

P = ParamSpec("P")
R = TypeVar("R")


def elastic(function: Callable[Concatenate[State, P], R]) -> Callable[Concatenate[State, P], R]:
    """Runs the function on every rank, and again from the last commit whenever the workers change.

    It returns once every rank has finished it.
    """
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError("@rc.elastic needs a plain function, not a generator or a coroutine")

    @functools.wraps(function)
    def run_until_finished(state: State, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if not isinstance(state, State):
            raise TypeError(f"the first argument of {function.__name__}() must be an rc.State")
        run, state_store = runtime.current(), state._state_store
        with _entered(run, state_store, getattr(function, "__code__", function)) as is_current:
            while True:
                with run.surviving():
                    if run.agent and (run.orders is None or run.has_ended):
                        run.join_next()
                    with contextlib.closing(Attempt(run, state_store)) as stint:
                        stint.begin(is_current)
                        result = interruption.call(function, state, *arguments, **keywords)
                        stint.finish()
                        return result
                is_current, result = False, None

    return run_until_finished


@contextlib.contextmanager
def _entered(run: Runtime, state_store: StateStore, code: object) -> Iterator[bool]:
    """Yields whether the state has been in an elastic function before, and is committed as it is now."""
    if run.in_function:
        raise RecoveryError("an elastic function cannot call another")
    parts = [state_store.main, *state_store.of_sets.values()]
    been_here = bool(state_store.parts)
    _confirm_before_entry(run)
    if been_here:
        state_store.capture(depth=1)
    else:
        state_store.number, run.states = run.states, run.states + 1
        tensors = (
            tensor for part in parts for record in part.take_apart().values() for tensor in record.tensors
        )
        state_store.sharded = any(map(flat_values.is_sharded, tensors))
    # A new worker runs the script from the top, so the first elastic call is the only one that it can join.
    run.first_call = run.first_call or (code, state_store)
    heals = run.first_call == (code, state_store) and not state_store.sharded
    run.in_function, run.is_failing = True, False
    phase = WorkerPhase.INSIDE if run.orders and not run.has_ended else WorkerPhase.OUTSIDE
    run.update_status(heals=heals, raised=False, has_returned=False, phase=phase)
    for part in parts:
        part.sealed = True
    try:
        with _saved_however_it_ends(run, state_store):
            try:
                yield been_here
            except BaseException as error:
                run.is_failing = isinstance(error, SystemExit) and bool(error.code)
                run.update_status(raised=True)
                raise
        run.update_status(has_returned=not state_store.checkpoints, folder_is_finished=True)
    finally:
        for part in parts:
            part.sealed = False
        run.in_function = False
        run.update_status(phase=WorkerPhase.OUTSIDE, heals=True)


def _confirm_before_entry(run: Runtime) -> None:
    """Raises if the state may hold the output of an aborted collective, since entering commits it."""
    run.note_nccl()
    if run.communicators and run.communicators.have_unconfirmed_work:
        try:
            run.confirm()
        except Interrupted:
            raise Aborted(classify.ABORTED) from None


def _saved_however_it_ends(run: Runtime, state_store: StateStore) -> contextlib.AbstractContextManager[None]:
    if not state_store.checkpoints:
        return contextlib.nullcontext()
    from reconvene.recovery.checkpoint.last_save import LastSave  # Slow to load.

    return LastSave(run, state_store, state_store.checkpoints).watching()


class Attempt:
    """One entry of the elastic function."""

    def __init__(self, run: Runtime, state_store: StateStore) -> None:
        self._run = run
        self._state_store = state_store
        self._checkpoints = state_store.checkpoints
        self._token = ""
        self._meetings: dict[str, StepAgreement] = {}
        self._timed_saves = 0
        self._progressed = False

    def begin(self, is_current: bool) -> None:
        run, state_store = self._run, self._state_store
        changed = run.generation != state_store.generation
        healed = healing.heal(run, state_store, is_current=is_current)
        self._token, state_store.generation, state_store.commit = healed.token, run.generation, self._commit
        heartbeat.note_commit(run.generation, state_store.number, state_store.commits)
        if self._checkpoints:
            run.update_status(
                saves_at_stop=state_store.sharded,
                parts_to_save=() if state_store.sharded else (*state_store.parts,),
            )
            self._set_timer()
        with run.changed:
            run.on_stop = self._arrange_stop
            if run.orders and run.orders.stop:
                self._arrange_stop()
        if healed.restored and changed:
            for callback in state_store.reset_callbacks:
                callback()

    def finish(self) -> None:
        run, agent, orders = self._run, self._run.agent, self._run.orders
        run.confirm()
        if self._checkpoints:
            run.check()
            if self._progressed or self._checkpoints.lacks(self._state_store.commits):
                self._checkpoints.save_now(run, self._state_store, has_begun=False)
        if agent and orders:
            finishes = agent.status.finishes + 1
            agent.update_status(phase=WorkerPhase.FINISHED, finishes=finishes)
            agent.wait_for(lambda: orders.releases >= finishes or orders.stop or orders.ended)
            if orders.releases < finishes:
                run.check()
                self._stop(is_saved=True, has_begun=False)

    def close(self) -> None:
        run = self._run
        with run.changed:
            run.on_stop = lambda: None
        self._state_store.commit = None
        for meeting in self._meetings.values():
            meeting.call_off()

    def _commit(self) -> None:
        run, state_store = self._run, self._state_store
        run.confirm()
        run.check()
        with run.changed:
            state_store.commits += 1
        state_store.capture()
        heartbeat.beat(is_first=not self._progressed)
        if not self._progressed:
            self._progressed = True
            run.update_status(progressed=True)
        has_begun = False
        if checkpoints := self._checkpoints:
            checkpoints.raise_if_failed()
            on_time = self._meets("timer")
            if has_begun := on_time or checkpoints.is_due(state_store.commits):
                checkpoints.save(run, state_store)
            if on_time:
                checkpoints.restart_clock()
                self._set_timer()
        if self._meets("stop"):
            self._stop(is_saved=False, has_begun=has_begun)

    def _meets(self, purpose: str) -> bool:
        meeting = self._meetings.get(purpose)
        met = meeting is not None and meeting.is_at(self._state_store.commits, lambda: self._run.has_ended)
        self._run.check()
        return met

    def _arrange(self, purpose: str, key: str, after: float = 0.0) -> None:
        store = dist.PrefixStore(f"reconvene/{self._token}/{key}", c10d._get_default_store())
        self._meetings[purpose] = StepAgreement(
            store, dist.get_world_size(), lambda: self._state_store.commits, self._run.changed, after=after
        )

    def _arrange_stop(self) -> None:
        if "stop" not in self._meetings:
            self._arrange("stop", "stop")

    def _set_timer(self) -> None:
        if self._checkpoints and (seconds := self._checkpoints.seconds_left) is not None:
            self._timed_saves += 1
            self._arrange("timer", f"timer {self._timed_saves}", seconds)

    def _stop(self, *, is_saved: bool, has_begun: bool) -> None:
        """Every rank is here, and stays until the generation ends."""
        agent, orders = self._run.agent, self._run.orders
        assert agent and orders
        agent.update_status(phase=WorkerPhase.STOPPED)
        agent.wait_for(lambda: orders.save or orders.ended)
        self._run.check()
        if self._checkpoints and not is_saved:
            self._checkpoints.save_now(self._run, self._state_store, has_begun=has_begun)
        for callback in self._state_store.stop_callbacks:
            callback()
        agent.update_status(
            phase=WorkerPhase.SAVED,
            has_checkpoint=bool(self._checkpoints or self._state_store.stop_callbacks),
        )
        agent.wait_for(lambda: orders.ended)
        raise Interrupted
