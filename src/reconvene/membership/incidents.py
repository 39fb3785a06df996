"""What follows when workers fail or hang.

A cause is chosen by what the failures are, and among equals by the order in which the coordinator heard of
them. No host's clock is compared with another's.
"""

import signal
from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.membership import culprits, penalties
from reconvene.membership.model import EXCUSED, STORE_RANK, Failure, FailureKind, Outcome
from reconvene.membership.review import Review
from reconvene.membership.seats import Seat
from reconvene.membership.state import JobState
from reconvene.reasons import Code
from reconvene.text import LISTED, count

# How long a failure waits to turn out as the consequence of another.
SETTLE = 3.0
# How long a killed worker waits for its agent to follow, as when a host is shut down.
SETTLE_KILLED = 0.1
SETTLE_KILLED_IF_FINAL = 1.0
# Of that, how long it waits before the other ranks' stacks are taken.
SETTLE_UNASKED = 1.0
# Quick failures with no commit between them, after which a job with no other limit gives up.
MAX_FRUITLESS = 5


def failed_among(review: Review, seats: Iterable[Seat]) -> list[Seat]:
    """In the order of their failures."""
    failed = (seat for seat in seats if seat.state.failure and seat.state.pause == review.job_state.pause)
    return sorted(failed, key=lambda seat: seat.failure_seen)


def after_failure(review: Review, failed: list[Seat], *, all_exited: bool = False) -> JobState | None:
    job_state, policy = review.job_state, review.policy
    failures = filter(None, (seat.state.failure for seat in failed))
    cause = min(failures, key=lambda failure: failure.precedence)
    fatal = cause.status in policy.fatal_exit_codes and cause.attempt != EXCUSED and not cause.alive
    fatal |= cause.is_fatal
    final = fatal or job_state.restarts >= policy.max_restarts
    if not fatal and _is_part_of_a_goodbye(review, failed, cause):
        return review.regroup("")
    if review.gone and not (fatal and not cause.maybe_consequence and cause.exit_code > 0):
        return review.regroup(review.losses())
    if cause.attempt < job_state.restarts and not fatal:
        sequel = "and is replaced" if cause.expendable else "in the same incident"
        return _pause(
            review, f"{cause.headline}, {sequel}", penalties.credit(job_state, review.ledger.age), cause
        )
    seen, settle = failed[0].failure_seen, _settle(review, cause, all_exited, final)
    is_symptom = cause.kind in (FailureKind.PEER_LOSS, FailureKind.TIMEOUT) and not review.had_outage
    groups = review.stack_request.after(seen + min(settle, SETTLE_UNASKED)) if is_symptom else []
    if not review.context.clock.reached(seen + settle) or groups is None:
        return None
    if cause.maybe_consequence and review.had_outage:
        return _pause(
            review,
            f"{cause.headline}, after an outage",
            penalties.credit(job_state, review.ledger.age),
            cause,
        )
    return _charge(review, culprits.behind(cause, groups) if is_symptom else cause, failed, fatal)


def after_hang(review: Review, stalled: list[Seat]) -> JobState | None:
    groups = review.stack_request.after(max(review.since, *(seat.stall_seen for seat in stalled)))
    if groups is None:
        return None
    cause = culprits.of_hang(groups, max(seat.state.stalled for seat in stalled), review.job_state.restarts)
    return _charge(review, cause, [], cause.status in review.policy.fatal_exit_codes)


def _charge(review: Review, cause: Failure, failed: list[Seat], fatal: bool) -> JobState:
    job_state, policy = review.job_state, review.policy
    final = fatal or job_state.restarts >= policy.max_restarts
    if not fatal and _was_on_trial(review, cause.host):
        return _pause(
            review, cause.headline, penalties.strike(job_state, [cause.host], review.ledger.age), cause
        )
    rolls = [seat.state.summary for seat in review.staying.values()]
    in_process = any(roll.holds_state for roll in rolls)
    if policy.fails_without_survivor and (not in_process or job_state.quick_failures >= MAX_FRUITLESS):
        final = True
    if not final:
        progressed = any(roll.progressed for roll in rolls)
        charged = penalties.charge(job_state, cause, review.ledger.age, in_process, progressed)
        return _pause(review, charged.reason, charged, cause)
    note = f", after {count(job_state.restarts, 'restart')}" if job_state.restarts else ""
    if cause.is_fatal:
        note = "; a restart would not help" if job_state.restarts < policy.max_restarts else note
    elif fatal:
        note = ", which --fatal-exit-codes lists"
    elif in_process and not policy.max_restarts:
        note = "; with --max-restarts the job would have recovered"
    others = {rank for seat in failed for rank in seat.state.failed_ranks} - {cause.rank, STORE_RANK}
    own = [(rank, how) for seat in failed for rank, how in seat.state.coincident.items() if rank in others]
    size = sum(job_state.workers_of(entry.node) for entry in review.ledger.voters.values())
    return review.end(
        Outcome(
            cause.status,
            Code.WORKER_FAILED(Code.TEXT(text=note), failure=cause.headline),
            cause,
            tuple(sorted(others)),
            dict(own[:LISTED]),
            size,
        )
    )


def _is_part_of_a_goodbye(review: Review, failed: list[Seat], cause: Failure) -> bool:
    """Tells whether the cause is a worker that has been told to stop together with its agent.

    A scheduler signals every process there, and a worker whose helpers die of that raises an error.
    """
    its_node = next(seat.node.id for seat in failed if seat.state.failure is cause)
    return cause.was_signalled and its_node in review.goodbyes


def _pause(review: Review, reason: str, job_state: JobState, cause: Failure) -> JobState:
    is_first = job_state.cause is None or cause.attempt >= review.job_state.restarts
    return review.regroup(reason, replace(job_state, cause=cause) if is_first else job_state)


def _was_on_trial(review: Review, host: str) -> bool:
    """It was our choice to try a benched host again, so that costs the job nothing if it can do without."""
    age = review.ledger.age
    unfit = {host, *penalties.cooling(review.job_state, age)}
    others = (seat for seat in review.staying.values() if seat.node.host not in unfit)
    return penalties.has_sat_out(review.job_state, host, age) and review.suffice(others)


def _settle(review: Review, cause: Failure, all_exited: bool, final: bool) -> float:
    if cause.maybe_consequence:
        if any(seat.state.summary.failing for seat in review.staying.values()):
            return max(SETTLE, review.context.timeouts.grace)
        return 0.0 if all_exited else SETTLE
    if len(review.ledger.voters) > 1 and -cause.exit_code in (signal.SIGKILL, signal.SIGTERM):
        return SETTLE_KILLED_IF_FINAL if final else SETTLE_KILLED
    return 0.0
