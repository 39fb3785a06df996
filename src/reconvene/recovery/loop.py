"""The elastic function: entered again, healed, in each generation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from reconvene.processes import peer_errors, progress
from reconvene.processes.status import Phase
from reconvene.recovery import healing, interruption, records, runtime
from reconvene.recovery.errors import Aborted, Interrupted, RecoveryError
from reconvene.recovery.meeting import Meeting
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state import Holdings, State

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
        run, holdings = runtime.current(), state._holdings
        with _entered(run, holdings, getattr(function, "__code__", function)) as is_current:
            while True:
                with run.surviving():
                    if run.agent and (run.orders is None or run.has_ended):
                        run.join_next()
                    with contextlib.closing(Stint(run, holdings)) as stint:
                        stint.begin(is_current)
                        result = interruption.call(function, state, *arguments, **keywords)
                        stint.finish()
                        return result
                is_current, result = False, None

    return run_until_finished


@contextlib.contextmanager
def _entered(run: Runtime, holdings: Holdings, code: object) -> Iterator[bool]:
    """Yields whether the state has been in an elastic function before, and is committed as it is now."""
    if run.in_function:
        raise RecoveryError("an elastic function cannot call another")
    parts = [holdings.main, *holdings.of_sets.values()]
    been_here = bool(holdings.parts)
    _confirm_before_entry(run)
    if been_here:
        holdings.capture(depth=1)
    else:
        holdings.number, run.states = run.states, run.states + 1
        tensors = (
            tensor for part in parts for record in part.take_apart().values() for tensor in record.tensors
        )
        holdings.sharded = any(map(records.is_sharded, tensors))
    # A new worker runs the script from the top, so the first elastic call is the only one that it can join.
    run.first_call = run.first_call or (code, holdings)
    heals = run.first_call == (code, holdings) and not holdings.sharded
    run.in_function, run.is_failing = True, False
    phase = Phase.INSIDE if run.orders and not run.has_ended else Phase.OUTSIDE
    run.tell(heals=heals, raised=False, has_returned=False, phase=phase)
    for part in parts:
        part.sealed = True
    try:
        with _saved_however_it_ends(run, holdings):
            try:
                yield been_here
            except BaseException as error:
                run.is_failing = isinstance(error, SystemExit) and bool(error.code)
                run.tell(raised=True)
                raise
        run.tell(has_returned=not holdings.checkpoints, folder_is_finished=True)
    finally:
        for part in parts:
            part.sealed = False
        run.in_function = False
        run.tell(phase=Phase.OUTSIDE, heals=True)


def _confirm_before_entry(run: Runtime) -> None:
    """Raises if the state may hold the output of an aborted collective, since entering commits it."""
    run.note_nccl()
    if run.communicators and run.communicators.have_unconfirmed_work:
        try:
            run.confirm()
        except Interrupted:
            raise Aborted(peer_errors.ABORTED) from None


def _saved_however_it_ends(run: Runtime, holdings: Holdings) -> contextlib.AbstractContextManager[None]:
    if not holdings.checkpoints:
        return contextlib.nullcontext()
    from reconvene.recovery.checkpoint.last_save import LastSave  # Slow to load.

    return LastSave(run, holdings, holdings.checkpoints).watching()


class Stint:
    """One entry of the elastic function."""

    def __init__(self, run: Runtime, holdings: Holdings) -> None:
        self._run = run
        self._holdings = holdings
        self._checkpoints = holdings.checkpoints
        self._token = ""
        self._meetings: dict[str, Meeting] = {}
        self._timed_saves = 0
        self._progressed = False

    def begin(self, is_current: bool) -> None:
        run, holdings = self._run, self._holdings
        changed = run.generation != holdings.generation
        healed = healing.heal(run, holdings, is_current=is_current)
        self._token, holdings.generation, holdings.commit = healed.token, run.generation, self._commit
        progress.note_commit(run.generation, holdings.number, holdings.commits)
        if self._checkpoints:
            run.tell(
                saves_at_stop=holdings.sharded, parts_to_save=() if holdings.sharded else (*holdings.parts,)
            )
            self._set_timer()
        with run.changed:
            run.on_stop = self._arrange_stop
            if run.orders and run.orders.stop:
                self._arrange_stop()
        if healed.restored and changed:
            for callback in holdings.reset_callbacks:
                callback()

    def finish(self) -> None:
        run, agent, orders = self._run, self._run.agent, self._run.orders
        run.confirm()
        if self._checkpoints:
            run.check()
            if self._progressed or self._checkpoints.lacks(self._holdings.commits):
                self._checkpoints.save_now(run, self._holdings, has_begun=False)
        if agent and orders:
            finishes = agent.status.finishes + 1
            agent.tell(phase=Phase.FINISHED, finishes=finishes)
            agent.wait_for(lambda: orders.releases >= finishes or orders.stop or orders.ended)
            if orders.releases < finishes:
                run.check()
                self._stop(is_saved=True, has_begun=False)

    def close(self) -> None:
        run = self._run
        with run.changed:
            run.on_stop = lambda: None
        self._holdings.commit = None
        for meeting in self._meetings.values():
            meeting.call_off()

    def _commit(self) -> None:
        run, holdings = self._run, self._holdings
        run.confirm()
        run.check()
        with run.changed:
            holdings.commits += 1
        holdings.capture()
        progress.beat(is_first=not self._progressed)
        if not self._progressed:
            self._progressed = True
            run.tell(progressed=True)
        has_begun = False
        if checkpoints := self._checkpoints:
            checkpoints.raise_if_failed()
            on_time = self._meets("timer")
            if has_begun := on_time or checkpoints.is_due(holdings.commits):
                checkpoints.save(run, holdings)
            if on_time:
                checkpoints.restart_clock()
                self._set_timer()
        if self._meets("stop"):
            self._stop(is_saved=False, has_begun=has_begun)

    def _meets(self, purpose: str) -> bool:
        meeting = self._meetings.get(purpose)
        met = meeting is not None and meeting.is_at(self._holdings.commits, lambda: self._run.has_ended)
        self._run.check()
        return met

    def _arrange(self, purpose: str, key: str, after: float = 0.0) -> None:
        store = dist.PrefixStore(f"reconvene/{self._token}/{key}", c10d._get_default_store())
        self._meetings[purpose] = Meeting(
            store, dist.get_world_size(), lambda: self._holdings.commits, self._run.changed, after=after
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
        agent.tell(phase=Phase.STOPPED)
        agent.wait_for(lambda: orders.save or orders.ended)
        self._run.check()
        if self._checkpoints and not is_saved:
            self._checkpoints.save_now(self._run, self._holdings, has_begun=has_begun)
        for callback in self._holdings.stop_callbacks:
            callback()
        agent.tell(phase=Phase.SAVED, has_checkpoint=bool(self._checkpoints or self._holdings.stop_callbacks))
        agent.wait_for(lambda: orders.ended)
        raise Interrupted
