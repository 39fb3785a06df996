"""The nodes that follow a coordinator, and what it remembers of those that did."""

from dataclasses import dataclass

from reconvene.errors import USAGE
from reconvene.membership import admission
from reconvene.membership import messages as m
from reconvene.membership.consensus import NEVER
from reconvene.membership.context import OWN_LINK, Context
from reconvene.membership.model import Node, Outcome

# After a takeover, the spares come about as fast as the members.
SPARES_PATIENCE = 0.25


@dataclass
class Seat:
    link: int
    join: m.Join
    node: Node
    state: m.State
    heard: float
    stamp: float
    undecided: bool
    number: int
    """The last decree that it is known to hold."""
    echoed: float = NEVER
    failure_seen: float = NEVER
    greeted: bool = False


class Seats:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.by_link: dict[int, Seat] = {}
        self.present: dict[str, Seat] = {}
        self.known: dict[str, Seat] = {}
        """Also those that have gone."""
        self.last_arrival = context.clock.awake
        self.vouched_elsewhere = NEVER
        """The last time that any of them may have stood behind another coordinator's leases."""
        self.conflict: Outcome | None = None
        """A mistake in the flags of a job that is still forming, which ends it."""
        self._expected = (context.spares, context.clock.awake + SPARES_PATIENCE)
        self._rank_holders: dict[int, Seat] = {}
        self._contenders: dict[int, dict[int, tuple[m.Join, float]]] = {}

    @property
    def spares(self) -> int:
        voters = self._context.ledger.voters
        return sum(id not in voters for id in self.present)

    def spares_are_on_their_way(self) -> bool:
        count, deadline = self._expected
        return self.spares < count and not self._context.clock.reached(deadline)

    def arrive(self, link: int, join: m.Join) -> None:
        context, node = self._context, join.node
        ledger, now = context.ledger, context.clock.awake
        if earlier := self.present.get(node.id):
            self.drop(earlier.link)
        reason = admission.disagreement(context.node, ledger.terms, node, join.terms)
        if ledger.run and not join.run and node.id not in ledger.voters:
            reason = admission.another_job(context.node, ledger.terms, ledger.roster.commands, node) or reason
        if reason:
            self._refuse(link, node, reason)
        elif node.rank in self._rank_holders:
            holder = self._rank_holders[node.rank]
            # The holder may be the ghost of this very node, so it has to answer a new pulse.
            self._contenders.setdefault(holder.link, {})[link] = (join, context.clock.now)
            if holder.link == OWN_LINK:
                self._turn_contenders_away(holder, context.clock.now)
        else:
            seat = Seat(link, join, node, join.state, now, join.stamp, join.undecided, join.number)
            seat.failure_seen = now
            self.by_link[link] = self.present[node.id] = self.known[node.id] = seat
            self.last_arrival = now
            self.vouched_elsewhere = max(self.vouched_elsewhere, now - join.vouched_ago)
            if node.rank is not None:
                self._rank_holders[node.rank] = seat

    def hear_echo(self, seat: Seat, alive: m.Alive) -> None:
        seat.echoed, seat.stamp = alive.echo, alive.stamp
        if seat.link in self._contenders:
            self._turn_contenders_away(seat, alive.echo)

    def drop(self, link: int) -> None:
        self._context.close(link)
        for contenders in self._contenders.values():
            contenders.pop(link, None)
        if seat := self.by_link.pop(link, None):
            del self.present[seat.node.id]
            if seat.node.rank is not None:
                del self._rank_holders[seat.node.rank]
            for contender, (join, _) in self._contenders.pop(link, {}).items():
                self.arrive(contender, join)

    def drop_silent(self) -> None:
        """They call again if they can, which is quicker than waiting for TCP to recover."""
        clock, silence = self._context.clock, self._context.ledger.terms.silence
        limit = clock.awake - silence + 1.0  # Only these are worth setting an alarm for.
        for seat in [seat for seat in self.by_link.values() if seat.heard < limit]:
            if seat.link != OWN_LINK and clock.reached(seat.heard + silence):
                self.drop(seat.link)

    def forget_gone(self) -> None:
        if len(self.known) > len(self.present):
            voters = self._context.ledger.voters
            self.known = {id: seat for id, seat in self.known.items() if id in self.present or id in voters}

    def close(self, farewell: m.ToMember | None) -> None:
        waiting = [link for contenders in self._contenders.values() for link in contenders]
        for link in (*self.by_link, *waiting):
            if farewell and link != OWN_LINK:
                self._context.send(link, farewell)
            self._context.close(link)

    def _turn_contenders_away(self, holder: Seat, alive_at: float) -> None:
        contenders = self._contenders[holder.link]
        for link, (join, since) in list(contenders.items()):
            if since <= alive_at and not holder.state.leaving:
                del contenders[link]
                self._refuse(link, join.node, admission.rank_clash(holder.node, join.node))

    def _refuse(self, link: int, node: Node, reason: str) -> None:
        context = self._context
        context.send(link, m.Dismiss(Outcome(USAGE, reason)))
        context.close(link)
        if not context.ledger.run and any(
            seat.node.command == node.command for seat in self.present.values()
        ):
            self.conflict = Outcome(USAGE, reason)
            context.clock.wake_in(0)
        else:
            context.say(f"turned a node away: {reason}")
