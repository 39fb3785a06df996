"""Checks that a refusing port means what we take it to mean.

A firewall can refuse calls to a node that is alive. After the coordinator's death, each node behind it
would think all others dead. So the coordinator calls its members, one at each heartbeat, and once a
living one is refused the run stops trusting refusals.
"""

from reconvene.membership import events as e
from reconvene.membership.context import Context
from reconvene.membership.model import HEARTBEAT, Node
from reconvene.membership.seats import Seat, Seats


class Probes:
    def __init__(self, context: Context, seats: Seats) -> None:
        self._context = context
        self._seats = seats
        self.calls: dict[int, Seat] = {}
        self._refused: list[tuple[Seat, float]] = []
        self._next = 0.0

    def tick(self) -> None:
        context, decree = self._context, self._context.ledger.decree
        if not (decree and decree.trusts_refusals) or context.clock.awake < self._next:
            return
        self._next = context.clock.awake + HEARTBEAT / 2
        self._refused = [(seat, at) for seat, at in self._refused if seat.link in self._seats.by_link]
        for id, seat in self._seats.present.items():
            if not seat.probed and id != context.node.id and (entry := context.ledger.voters.get(id)):
                seat.probed = True
                self.calls[context.dial(entry.address, seat.node.port)] = seat
                return

    def end(self, event: e.Connected | e.Closed) -> None:
        seat = self.calls.pop(event.link)
        self._context.close(event.link)
        if isinstance(event, e.Closed) and event.ending is e.Ending.REFUSED:
            self._refused.append((seat, self._context.clock.now))

    def refused_alive(self) -> Node | None:
        return next((seat.node for seat, at in self._refused if seat.echoed > at), None)

    def close(self) -> None:
        for link in self.calls:
            self._context.close(link)
