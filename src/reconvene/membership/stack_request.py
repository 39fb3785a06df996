"""A coordinator asks its members where their workers stand."""

from reconvene.membership import messages as m
from reconvene.membership import stack_groups
from reconvene.membership.consensus import NEVER
from reconvene.membership.context import Context
from reconvene.membership.seats import Seat, Seats
from reconvene.membership.stack_groups import StackGroup

# A node gives up on its own workers sooner.
DEADLINE = 12.0


class StackRequest:
    def __init__(self, context: Context, seats: Seats) -> None:
        self._context = context
        self._seats = seats
        self._name = ""
        self._opened = NEVER
        self._asked: list[Seat] = []

    def after(self, moment: float) -> list[StackGroup] | None:
        """What was seen no earlier than this. None until that is known."""
        context = self._context
        if not context.clock.reached(moment) or self._is_open():
            return None
        if self._opened >= moment:
            answers = (seat.state for seat in self._asked if seat.state.stack_request == self._name)
            return stack_groups.fold(each for state in answers for each in state.stack_groups)
        self._opened, self._name = context.clock.awake, f"{context.node.id} {context.clock.awake}"
        self._asked = [seat for id, seat in self._seats.present.items() if id in context.ledger.voters]
        for seat in self._asked:
            context.send(seat.link, m.Inquire(self._name))
        return None

    def _is_open(self) -> bool:
        present = (seat for seat in self._asked if seat.link in self._seats.by_link)
        is_awaited = any(seat.state.stack_request != self._name for seat in present)
        return is_awaited and not self._context.clock.reached(self._opened + DEADLINE)
