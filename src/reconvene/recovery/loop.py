"""`rc.elastic`, which heals the state and enters the script's function again in each generation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import torch.distributed as dist

from reconvene.console import say
from reconvene.diagnosis import classify
from reconvene.ipc.worker_protocol import WorkerPhase
from reconvene.recovery import healing, interruption, prepared, random_states
from reconvene.recovery.committing import Committer
from reconvene.recovery.data.loader import take_back_peeks
from reconvene.recovery.departure import DepartureWatch
from reconvene.recovery.errors import Aborted, Interrupted, RecoveryError
from reconvene.recovery.memory import worker_memory
from reconvene.recovery.memory.headers import Version
from reconvene.recovery.pickles import signing
from reconvene.recovery.runtime import Runtime, current
from reconvene.recovery.state import State
from reconvene.recovery.state_store import StateStore
from reconvene.recovery.step_agreement import StepAgreement
from reconvene.worker import heartbeat, work

if TYPE_CHECKING:  # They are slow to load.
    from reconvene.recovery.checkpoint.checkpoints import Checkpoints
    from reconvene.recovery.checkpoint.last_save import LastSave

P = ParamSpec("P")
R = TypeVar("R")

_abandoned: "list[LastSave]" = []  # That of an elastic function which has raised, until the next entry.


def elastic(function: Callable[Concatenate[State, P], R]) -> Callable[Concatenate[State, P], R]:
    """Makes a function run on every rank, and again from the last commit whenever the workers change.

    Each time, the function starts from its first line, with the same arguments. So it must take its position
    in the training from the state, and create `DistributedDataParallel` and any new process group itself.

    Args:
        function: A function whose first argument is an `rc.State`.

    Returns:
        A function with the same arguments and result, which returns once every rank has finished it.

    Raises:
        TypeError: The function is a generator or a coroutine.
        RecoveryError: It is called before `rc.init`, or inside another elastic function.
    """
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError("@rc.elastic needs a plain function, not a generator or a coroutine")
    # Run with `-m`, a package's module is called `__main__`.
    home = getattr(inspect.unwrap(function), "__globals__", {})
    signing.count_as_own(home.get("__package__") or home.get("__name__", ""))

    @functools.wraps(function)
    def run_until_finished(state: State, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if not isinstance(state, State):
            raise TypeError(f"the first argument of {function.__name__}() must be an rc.State")
        runtime, state_store = current(), state._state_store  # noqa: SLF001
        code = getattr(function, "__code__", function)
        with entered(runtime, state_store, code) as last_save:
            while True:
                with runtime.surviving():
                    if runtime.agent and (runtime.orders is None or runtime.has_ended):
                        runtime.join_next()
                    with contextlib.closing(Attempt(runtime, state_store, last_save, code)) as attempt:
                        attempt.begin()
                        with attempt.departure.watching():
                            result = interruption.call(function, state, *arguments, **keywords)
                        with attempt.departure.waiting_at_end():
                            attempt.finish()
                        return result
                result = None

    return run_until_finished


@contextlib.contextmanager
def entered(runtime: Runtime, state_store: StateStore, code: object) -> Iterator["LastSave | None"]:
    """Seals the state for the length of one call, and keeps the agent up to date."""
    if runtime.in_function:
        raise RecoveryError("an elastic function cannot call another")
    partitions = [state_store.main, *state_store.of_sets.values()]
    _confirm_before_entry(runtime)
    if _abandoned and (abandoned := _abandoned.pop()).state is not state_store:
        abandoned.make_way()
    state_store.is_current = bool(state_store.generation)
    take_back_peeks()
    prepared.forget_accumulation()
    if not state_store.parts:
        state_store.number, runtime.states = runtime.states, runtime.states + 1
        if not state_store.private_files:
            for name, generator in random_states.values().items():
                state_store.main.put(name, generator)
        for partition in partitions:
            partition.check()
    # A new worker runs the script from the top, so the first elastic call is the only one that it can join.
    runtime.first_call = runtime.first_call or (code, state_store)
    state_store.is_resumable = runtime.first_call == (code, state_store)
    holds_groups = prepared.is_in_use() or any(partition.holds_groups() for partition in partitions)
    can_heal = state_store.is_resumable and not holds_groups
    runtime.in_function, runtime.exit_handler.is_failing = True, False
    phase = WorkerPhase.INSIDE if runtime.orders and not runtime.has_ended else WorkerPhase.OUTSIDE
    runtime.update_status(can_heal=can_heal, raised=False, has_returned=False, departure=None, phase=phase)
    for partition in partitions:
        partition.sealed = True
    try:
        with contextlib.ExitStack() as saving:
            last_save = None
            if state_store.checkpoints:
                from reconvene.recovery.checkpoint.last_save import LastSave  # Slow to load.

                last_save = LastSave(runtime, state_store, state_store.checkpoints)
                saving.enter_context(last_save.watching())
            try:
                yield last_save
            except BaseException as error:
                _abandoned[:] = [last_save] if last_save and last_save.has_saver else []
                runtime.exit_handler.is_failing = isinstance(error, SystemExit) and bool(error.code)
                runtime.update_status(raised=True)
                raise
        state_store.require_size(0)
        runtime.update_status(
            has_returned=not state_store.has_checkpoints,
            folder_is_finished=True,
            holds_commits=False,
            departure=None,
        )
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

    def __init__(
        self, runtime: Runtime, state_store: StateStore, last_save: "LastSave | None", code: object
    ) -> None:
        self.departure = DepartureWatch(runtime, state_store, code)
        self._runtime = runtime
        self._last_save = last_save
        self._state_store = state_store
        self._checkpoints = state_store.checkpoints
        self._token = ""
        self._committer: Committer | None = None
        self._stop_agreement: StepAgreement | None = None
        self._timer_agreement: StepAgreement | None = None
        self._repeat_agreements: list[StepAgreement] = []
        self._timed_saves = 0
        self._progressed = False

    def begin(self) -> None:
        """Restores one commit on all ranks, and lets the script commit from there."""
        runtime, state_store = self._runtime, self._state_store
        changed = runtime.generation != state_store.generation
        memory = worker_memory.of(runtime)
        node = state_store.private_files or memory.files
        healed = healing.heal(runtime, state_store, node)
        memory.end_mirroring()
        self._token = healed.token
        if self._last_save:
            self._last_save.prepare(node, healed.stable or Version(runtime.generation, healed.serial + 1, 0))
        self._committer = Committer(runtime, state_store, node, healed)
        self._committer.begin(memory)
        folder = self._checkpoints.ownership.url if self._checkpoints else state_store.frameworks_folder
        work.enter(runtime.generation, folder or str(state_store.number), state_store.step)
        state_store.generation, state_store.commit = runtime.generation, self._commit
        state_store.size_at_entry = state_store.world_size
        state_store.is_current = state_store.is_fresh = False
        keeps_commits = state_store.keeps_commits
        runtime.update_status(
            can_heal=bool(runtime.agent and runtime.agent.status.can_heal and not healed.is_uneven),
            holds_commits=keeps_commits and node.is_shared and state_store.is_resumable,
            must_stay=False,
            saves_at_stop=state_store.is_frameworks
            or bool(self._last_save and not (keeps_commits and self._last_save.has_saver)),
        )
        if self._checkpoints:
            self._checkpoints.on_diverged = self._agree_on_repeat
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
                with work.saving():
                    self._save_now(self._checkpoints, has_begun=False)
        if runtime.agent and runtime.orders and not runtime.agent.finish():
            runtime.check()
            self._stop(is_saved=True, has_begun=False)
        assert self._committer
        self._committer.end_training()

    def close(self) -> None:
        """Makes `state.commit` do nothing again, and cancels the agreements."""
        self._runtime.watch_for_stop(None)
        self._state_store.commit = None
        for agreement in filter(
            None, (self._timer_agreement, self._stop_agreement, *self._repeat_agreements)
        ):
            agreement.cancel()
        if self._committer:
            self._committer.close()

    def _commit(self) -> None:
        runtime, state_store = self._runtime, self._state_store
        runtime.confirm()
        runtime.check()
        with runtime.changed:
            state_store.commits += 1
        assert self._committer
        self._committer.commit()
        self.departure.note_frame()
        heartbeat.beat(is_first=not self._progressed)
        work.note_commit(state_store.step)
        if not self._progressed:
            self._progressed = True
            runtime.update_status(progressed=True)
        has_begun = False
        if checkpoints := self._checkpoints:
            checkpoints.raise_if_failed()
            on_time = self._is_at(self._timer_agreement)
            is_repeat = any(map(self._is_at, self._repeat_agreements))
            has_begun = on_time or is_repeat or checkpoints.is_due(state_store.commits)
            if has_begun:
                with work.saving():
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

    def _agree_on_repeat(self, commit: int) -> None:
        if self._state_store.commit == self._commit:  # Otherwise no one would cancel it.
            self._repeat_agreements.append(self._agree(f"repeat {commit}"))

    def _set_timer(self) -> None:
        if self._checkpoints and (seconds := self._checkpoints.seconds_left) is not None:
            self._timed_saves += 1
            self._timer_agreement = self._agree(f"timer {self._timed_saves}", seconds)

    def _stop(self, *, is_saved: bool, has_begun: bool) -> None:
        """Saves at the commit where every rank has stopped, and stays there until the generation ends."""
        agent, state_store = self._runtime.agent, self._state_store
        assert agent and self._committer
        work.note_stop()
        is_leaving = agent.is_node_leaving
        self._committer.hand_over(is_leaving)
        agent.update_status(
            must_stay=state_store.is_per_rank and state_store.keeps_commits and not is_leaving
        )
        agent.stop_at_commit()
        self._runtime.check()
        with work.saving():
            is_saved = bool(self._checkpoints) and (is_saved or self._save_at_stop(has_begun=has_begun))
            for callback in state_store.stop_callbacks:
                callback()
        agent.report_saved(has_checkpoint=is_saved or bool(state_store.stop_callbacks))
        agent.wait_for_end()
        raise Interrupted

    def _save_now(self, checkpoints: "Checkpoints", *, has_begun: bool) -> None:
        checkpoints.save_now(self._runtime, self._state_store, has_begun=has_begun)
        if dist.get_rank() == 0:
            say(f"saved commit {self._state_store.commits} in {checkpoints.reporter.saves.folder}")

    def _save_at_stop(self, *, has_begun: bool) -> bool:
        """Saves the commit at which all ranks have stopped, and returns whether that has worked."""
        runtime, agent, checkpoints = self._runtime, self._runtime.agent, self._checkpoints
        assert agent and checkpoints
        if any(runtime.gather(agent.is_node_leaving or not agent.status.holds_commits)):
            self._save_now(checkpoints, has_begun=has_begun)
            return True
        # The job only grows, and its new workers go on from memory, so storage that fails must not stop it.
        return checkpoints.try_to_save(runtime, self._state_store, has_begun=has_begun)
