"""The nodes that follow a coordinator, and what it remembers of those that did."""

from collections.abc import Iterable
from dataclasses import dataclass

from reconvene.errors import NODE_LOST, USAGE
from reconvene.membership import admission
from reconvene.membership import messages as m
from reconvene.membership.consensus import NEVER
from reconvene.membership.context import OWN_LINK, Context
from reconvene.membership.model import Node, Outcome
from reconvene.reasons import Code

# After a takeover, the spares come about as fast as the members.
SPARES_PATIENCE = 0.25


@dataclass
class Seat:
    link: int
    join: m.Join
    node: Node
    state: m.NodeState
    heard: float
    stamp: float
    undecided: bool
    number: int
    """The last job state that it is known to hold."""
    echoed: float = NEVER
    failure_seen: float = NEVER
    stall_seen: float = NEVER
    greeted: bool = False
    probed: bool = False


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
        """Why this node must end before a run is founded. With a mistake in the flags, all must."""
        self._expected_spares = context.spares
        self._all_come_by = context.clock.awake + SPARES_PATIENCE
        self._rank_holders: dict[int, Seat] = {}
        self._contenders: dict[int, dict[int, tuple[m.Join, float]]] = {}

    @property
    def spares(self) -> int:
        voters = self._context.ledger.voters
        return sum(id not in voters and not seat.state.leaving for id, seat in self.present.items())

    def spares_are_on_their_way(self) -> bool:
        return self.spares < self._expected_spares and not self._context.clock.reached(self._all_come_by)

    def still_stopping(self, leavers: Iterable[str]) -> bool:
        """A node that has said goodbye hangs up once its workers are gone, which its own grace bounds."""
        return any(
            id in self.present
            or (id not in self.known and not self._context.clock.reached(self._all_come_by))
            for id in leavers
        )

    def arrive(self, link: int, join: m.Join) -> None:
        context, node = self._context, join.node
        ledger, now = context.ledger, context.clock.awake
        if earlier := self.present.get(node.id):
            self.drop(earlier.link)
        reason = admission.disagreement(context.node, ledger.policy, node, join.policy)
        if ledger.run and not join.run and node.id not in ledger.voters:
            reason = (
                admission.another_job(context.node, ledger.policy, ledger.roster.commands, node) or reason
            )
        own = self.by_link.get(OWN_LINK)
        ours = ledger.roster.commands or (own and own.join.former_commands) or (context.node.command,)
        theirs = join.former_commands or (node.command,)
        unrelated = reason or set(ours).isdisjoint(theirs)
        if join.former_commands and link != OWN_LINK and unrelated:
            self._dismiss(link, admission.superseded(node, context.node))
        elif not ledger.run and own and own.join.former_commands and unrelated:
            context.close(link)
            self._stop(admission.superseded(context.node, node))
        elif reason:
            self._refuse(link, node, reason)
        elif node.rank in self._rank_holders:
            holder = self._rank_holders[node.rank]
            # The holder may be the ghost of this very node, so it has to answer a new pulse.
            self._contenders.setdefault(holder.link, {})[link] = (join, context.clock.now)
            if holder.link == OWN_LINK:
                self._turn_contenders_away(holder, context.clock.now)
        else:
            seat = Seat(link, join, node, join.state, now, join.stamp, join.undecided, join.number)
            seat.failure_seen = seat.stall_seen = now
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
        clock, silence = self._context.clock, self._context.ledger.policy.heartbeat_timeout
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
                if join.veteran:
                    reason = (
                        f"{holder.node.name} has replaced {join.node.name} as --node-rank={join.node.rank}"
                    )
                    self._dismiss(link, Outcome(NODE_LOST, Code.TEXT(text=reason)))
                else:
                    self._refuse(link, join.node, admission.rank_clash(holder.node, join.node))

    def _dismiss(self, link: int, outcome: Outcome) -> None:
        self._context.send(link, m.Dismiss(outcome))
        self._context.close(link)

    def _stop(self, outcome: Outcome) -> None:
        self.conflict = outcome
        self._context.clock.wake_in(0)

    def _refuse(self, link: int, node: Node, reason: str) -> None:
        context = self._context
        self._dismiss(link, Outcome(USAGE, Code.TEXT(text=reason)))
        if not context.ledger.run and any(
            seat.node.command == node.command for seat in self.present.values()
        ):
            self._stop(Outcome(USAGE, Code.TEXT(text=reason)))
        else:
            context.say(f"turned a node away: {reason}")
