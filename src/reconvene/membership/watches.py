"""Finds out for certain that another voter has died.

A refused call proves nothing, as a firewall can refuse it in a living node's name. So each voter keeps an
idle connection to others. The kernel ends that in order when the process dies, as no data is left unread,
while a firewall can only reset it. A proxy may end it in order too, so a node counts as dead only if the next
call is refused as well, or is answered by another node.

A death that no watch has seen is treated as silence. That is slower, and needs a quorum.
"""

from collections.abc import Collection
from dataclasses import dataclass

from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.context import Context
from reconvene.membership.followers import FollowerTable
from reconvene.membership.members import JobMember, Neighbours
from reconvene.membership.model import Route
from reconvene.reasons import Code

FIRST_RETRY = 0.005
MAX_RETRY = 2.0
# In a large job, each node waits this long for every voter before it in the succession. Otherwise all would
# call at once, just when the job forms or is overloaded.
STAGGER = 0.005
PAUSE_AFTER_A_CHANGE = 0.0015  # For each member.


@dataclass
class WatchedVoter:
    """This node's connection to one other voter."""

    member: JobMember
    link: int | None = None
    route: Route | None = None
    is_answered: bool = False
    has_ended_in_order: bool = False
    is_dead: bool = False
    refused_at: float | None = None
    retry_at: float = 0.0
    retry_delay: float = 0.0


class Watches:
    """All of this node's watches, kept in step with the membership."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._neighbours: Neighbours | None = None
        self._are_all_open = True
        self._stagger = 0.0
        self._firewalled: set[str] = set()
        self._watches: dict[str, WatchedVoter] = {}
        self.by_link: dict[int, WatchedVoter] = {}

    @property
    def dead(self) -> tuple[str, ...]:
        """Returns the ids of the voters that are proven dead."""
        return tuple(id for id, watch in self._watches.items() if watch.is_dead)

    def warn_of_firewalls(self, followers: FollowerTable) -> None:
        """Names, once, each follower that has answered a heartbeat since its port began to refuse calls."""
        for id, watch in self._watches.items():
            if watch.refused_at is None or id in self._firewalled or id not in followers.present:
                continue
            if followers.present[id].echoed > watch.refused_at:
                self._firewalled.add(id)
                self._context.say(Code.FIREWALL(port=watch.member.node.port, node=watch.member.node.name))

    def tick(self) -> None:
        """Calls the voters that are to be watched, and have no connection."""
        context = self._context
        neighbours, job_state = context.acceptor.neighbours, context.acceptor.job_state
        # A large job first gets started, as these calls are more work than all the rest of that.
        if neighbours is not self._neighbours and (
            neighbours.is_small or (job_state and job_state.generation)
        ):
            self._follow_membership()
        if self._are_all_open:
            return
        closed = [watch for watch in self._watches.values() if watch.link is None and not watch.is_dead]
        self._are_all_open = not closed
        for watch in closed:
            if context.clock.reached(watch.retry_at):
                watch.link = context.dial(watch.member.address, watch.member.node.port)
                self.by_link[watch.link] = watch

    def handle(self, event: e.Connected | e.Received | e.Closed) -> None:
        """Takes an event of one of the links in `by_link`."""
        watch = self.by_link[event.link]
        match event:
            case e.Connected(link, route):
                watch.route = route
                self._context.send(link, m.OpenWatch(self._context.node.id))
            case e.Received(_, m.OpenWatch(id)) if id == watch.member.node.id:
                watch.is_answered, watch.has_ended_in_order = True, False
                watch.refused_at, watch.retry_delay = None, 0.0
            case e.Received(_, message):
                watch.is_dead = isinstance(message, m.OpenWatch)
                self._hang_up(watch)
            case e.Closed(ending=ending):
                watch.has_ended_in_order |= watch.is_answered and ending is e.LinkEnding.ORDERLY
                if ending is e.LinkEnding.REFUSED:
                    watch.is_dead = watch.has_ended_in_order
                    watch.refused_at = watch.refused_at or self._context.clock.now
                self._hang_up(watch)

    def _hang_up(self, watch: WatchedVoter) -> None:
        if watch.link is not None:
            self._context.close(watch.link)
            del self.by_link[watch.link]
        self._call_later(watch)

    def _call_later(self, watch: WatchedVoter) -> None:
        watch.link, watch.is_answered, self._are_all_open = None, False, False
        stagger = 0.0 if self._is_urgent(watch) else self._stagger
        watch.retry_at = self._context.clock.awake + watch.retry_delay + stagger
        watch.retry_delay = min(max(2 * watch.retry_delay, FIRST_RETRY), MAX_RETRY)

    def _is_urgent(self, watch: WatchedVoter) -> bool:
        """Tells whether the next call may prove a death."""
        return watch.has_ended_in_order

    def _wanted(self, neighbours: Neighbours) -> tuple[JobMember, ...]:
        return neighbours.watched

    def _follow_membership(self) -> None:
        context = self._context
        self._neighbours = neighbours = context.acceptor.neighbours
        self._stagger = 0.0 if neighbours.is_small else (neighbours.position or 0) * STAGGER
        # With some connections open already, even the first node can let the change be over.
        pause = neighbours.size * PAUSE_AFTER_A_CHANGE if self._watches and not neighbours.is_small else 0.0
        self._are_all_open = False
        wanted = {member.node.id: member for member in self._wanted(neighbours)}
        for id in [id for id in self._watches if id not in wanted]:
            self._hang_up(self._watches.pop(id))
        for id, member in wanted.items():
            if id not in self._watches:
                self._watches[id] = WatchedVoter(member, retry_at=context.clock.awake + pause + self._stagger)
            self._watches[id].member = member


class Standbys(Watches):
    """Idle connections to the first successors in a large job, over which this node joins in a takeover.

    Otherwise the successor would have to shake hands with every node, just when the job waits for it. They
    are apart from the watches, as a connection that carries data proves no death.
    """

    def take(self, skip: Collection[str]) -> tuple[int, WatchedVoter] | None:
        """Gives the link to the first successor away that is connected, and is none of these nodes."""
        for member in self._context.acceptor.neighbours.standbys:
            standby = self._watches.get(member.node.id)
            if standby and standby.link and standby.is_answered and member.node.id not in skip:
                link = standby.link
                del self.by_link[link]
                self._call_later(standby)
                return link, standby
        return None

    def _is_urgent(self, watch: WatchedVoter) -> bool:
        return False

    def _wanted(self, neighbours: Neighbours) -> tuple[JobMember, ...]:
        return neighbours.standbys
