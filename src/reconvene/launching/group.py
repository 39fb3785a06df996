"""Runs a function on one group: the barriers, the deadlines, and further tries at forming it."""

import contextlib
import importlib.util
import math
import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from reconvene._compat.torch import releases
from reconvene.errors import LAUNCHER_FAILED
from reconvene.launching import daemon_pool, failure_report, stacks
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError
from reconvene.launching.fault_injector import FaultInjector
from reconvene.launching.job import RANK_SCRIPT, Job, RankHandle
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import InitOptions, Payload, RankHooks, Work
from reconvene.launching.rank_protocol import RankPhase, now

FORMATION_TRIES = 3
FORMATION_DEADLINE = 60.0
# For imports and fixtures, where the function itself has a timeout.
SET_UP_DEADLINE = 300.0
# After a failure, for the other ranks to show what it does to them.
AFTERMATH = 1.0
DUMP_DEADLINE = 5.0
GRACE = 3.0


def run(
    work: Work,
    options: GroupOptions,
    stage: RankHooks,
    console: CallerConsole,
    variables: Mapping[str, str],
    flags: Sequence[str] = (),
    while_packing: contextlib.AbstractContextManager[object] | None = None,
) -> list[Any]:
    """The results by rank. `console.retried` hears of each formation that is tried again."""
    __tracebackhide__ = True
    if not callable(work.function):
        raise TypeError(f"the first argument is the function to run, not {work.function!r}")
    if options.init and not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError("a group needs torch, which is not installed", name="torch")
    releases.require_supported(ImportError)
    manner = InitOptions(options.init, options.backend, is_judged=options.max_restarts > 0)
    argv = [
        f"--nproc-per-node={options.nproc}",
        f"--max-restarts={options.max_restarts}",
        "--max-backoff=0",
        f"--log-dir={os.devnull}",
        *flags,
        RANK_SCRIPT,
    ]
    tries = 0
    with while_packing or contextlib.nullcontext():
        payload = Payload(work, manner, stage, options.faults)
    with contextlib.closing(payload):
        while True:
            tries += 1
            with contextlib.ExitStack() as cleanup:
                with daemon_pool.borrowed(console) as resident:
                    job = cleanup.enter_context(contextlib.closing(Job(resident, console, payload)))
                    job.start(argv, variables, grace=GRACE, excuse=not manner.is_judged)
                    group = Group(job, options)
                    group.oversee()
                if job.refusal:
                    raise ValueError(job.refusal)
                if not (error := group.error()):
                    return [rank.open_result() for rank in group.ranks]
                if group.failed_in is RankPhase.LOADING:
                    work.refuse_flaws()
                if group.failed_in is not RankPhase.FORMING:
                    raise failure_report.as_raised(error, group.ranks)
                if tries == FORMATION_TRIES:
                    error.args = (f"the group did not form in {tries} tries. In the last, {error}",)
                    raise error
                headline = str(error).partition("\n")[0]
                console.retried(f"the group did not form in try {tries} of {FORMATION_TRIES}: {headline}")


class Group:
    def __init__(self, job: Job, options: GroupOptions) -> None:
        self.failed_in: RankPhase | None = None
        self._job = job
        self._options = options
        self._striker = FaultInjector(options.faults)
        self._started = now()
        self._loaded: float | None = None
        self._began: float | None = None
        self._overdue = ""
        self._is_troubled = False

    @property
    def ranks(self) -> list[RankHandle]:
        return [rank for _, rank in sorted(self._job.ranks.items())]

    def oversee(self) -> None:
        job = self._job
        while not (self._has_ended() or self._sees_trouble()):
            self._open_barriers()
            deadline, what = self._deadline()
            if now() >= deadline:
                self._overdue = what
                self._dump_stacks()
                break
            if self._began is not None:
                deadline = min(deadline, self._began + self._striker.act(self.ranks, now() - self._began))
                self._open_barriers()
            job.step(deadline - now())
        if self._is_troubled:
            job.excuse()
            self._await_exits(AFTERMATH)
        if not self._has_ended():
            job.stop()
            self._striker.kill_frozen()
        while not self._has_ended():  # The agent has its deadlines for this.
            job.step(None)

    def error(self) -> GroupError | None:
        outcome = self._job.outcome
        assert outcome
        if self._overdue:
            return failure_report.of_timeout(self._overdue, self.ranks, self._striker.struck)
        if outcome.status == LAUNCHER_FAILED:
            self.failed_in = RankPhase.FORMING if self._began is None else None
            return GroupError(str(outcome.reason))
        if self._is_troubled or outcome.status or any(map(self._has_failed, self.ranks)):
            error = failure_report.of_failure(self.ranks, outcome, self._striker.struck, self._options.nproc)
            if self._began is None and error.rank is not None:
                cause = self._job.ranks[error.rank]
                is_mistake = cause.raised and cause.raised.summary.startswith(
                    ("ValueError", "AssertionError")
                )
                self.failed_in = None if is_mistake and cause.phase is RankPhase.FORMING else cause.phase
            return error
        if missed := self._striker.pending.values():
            return GroupError(f"the function ended before {' and '.join(map(str, missed))}")
        return None

    def _has_ended(self) -> bool:
        return bool(self._job.outcome or self._job.refusal)

    def _has_failed(self, rank: RankHandle) -> bool:
        if rank in self._striker.struck and not self._options.max_restarts:
            return failure_report.fate_of(rank, self._striker.struck) is not failure_report.Fate.STRUCK
        return bool(rank.raised or (not rank.is_alive and (rank.exit_code or not rank.result)))

    def _has_bowed_out(self, rank: RankHandle) -> bool:
        """After a skip the other ranks run on, since one of them may yet fail."""
        if self._began is None or self._options.max_restarts or not rank.raised:
            return False
        return rank.has_skipped or (
            rank.raised.has_lost_peer and any(each.has_skipped for each in self.ranks)
        )

    def _sees_trouble(self) -> bool:
        failed = [rank for rank in self.ranks if self._has_failed(rank) and not self._has_bowed_out(rank)]
        if self._options.max_restarts and self._began is not None:
            # Failures are the agent's to judge, but it would take these for a success, or restart them.
            failed = [
                rank
                for rank in failed
                if (rank.exit_code == 0 and rank not in self._striker.struck) or rank.has_skipped
            ]
        self._is_troubled = bool(failed)
        return self._is_troubled

    def _open_barriers(self) -> None:
        ranks, everyone = self.ranks, self._options.nproc
        if self._loaded is None and sum(rank.phase >= RankPhase.FORMING for rank in ranks) == everyone:
            self._loaded = now()
        if self._began is None and sum(rank.phase is RankPhase.READY for rank in ranks) == everyone:
            self._began = now()
        for rank in ranks:
            if rank.phase is RankPhase.READY and self._began is not None:
                rank.let_pass(RankPhase.RUNNING, faults=self._striker.planned_for(rank))
        if sum(map(self._is_through, ranks)) == everyone:
            self._send_home()
            self._striker.kill_frozen()

    def _is_through(self, rank: RankHandle) -> bool:
        if self._has_bowed_out(rank):
            return True
        if rank in self._striker.struck and not self._options.max_restarts:
            return rank.phase >= RankPhase.RETURNED or not rank.is_alive or self._striker.is_frozen(rank)
        return rank.phase is RankPhase.LEAVING or (rank.phase is RankPhase.RETURNED and rank.is_alive)

    def _send_home(self) -> None:
        for rank in self.ranks:
            if rank.phase in (RankPhase.READY, RankPhase.RETURNED):
                rank.let_pass(RankPhase.LEAVING)

    def _deadline(self) -> tuple[float, str]:
        timeout = self._options.timeout
        if self._began is not None:
            return self._began + (timeout or math.inf), f"timed out after {timeout or 0:g} s"
        if self._loaded is not None and any(rank.phase is RankPhase.FORMING for rank in self.ranks):
            return self._loaded + FORMATION_DEADLINE, f"forming took more than {FORMATION_DEADLINE:g} s"
        limit = max(timeout, SET_UP_DEADLINE) if timeout else math.inf
        return self._started + limit, f"imports and set-up took more than {limit:g} s"

    def _dump_stacks(self) -> None:
        """All are stopped first, so that each is seen as it was before any other ended."""
        if self._loaded is not None and any(rank.phase is RankPhase.FORMING for rank in self.ranks):
            self.failed_in = RankPhase.FORMING if self._began is None else None
        self._job.excuse()
        for rank in self.ranks:
            rank.was_stopped |= rank.is_alive
            rank.signal(signal.SIGSTOP)
        for rank in self.ranks:
            rank.signal_main_thread(stacks.SIGNAL)
        for rank in self.ranks:
            rank.signal(signal.SIGCONT)
        self._await_exits(DUMP_DEADLINE)

    def _await_exits(self, within: float) -> None:
        give_up = now() + within
        while not self._has_ended() and (left := give_up - now()) > 0:
            if not self._overdue:
                self._send_home()
            self._job.step(left)
