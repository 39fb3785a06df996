"""A run's first decree."""

from reconvene.membership import admission, ranks
from reconvene.membership.context import Context
from reconvene.membership.decree import Decree
from reconvene.membership.seats import Seats


def found(context: Context, seats: Seats, *, is_unfinished: bool) -> Decree | None:
    terms, present = context.ledger.terms, list(seats.present.values())
    # Nodes that were cut off from a run start none on their own, unless they know that it never finished.
    enough = terms.is_met_by([seat.node for seat in present], founding=True)
    if not enough or (not is_unfinished and all(seat.join.veteran for seat in present)):
        return None
    last_call = seats.last_arrival + admission.last_call(len(present), terms, context.timings)
    if not context.clock.reached(min(last_call, context.timings.join)):
        return None
    members = sorted(present[: terms.max_nodes], key=lambda seat: ranks.founding_order(seat.node))
    roster = ranks.enrol([seat.join for seat in members], context.node.id, context.ledger.roster)
    return Decree(context.name_a_run(), 1, terms, roster.pack(), pause=1)
