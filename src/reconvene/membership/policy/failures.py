"""What follows when workers fail or hang.

A cause is chosen by what the failures are, and among equals by the order in which the coordinator heard of
them. No host's clock is compared with another's.
"""

import re
import signal
import zlib
from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.membership.followers import Follower
from reconvene.membership.model import EXCUSED, STORE_RANK, Failure, FailureKind, Outcome
from reconvene.membership.policy import backoff, hang_analysis, mismatches
from reconvene.membership.policy.view import ClusterView
from reconvene.membership.stack_groups import RankActivity, describe
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason
from reconvene.text import count

SETTLE = 3.0  # How long a failure waits to turn out as the consequence of another.
SETTLE_BEFORE_STACKS = 1.0  # After this much of that, the other ranks' stacks are taken.
SETTLE_KILLED = 0.1  # How long a killed worker waits for its agent to follow, as when a host is shut down.
SETTLE_KILLED_IF_FINAL = 1.0
SETTLE_KILLED_ON_ONE_NODE = 0.25  # Only for the report, which should name all that were killed together.
LONGEST_RETRANSMISSION = 120.0  # After an outage, Linux may take so long to try a connection again.
MAX_COINCIDENT = 256
MAX_QUICK_FAILURES = 5  # After so many with no commit between them, a job with no other limit gives up.


def failed_among(view: ClusterView, members: Iterable[Follower]) -> list[Follower]:
    """Returns the nodes on which a worker has failed since the last pause, the earliest first."""
    failed = (each for each in members if each.state.failure and each.state.pause == view.job_state.pause)
    return sorted(failed, key=lambda member: member.failure_seen_at)


def after_failure(view: ClusterView, failed: list[Follower], *, all_exited: bool = False) -> JobState | None:
    """Returns the pause or the end that these nodes' failures lead to, once their cause is clear."""
    job_state, policy = view.job_state, view.policy
    failures = filter(None, (member.state.failure for member in failed))
    cause = min(failures, key=lambda failure: failure.precedence)
    has_fatal_code = cause.status in policy.fatal_exit_codes and cause.attempt != EXCUSED and not cause.alive
    is_fatal = has_fatal_code or cause.is_fatal
    if not is_fatal and _is_part_of_a_drain(view, failed, cause):
        return view.reconfigure(None)
    if view.gone and not (is_fatal and not cause.maybe_consequence and cause.exit_code > 0):
        return view.reconfigure(view.losses())
    uncounted = backoff.note_progress(job_state, view.age)
    if cause.attempt < job_state.restarts and not is_fatal:
        reason = Code.REPLACED(cause.headline) if cause.expendable else Code.SAME_INCIDENT(cause.headline)
        return _pause(view, reason, uncounted, cause)
    is_final = is_fatal or job_state.restarts >= policy.max_restarts
    seen_at, settle = failed[0].failure_seen_at, _settling_time(view, cause, all_exited, is_final)
    is_symptom = cause.kind in (FailureKind.PEER_LOSS, FailureKind.TIMEOUT) and not view.had_outage
    stacks_at = seen_at + min(settle, SETTLE_BEFORE_STACKS)
    # On a terminal, Gloo's abort at unequal sizes is known only as a crash.
    may_be_mismatch = cause.maybe_consequence and cause.kind in (FailureKind.MISMATCH, FailureKind.CRASH)
    is_inspected = is_symptom or (may_be_mismatch and not view.had_outage)
    groups = view.stack_request.poll_or_request(stacks_at) if is_inspected else []
    if not view.clock.reached(seen_at + settle) or groups is None:
        return None
    if cause.maybe_consequence and view.had_outage:
        return _pause(view, Code.AFTER_OUTAGE(cause.headline), uncounted, cause)
    if is_inspected and (mismatch := mismatches.behind(groups, view.stack_request.collectives())):
        cause = replace(mismatch, attempt=cause.attempt)
    elif is_symptom or (is_inspected and any(each.doing is RankActivity.RAISED for each in groups)):
        cause = hang_analysis.cause_of_symptom(cause, groups)
    return _restart_or_end(view, cause, failed, is_fatal)


def after_hang(view: ClusterView, stalled: list[Follower]) -> JobState | None:
    """Returns the pause or the end that a stall on every node leads to, once the stacks have come."""
    seconds = max(member.state.stalled for member in stalled)
    # Workers that have waited for a silent node go on only once their connections have recovered too.
    recovered_at = max(member.in_touch_since for member in stalled) + min(seconds, LONGEST_RETRANSMISSION)
    released_at = view.followers.last_exit(view.job_state.generation) + seconds
    stalled_at = max(view.since, recovered_at, released_at, *(member.stall_seen_at for member in stalled))
    groups = view.stack_request.poll_or_request(stalled_at)
    if groups is None:
        return None
    cause = hang_analysis.cause_of_hang(groups, seconds, view.job_state.restarts)
    if mismatch := mismatches.behind(groups, view.stack_request.collectives()):
        finding, others = Code.HANG(mismatch.how, seconds=seconds), describe(groups)
        cause = replace(
            mismatch, kind=FailureKind.HANG, attempt=cause.attempt, finding=finding, others=others
        )
    return _restart_or_end(view, cause, [], cause.status in view.policy.fatal_exit_codes)


def _restart_or_end(view: ClusterView, cause: Failure, failed: list[Follower], is_fatal: bool) -> JobState:
    job_state, policy = view.job_state, view.policy
    if not is_fatal and _was_on_trial(view, cause.host):
        return _pause(view, cause.headline, backoff.count_failure(job_state, [cause.host], view.age), cause)
    summaries = [follower.state.summary for follower in view.staying.values()]
    can_heal = any(summary.holds_state for summary in summaries)
    is_hopeless = not can_heal or job_state.bookkeeping.quick_failures >= MAX_QUICK_FAILURES
    has_restart = job_state.restarts < policy.max_restarts
    error = _checksum(cause)
    is_same_error = bool(error) and (not job_state.restarts or error == job_state.bookkeeping.last_error)
    if has_restart and not is_fatal and not (policy.fails_without_survivor and is_hopeless):
        progressed = any(summary.progressed for summary in summaries)
        counted = backoff.count_restart(job_state, cause, view.age, can_heal, progressed)
        counted = counted.with_bookkeeping(last_error=error if is_same_error else 0)
        return _pause(view, counted.reason, counted, cause)
    note, restarts = None, count(job_state.restarts, "restart")
    if job_state.restarts:
        note = (
            Code.SAME_EACH_TIME(restarts=restarts)
            if is_same_error
            else Code.AFTER_RESTARTS(restarts=restarts)
        )
    if cause.is_fatal:
        note = Code.RESTART_WOULD_NOT_HELP() if has_restart else note
    elif is_fatal:
        note = Code.FATAL_EXIT_CODE()
    elif can_heal and not policy.max_restarts and _came_from_outside(cause):
        note = Code.COULD_HAVE_RECOVERED()
    others = {rank for member in failed for rank in member.state.failed_ranks} - {cause.rank, STORE_RANK}
    own = [(rank, how) for each in failed for rank, how in each.state.coincident.items() if rank in others]
    size = sum(job_state.workers_of(member.node) for member in view.voters.values())
    reason = Code.WORKER_FAILED(note, failure=cause.headline)
    others -= {rank for rank, _ in own[MAX_COINCIDENT:]}  # Or they would pass for consequences.
    coincident = dict(own[:MAX_COINCIDENT])
    return view.end(Outcome(cause.status, reason, cause, tuple(sorted(others)), coincident, size))


def _checksum(cause: Failure) -> int:
    """Returns the same number for the same error, on whichever rank, or 0 if too little is known of it."""
    if cause.kind is FailureKind.MISMATCH:
        return zlib.crc32(str(cause.how).encode())
    if cause.kind in (FailureKind.RAISED, FailureKind.EXIT) and cause.summary:
        return zlib.crc32(re.sub(r"0x[0-9a-f]+|\b(pid|rank)\W+\d+", "", cause.summary).encode())
    return 0


def _came_from_outside(cause: Failure) -> bool:
    """Tells whether a failure is of a kind that the same steps would not meet again."""
    was_killed = cause.kind is FailureKind.EXIT and cause.exit_code < 0
    return was_killed or cause.kind is FailureKind.PEER_LOSS or cause.how.has(Code.FROZEN)


def _is_part_of_a_drain(view: ClusterView, failed: list[Follower], cause: Failure) -> bool:
    """Tells whether the cause is a worker that has been told to stop together with its agent.

    A scheduler signals every process there, and a worker whose helpers die of that raises an error.
    """
    its_node = next(member.node.id for member in failed if member.state.failure is cause)
    return cause.was_signalled and its_node in view.drains


def _pause(view: ClusterView, reason: Reason | None, counted: JobState, cause: Failure) -> JobState:
    is_first = counted.cause is None or cause.attempt >= view.job_state.restarts
    return view.reconfigure(reason, replace(counted, cause=cause) if is_first else counted)


def _was_on_trial(view: ClusterView, host: str) -> bool:
    """Tells whether a host is back from a cool-down, and the job can do without it.

    Its failure then costs no restart, as it was our choice to try that host again.
    """
    unfit = {host, *backoff.blacklist(view.job_state, view.age)}
    others = (follower for follower in view.staying.values() if follower.node.host not in unfit)
    return backoff.was_blacklisted(view.job_state, host, view.age) and view.is_enough(others)


def _settling_time(view: ClusterView, cause: Failure, all_exited: bool, is_final: bool) -> float:
    """Returns how long to wait for news of a likelier cause."""
    if cause.maybe_consequence:
        if any(follower.state.summary.failing for follower in view.staying.values()):
            return max(SETTLE, view.context.timeouts.grace)
        if all_exited:
            return 0.0
        return SETTLE_BEFORE_STACKS if cause.kind is FailureKind.MISMATCH else SETTLE
    if -cause.exit_code not in (signal.SIGKILL, signal.SIGTERM):
        return 0.0
    if len(view.voters) > 1:
        return SETTLE_KILLED_IF_FINAL if is_final else SETTLE_KILLED
    return SETTLE_KILLED_ON_ONE_NODE if is_final and not all_exited else 0.0
