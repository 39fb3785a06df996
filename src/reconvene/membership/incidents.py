"""What follows when workers fail or hang.

A cause is chosen by what the failures are, and among equals by the order in which the coordinator heard of
them. No host's clock is compared with another's.
"""

import signal
from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.membership import culprits, penalties
from reconvene.membership.decree import Decree
from reconvene.membership.model import EXCUSED, STORE_RANK, Failure, Kind, Outcome
from reconvene.membership.review import Review
from reconvene.membership.seats import Seat
from reconvene.membership.wording import LISTED, count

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
    failed = (seat for seat in seats if seat.state.failure and seat.state.pause == review.decree.pause)
    return sorted(failed, key=lambda seat: seat.failure_seen)


def after_failure(review: Review, failed: list[Seat], *, all_exited: bool = False) -> Decree | None:
    decree, terms = review.decree, review.terms
    failures = filter(None, (seat.state.failure for seat in failed))
    cause = min(failures, key=lambda failure: failure.precedence)
    fatal = cause.status in terms.fatal_exit_codes and cause.attempt != EXCUSED and not cause.alive
    fatal |= cause.is_fatal
    final = fatal or decree.restarts >= terms.max_restarts
    if not fatal and _is_part_of_a_goodbye(review, failed, cause):
        return review.regroup("")
    if review.gone and not (fatal and not cause.maybe_consequence and cause.exit_code > 0):
        return review.regroup(review.losses())
    if cause.attempt < decree.restarts and not fatal:
        sequel = "and is replaced" if cause.expendable else "in the same incident"
        return _pause(
            review, f"{cause.headline}, {sequel}", penalties.credit(decree, review.ledger.age), cause
        )
    seen, settle = failed[0].failure_seen, _settle(review, cause, all_exited, final)
    is_symptom = cause.kind in (Kind.PEER_LOSS, Kind.TIMEOUT) and not review.had_outage
    groups = review.inquiry.after(seen + min(settle, SETTLE_UNASKED)) if is_symptom else []
    if not review.context.clock.reached(seen + settle) or groups is None:
        return None
    if cause.maybe_consequence and review.had_outage:
        return _pause(
            review, f"{cause.headline}, after an outage", penalties.credit(decree, review.ledger.age), cause
        )
    return _charge(review, culprits.behind(cause, groups) if is_symptom else cause, failed, fatal)


def after_hang(review: Review, stalled: list[Seat]) -> Decree | None:
    groups = review.inquiry.after(max(review.since, *(seat.stall_seen for seat in stalled)))
    if groups is None:
        return None
    cause = culprits.of_hang(groups, max(seat.state.stalled for seat in stalled), review.decree.restarts)
    return _charge(review, cause, [], cause.status in review.terms.fatal_exit_codes)


def _charge(review: Review, cause: Failure, failed: list[Seat], fatal: bool) -> Decree:
    decree, terms = review.decree, review.terms
    final = fatal or decree.restarts >= terms.max_restarts
    if not fatal and _was_on_trial(review, cause.host):
        return _pause(
            review, cause.headline, penalties.strike(decree, [cause.host], review.ledger.age), cause
        )
    rolls = [seat.state.roll for seat in review.staying.values()]
    in_process = any(roll.holds_state for roll in rolls)
    if terms.needs_survivor and (not in_process or decree.quick_failures >= MAX_FRUITLESS):
        final = True
    if not final:
        progressed = any(roll.progressed for roll in rolls)
        charged = penalties.charge(decree, cause, review.ledger.age, in_process, progressed)
        return _pause(review, charged.reason, charged, cause)
    note = f", after {count(decree.restarts, 'restart')}" if decree.restarts else ""
    if cause.is_fatal:
        note = "; a restart would not help" if decree.restarts < terms.max_restarts else note
    elif fatal:
        note = ", which --fatal-exit-codes lists"
    elif in_process and not terms.max_restarts:
        note = "; with --max-restarts the job would have recovered"
    others = {rank for seat in failed for rank in seat.state.failed_ranks} - {cause.rank, STORE_RANK}
    own = [(rank, how) for seat in failed for rank, how in seat.state.coincident.items() if rank in others]
    size = sum(decree.workers_of(entry.node) for entry in review.ledger.voters.values())
    return review.end(
        Outcome(cause.status, cause.headline + note, cause, tuple(sorted(others)), dict(own[:LISTED]), size)
    )


def _is_part_of_a_goodbye(review: Review, failed: list[Seat], cause: Failure) -> bool:
    """Tells whether the cause is a worker that has been told to stop together with its agent.

    A scheduler signals every process there, and a worker whose helpers die of that raises an error.
    """
    its_node = next(seat.node.id for seat in failed if seat.state.failure is cause)
    return cause.was_signalled and its_node in review.goodbyes


def _pause(review: Review, reason: str, decree: Decree, cause: Failure) -> Decree:
    is_first = decree.cause is None or cause.attempt >= review.decree.restarts
    return review.regroup(reason, replace(decree, cause=cause) if is_first else decree)


def _was_on_trial(review: Review, host: str) -> bool:
    """It was our choice to try a benched host again, so that costs the job nothing if it can do without."""
    age = review.ledger.age
    unfit = {host, *penalties.cooling(review.decree, age)}
    others = (seat for seat in review.staying.values() if seat.node.host not in unfit)
    return penalties.has_sat_out(review.decree, host, age) and review.suffice(others)


def _settle(review: Review, cause: Failure, all_exited: bool, final: bool) -> float:
    if cause.maybe_consequence:
        if any(seat.state.roll.failing for seat in review.staying.values()):
            return max(SETTLE, review.context.timings.grace)
        return 0.0 if all_exited else SETTLE
    if len(review.ledger.voters) > 1 and -cause.exit_code in (signal.SIGKILL, signal.SIGTERM):
        return SETTLE_KILLED_IF_FINAL if final else SETTLE_KILLED
    return 0.0
