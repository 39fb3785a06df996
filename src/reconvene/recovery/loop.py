"""`rc.elastic`, which heals the state and enters the script's function again in each generation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from reconvene.diagnosis import classify
from reconvene.ipc.worker_protocol import WorkerPhase
from reconvene.recovery import flat_values, healing, interruption
from reconvene.recovery.errors import Aborted, Interrupted, RecoveryError
from reconvene.recovery.runtime import Runtime, current
from reconvene.recovery.state import State, StateStore
from reconvene.recovery.step_agreement import StepAgreement
from reconvene.worker import heartbeat

P = ParamSpec("P")
R = TypeVar("R")


def elastic(function: Callable[Concatenate[State, P], R]) -> Callable[Concatenate[State, P], R]:
    """Makes a function run on every rank, and again from the last commit whenever the workers change.

    Args:
        function: Its first argument is an `rc.State`, from which it takes its position in the training.

    Returns:
        A function with the same arguments and result, which returns once every rank has finished it. It
        raises RecoveryError before `rc.init`, and inside another elastic function.

    Raises:
        TypeError: The function is a generator or a coroutine.
    """
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError("@rc.elastic needs a plain function, not a generator or a coroutine")

    @functools.wraps(function)
    def run_until_finished(state: State, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if not isinstance(state, State):
            raise TypeError(f"the first argument of {function.__name__}() must be an rc.State")
        runtime, state_store = current(), state._state_store  # noqa: SLF001
        with _entered(runtime, state_store, getattr(function, "__code__", function)) as is_current:
            while True:
                with runtime.surviving():
                    if runtime.agent and (runtime.orders is None or runtime.has_ended):
                        runtime.join_next()
                    with contextlib.closing(Attempt(runtime, state_store)) as attempt:
                        attempt.begin(is_current)
                        result = interruption.call(function, state, *arguments, **keywords)
                        attempt.finish()
                        return result
                is_current, result = False, None

    return run_until_finished


@contextlib.contextmanager
def _entered(runtime: Runtime, state_store: StateStore, code: object) -> Iterator[bool]:
    """Yields whether the state has been in an elastic function before, and is committed as it is now."""
    if runtime.in_function:
        raise RecoveryError("an elastic function cannot call another")
    partitions = [state_store.main, *state_store.of_sets.values()]
    has_entered = bool(state_store.parts)
    _confirm_before_entry(runtime)
    if has_entered:
        state_store.capture(depth=1)
    else:
        state_store.number, runtime.states = runtime.states, runtime.states + 1
        values = (value for partition in partitions for value in partition.flatten().values())
        state_store.sharded = any(flat_values.is_sharded(each) for value in values for each in value.tensors)
    # A new worker runs the script from the top, so the first elastic call is the only one that it can join.
    runtime.first_call = runtime.first_call or (code, state_store)
    can_heal = runtime.first_call == (code, state_store) and not state_store.sharded
    runtime.in_function, runtime.exit_handler.is_failing = True, False
    phase = WorkerPhase.INSIDE if runtime.orders and not runtime.has_ended else WorkerPhase.OUTSIDE
    runtime.update_status(can_heal=can_heal, raised=False, has_returned=False, phase=phase)
    for partition in partitions:
        partition.sealed = True
    try:
        with contextlib.ExitStack() as saving:
            if state_store.checkpoints:
                from reconvene.recovery.checkpoint.last_save import LastSave  # Slow to load.

                saving.enter_context(LastSave(runtime, state_store, state_store.checkpoints).watching())
            try:
                yield has_entered
            except BaseException as error:
                runtime.exit_handler.is_failing = isinstance(error, SystemExit) and bool(error.code)
                runtime.update_status(raised=True)
                raise
        runtime.update_status(has_returned=not state_store.checkpoints, folder_is_finished=True)
    finally:
        for partition in partitions:
            partition.sealed = False
        runtime.in_function = False
        runtime.update_status(phase=WorkerPhase.OUTSIDE, can_heal=True)


def _confirm_before_entry(runtime: Runtime) -> None:
    """Raises if the state may hold the output of an aborted collective, since entering commits it."""
    runtime.require_nccl_recovery()
    if runtime.communicators and runtime.communicators.have_unconfirmed_work:
        try:
            runtime.confirm()
        except Interrupted:
            raise Aborted(classify.ABORTED) from None


class Attempt:
    """One entry of the elastic function, with its commits, its timed saves and its stop."""

    def __init__(self, runtime: Runtime, state_store: StateStore) -> None:
        self._runtime = runtime
        self._state_store = state_store
        self._checkpoints = state_store.checkpoints
        self._token = ""
        self._stop_agreement: StepAgreement | None = None
        self._timer_agreement: StepAgreement | None = None
        self._timed_saves = 0
        self._progressed = False

    def begin(self, is_current: bool) -> None:
        """Brings all ranks to one commit. A state that `is_current` is committed as it is now."""
        runtime, state_store = self._runtime, self._state_store
        changed = runtime.generation != state_store.generation
        healed = healing.heal(runtime, state_store, is_current=is_current)
        self._token = healed.token
        state_store.generation, state_store.commit = runtime.generation, self._commit
        heartbeat.note_commit(runtime.generation, state_store.number, state_store.commits)
        if self._checkpoints:
            runtime.update_status(
                saves_at_stop=state_store.sharded,
                parts_to_save=() if state_store.sharded else (*state_store.parts,),
            )
            self._set_timer()
        runtime.watch_for_stop(self._agree_on_stop)
        if healed.restored and changed:
            for callback in state_store.reset_callbacks:
                callback()

    def finish(self) -> None:
        """Saves the last commit, and waits until every rank has finished."""
        runtime = self._runtime
        runtime.confirm()
        if self._checkpoints:
            runtime.check()
            if self._progressed or self._checkpoints.lacks(self._state_store.commits):
                self._checkpoints.save_now(runtime, self._state_store, has_begun=False)
        if runtime.agent and runtime.orders and not runtime.agent.finish():
            runtime.check()
            self._stop(is_saved=True, has_begun=False)

    def close(self) -> None:
        """Makes `state.commit` do nothing again, and cancels the agreements."""
        self._runtime.watch_for_stop(None)
        self._state_store.commit = None
        for agreement in filter(None, (self._timer_agreement, self._stop_agreement)):
            agreement.cancel()

    def _commit(self) -> None:
        runtime, state_store = self._runtime, self._state_store
        runtime.confirm()
        runtime.check()
        with runtime.changed:
            state_store.commits += 1
        state_store.capture()
        heartbeat.beat(is_first=not self._progressed)
        if not self._progressed:
            self._progressed = True
            runtime.update_status(progressed=True)
        has_begun = False
        if checkpoints := self._checkpoints:
            checkpoints.raise_if_failed()
            on_time = self._is_at(self._timer_agreement)
            has_begun = on_time or checkpoints.is_due(state_store.commits)
            if has_begun:
                checkpoints.save(runtime, state_store)
            if on_time:
                checkpoints.restart_clock()
                self._set_timer()
        if self._is_at(self._stop_agreement):
            self._stop(is_saved=False, has_begun=has_begun)

    def _is_at(self, agreement: StepAgreement | None) -> bool:
        is_at = agreement and agreement.is_at(self._state_store.commits, lambda: self._runtime.has_ended)
        self._runtime.check()
        return bool(is_at)

    def _agree(self, purpose: str, after: float = 0.0) -> StepAgreement:
        name = f"{self._token}/{purpose}"
        return StepAgreement(name, lambda: self._state_store.commits, self._runtime.changed, after=after)

    def _agree_on_stop(self) -> None:
        self._stop_agreement = self._stop_agreement or self._agree("stop")

    def _set_timer(self) -> None:
        if self._checkpoints and (seconds := self._checkpoints.seconds_left) is not None:
            self._timed_saves += 1
            self._timer_agreement = self._agree(f"timer {self._timed_saves}", seconds)

    def _stop(self, *, is_saved: bool, has_begun: bool) -> None:
        """Saves at the commit where every rank has stopped, and stays there until the generation ends."""
        agent, state_store = self._runtime.agent, self._state_store
        assert agent
        agent.stop_at_commit()
        self._runtime.check()
        if self._checkpoints and not is_saved:
            self._checkpoints.save_now(self._runtime, state_store, has_begun=has_begun)
        for callback in state_store.stop_callbacks:
            callback()
        agent.report_saved(has_checkpoint=bool(self._checkpoints or state_store.stop_callbacks))
        agent.wait_for_end()
        raise Interrupted
