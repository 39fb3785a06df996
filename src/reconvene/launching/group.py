"""Runs a function on one group: the barriers, the deadlines, and further tries at forming it."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import signal
from collections.abc import Mapping
from typing import Any

from reconvene import log
from reconvene._compat.torch import releases
from reconvene.console import STDERR, STDOUT
from reconvene.launching import failure_report, stacks
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError
from reconvene.launching.fault_injector import FaultInjector
from reconvene.launching.job import RANK_COMMAND, JobHandle, start_job
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import Payload, RankHooks, RankOptions, Work
from reconvene.launching.rank_handle import RankHandle
from reconvene.launching.rank_protocol import RankPhase, now
from reconvene.membership.model import JobPolicy
from reconvene.spec import JobSpec, Streams

FORMATION_TRIES = 3
FORMATION_DEADLINE = 60.0
# The least time for imports and fixtures, where the function itself has a timeout.
SET_UP_DEADLINE = 300.0
# After a failure, the other ranks have this long to show what it does to them.
AFTERMATH = 1.0
DUMP_DEADLINE = 5.0
GRACE = 3.0

logger = log.get_logger(__name__)


def run(
    work: Work,
    options: GroupOptions,
    hooks: RankHooks,
    console: CallerConsole,
    variables: Mapping[str, str],
    prefix_output: bool = False,
    while_packing: contextlib.AbstractContextManager[object] | None = None,
) -> list[Any]:
    """Runs the work on a new group, and returns the results by rank. Raises what `rc.launch` does.

    With `prefix_output`, each line of output starts with `[rank0]:` or the like.
    """
    __tracebackhide__ = True
    if not callable(work.function):
        raise TypeError(f"the first argument is the function to run, not {work.function!r}")
    if options.init and not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError("a group needs torch, which is not installed", name="torch")
    releases.require_supported(ImportError)
    restarts = options.max_restarts > 0
    policy = JobPolicy(max_restarts=options.max_restarts, max_backoff=0, ends_at_first_failure=restarts)
    spec = JobSpec(
        RANK_COMMAND, str(options.nproc), policy=policy, log_dir=os.devnull, shutdown_timeout=GRACE
    )
    if prefix_output:
        spec = dataclasses.replace(spec, role="rank", tee=Streams(STDOUT | STDERR))
    rank_options = RankOptions(options.init, options.backend, may_restart=restarts)
    with while_packing or contextlib.nullcontext():
        payload = Payload(work, rank_options, hooks, options.faults)
    tries = 0
    with contextlib.closing(payload):
        while True:
            tries += 1
            with start_job(spec, variables, payload, console) as job:
                supervisor = GroupSupervisor(job, options)
                if not (error := supervisor.run()):
                    return [rank.open_result() for rank in job.ranks]
                if supervisor.failed_in is RankPhase.LOADING:
                    work.check_picklable()
                if supervisor.failed_in is not RankPhase.FORMING:
                    raise failure_report.as_raised(error, job.ranks)
            if tries == FORMATION_TRIES:
                error.args = (f"the group did not form in {tries} tries. In the last, {error}",)
                raise error
            headline = str(error).partition("\n")[0]
            console.retried(f"the group did not form in try {tries} of {FORMATION_TRIES}: {headline}")


class GroupSupervisor:
    """Follows one try to its end: it opens the barriers, keeps the deadlines, and stops a failed job."""

    def __init__(self, job: JobHandle, options: GroupOptions) -> None:
        self.failed_in: RankPhase | None = None
        """The phase of a failure that came before the function began."""
        self._job = job
        self._options = options
        self._agent_restarts = job.spec.policy.ends_at_first_failure
        self._injector = FaultInjector(options.faults)
        self._started = now()
        self._loaded: float | None = None
        self._began: float | None = None

    def run(self) -> GroupError | None:
        """Follows the job to its end, and returns its error, if any."""
        job = self._job
        job.run_until(lambda: self._has_failed() or now() >= self._deadline()[0], act=self._act)
        if job.outcome:
            return self._error()
        if not self._has_failed():
            return self._time_out()
        logger.info("a rank has failed, and the others have %g s to end", AFTERMATH)
        job.stop(after=AFTERMATH)
        job.run_until(act=self._let_leave, timeout=AFTERMATH)
        self._finish()
        return self._error()

    def _finish(self) -> None:
        self._injector.kill_frozen()
        self._job.run_until()  # The agent has the deadlines for this.

    def _error(self) -> GroupError | None:
        job, outcome = self._job, self._job.outcome
        assert outcome
        if job.has_launcher_failed:
            self.failed_in = RankPhase.FORMING if self._began is None else None
            return GroupError(str(outcome.reason))
        # Without restarts, the agent also fails a job for the ranks that a fault was meant to kill.
        has_failed = outcome.status and (self._agent_restarts or not outcome.cause)
        if has_failed or any(rank.has_failed and not self._was_killed_by_fault(rank) for rank in job.ranks):
            error = failure_report.of_failure(job)
            if self._began is None and error.rank is not None:
                cause = next(rank for rank in job.ranks if rank.number == error.rank)
                if not (cause.phase is RankPhase.FORMING and cause.raised and cause.raised.is_mistake):
                    self.failed_in = cause.phase
            return error
        if missed := self._injector.pending.values():
            return GroupError(f"the function ended before {' and '.join(map(str, missed))}")
        return None

    def _has_failed(self) -> bool:
        """Tells whether a rank has failed in a way for which the caller, not the agent, must end the job."""
        # A bad exit counts once the agent has described it, which a stop could cut short.
        known = (rank for rank in self._job.ranks if rank.failure or rank.raised or not rank.exit_code)
        failed = [rank for rank in known if rank.has_failed]
        if self._began is None:
            return bool(failed)
        if self._agent_restarts:  # It would restart after a skip, and take an exit with 0 for a success.
            return any(
                rank.has_skipped or (rank.exit_code == 0 and not rank.injected_fault) for rank in failed
            )
        return not all(self._was_killed_by_fault(rank) or self._follows_skip(rank) for rank in failed)

    def _was_killed_by_fault(self, rank: RankHandle) -> bool:
        """Tells whether a fault has struck the rank, and the group goes on without it."""
        return rank.is_fault_victim and not self._agent_restarts

    def _follows_skip(self, rank: RankHandle) -> bool:
        """Tells whether a skip has ended the rank. The others run on then, as one of them may yet fail."""
        return rank.has_skipped or (rank.has_lost_peer and any(each.has_skipped for each in self._job.ranks))

    def _act(self) -> float:
        """Opens barriers and injects faults. Returns the seconds until the next fault or deadline."""
        self._open_barriers()
        wake_at, _ = self._deadline()
        if self._began is not None:
            wake_at = min(wake_at, self._began + self._injector.act(self._job.ranks, now() - self._began))
            self._open_barriers()
        return wake_at - now()

    def _open_barriers(self) -> None:
        ranks, everyone = self._job.ranks, self._options.nproc
        if self._loaded is None and sum(rank.phase >= RankPhase.FORMING for rank in ranks) == everyone:
            self._loaded = now()
        if self._began is None and sum(rank.phase is RankPhase.READY for rank in ranks) == everyone:
            self._began = now()
        if self._began is not None:
            for rank in ranks:
                rank.let_begin(self._injector.planned_for(rank))
        if sum(map(self._is_through, ranks)) == everyone:
            self._let_leave()
            self._injector.kill_frozen()

    def _is_through(self, rank: RankHandle) -> bool:
        """Tells whether the barrier after the function need not wait for the rank any longer."""
        if self._follows_skip(rank):
            return True
        if self._was_killed_by_fault(rank):
            is_frozen = rank.injected_fault is not None and rank.injected_fault.signal == signal.SIGSTOP
            return rank.phase >= RankPhase.RETURNED or not rank.is_alive or is_frozen
        return rank.phase is RankPhase.LEAVING or (rank.phase is RankPhase.RETURNED and rank.is_alive)

    def _let_leave(self) -> None:
        for rank in self._job.ranks:
            rank.let_leave()

    def _is_forming(self) -> bool:
        is_under_way = self._loaded is not None and self._began is None
        return is_under_way and any(rank.phase is RankPhase.FORMING for rank in self._job.ranks)

    def _deadline(self) -> tuple[float, str]:
        """Returns the deadline that holds now, and the headline for missing it."""
        timeout = self._options.timeout
        if self._began is not None:
            return self._began + (timeout or math.inf), f"timed out after {timeout or 0:g} s"
        if self._loaded is not None and self._is_forming():
            return self._loaded + FORMATION_DEADLINE, f"forming took more than {FORMATION_DEADLINE:g} s"
        limit = max(timeout, SET_UP_DEADLINE) if timeout else math.inf
        return self._started + limit, f"imports and set-up took more than {limit:g} s"

    def _time_out(self) -> GroupError:
        """Has each rank write its stack and die. All are paused first, so that none sees another's end."""
        job, (_, headline) = self._job, self._deadline()
        logger.info("%s", headline)
        if self._is_forming():
            self.failed_in = RankPhase.FORMING
        job.stop(after=DUMP_DEADLINE)
        living = [rank for rank in job.ranks if rank.is_alive]
        for rank in living:
            rank.signal(signal.SIGSTOP)
        for rank in living:
            rank.signal_main_thread(stacks.SIGNAL)
        for rank in living:
            rank.signal(signal.SIGCONT)
        job.run_until(timeout=DUMP_DEADLINE)
        self._finish()
        return failure_report.of_timeout(headline, job.ranks, living)
