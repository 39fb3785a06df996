"""What follows when workers fail."""

import signal
from collections.abc import Iterable

from reconvene.membership import penalties
from reconvene.membership.decree import Decree
from reconvene.membership.model import EXCUSED, STORE_RANK, Failure, Outcome
from reconvene.membership.review import Review
from reconvene.membership.seats import Seat
from reconvene.membership.wording import count

# How long a failure waits to turn out as the consequence of another.
SETTLE = 3.0
# How long a killed worker waits for its agent to follow, as when a host is shut down.
SETTLE_KILLED = 0.1
SETTLE_KILLED_IF_FINAL = 1.0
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
    final = fatal or decree.restarts >= terms.max_restarts
    if review.gone and not (fatal and not cause.maybe_consequence and cause.exit_code > 0):
        return review.regroup(review.losses())
    if cause.attempt < decree.restarts and not fatal:
        sequel = "and is replaced" if cause.expendable else "in the same incident"
        return review.regroup(f"{cause.headline}, {sequel}")
    if not review.context.clock.reached(failed[0].failure_seen + _settle(review, cause, all_exited, final)):
        return None
    if cause.maybe_consequence and review.had_outage:
        return review.regroup(f"{cause.headline}, after an outage")
    if not fatal and _was_on_trial(review, cause.host):
        return review.regroup(cause.headline, penalties.strike(decree, [cause.host], review.ledger.age))
    rolls = [seat.state.roll for seat in review.staying.values()]
    in_process = any(roll.holds_state for roll in rolls)
    if terms.needs_survivor and (not in_process or decree.quick_failures >= MAX_FRUITLESS):
        final = True
    if not final:
        progressed = any(roll.progressed for roll in rolls)
        charged = penalties.charge(decree, cause, review.ledger.age, in_process, progressed)
        return review.regroup(charged.reason, charged)
    note = f", after {count(decree.restarts, 'restart')}" if decree.restarts else ""
    if fatal:
        note = ", which --fatal-exit-codes lists"
    elif in_process and not terms.max_restarts:
        note = "; with --max-restarts the job would have recovered"
    others = {rank for seat in failed for rank in seat.state.failed_ranks} - {cause.rank, STORE_RANK}
    return review.end(Outcome(cause.status, cause.headline + note, cause, tuple(sorted(others))))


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
