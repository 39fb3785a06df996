"""A run's first job state."""

from reconvene.membership import admission, ranks
from reconvene.membership.context import Context
from reconvene.membership.seats import Seats
from reconvene.membership.state import JobState


def found(context: Context, seats: Seats, *, is_unfinished: bool) -> JobState | None:
    policy, present = context.ledger.policy, list(seats.present.values())
    # Nodes that were cut off from a run start none on their own, unless they know that it never finished.
    enough = policy.is_met_by([seat.node for seat in present], founding=True)
    if not enough or (not is_unfinished and all(seat.join.veteran for seat in present)):
        return None
    last_call = seats.last_arrival + admission.last_call(len(present), policy, context.timeouts)
    if not context.clock.reached(min(last_call, context.timeouts.join)):
        return None
    members = sorted(present[: policy.max_nodes], key=lambda seat: ranks.founding_order(seat.node))
    roster = ranks.enrol([seat.join for seat in members], context.node.id, context.ledger.roster)
    return JobState(context.name_a_run(), 1, policy, roster.pack(), pause=1)
