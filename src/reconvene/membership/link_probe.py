"""Calls the other members when this node's workers stand still, to find a link that is broken.

A watch would not show that: it is idle, and its call may have got through before the link broke.
"""

from reconvene.membership import events as e
from reconvene.membership.context import Context
from reconvene.membership.members import JobMember

# Up to this many members all call each other. In a larger job each calls those that are a power of two away,
# which are its partners in a ring and most of those in a tree, and node 0 for the store.
ALL_CALL_ALL = 64
TRIES = 2
MAX_REPORTED = 8


class LinkProbe:
    """Calls other members' agents, one round at a time, to find the links that are broken."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._broken: dict[str, str] = {}
        self.calls: dict[int, tuple[JobMember, int]] = {}
        """By link, the member that is being called, and the number of that try."""

    @property
    def result(self) -> dict[str, str] | None:
        """Returns the error for each member that could not be reached, or None while calls are open."""
        return None if self.calls else dict(list(self._broken.items())[:MAX_REPORTED])

    def start(self) -> None:
        """Begins a new round, and gives up what is left of the last."""
        context = self._context
        for link in self.calls:
            context.close(link)
        self.calls, self._broken = {}, {}
        members = context.acceptor.membership.by_rank()
        ours = next((place for place, each in enumerate(members) if each.node.id == context.node.id), 0)
        for place, member in enumerate(members):
            distances = ((place - ours) % len(members), (ours - place) % len(members))
            is_partner = not place or any(distance.bit_count() == 1 for distance in distances)
            if member.node.id != context.node.id and (is_partner or len(members) <= ALL_CALL_ALL):
                self._call(member, 1)

    def handle(self, event: e.Connected | e.Closed) -> None:
        """Takes the outcome of one of the `calls`."""
        member, tries = self.calls.pop(event.link)
        self._context.close(event.link)
        if isinstance(event, e.Closed) and tries < TRIES:
            self._call(member, tries + 1)
        elif isinstance(event, e.Closed):
            self._broken[member.node.id] = event.error

    def _call(self, member: JobMember, tries: int) -> None:
        self.calls[self._context.dial(member.address, member.node.port)] = (member, tries)
