"""A coordinator's calls to the nodes that do not follow it.

Out of office, it first tries those before it in the succession, one at a time, as one of them should
coordinate. So a takeover costs each node a call or two. Only a coordinator that finds none, or is in
office, calls all who are missing: to be found by them, and to learn which have left the run.
"""

from collections import deque
from dataclasses import dataclass

from reconvene.constants import LOOPBACK
from reconvene.membership import messages as m
from reconvene.membership.context import Context
from reconvene.membership.coordinator import Coordinator
from reconvene.membership.model import Route
from reconvene.membership.state import Entry

# How long an heir may take to answer before the next is tried as well.
HEIR_PATIENCE = 0.9
FIRST_RETRY = 0.02
MAX_RETRY = 0.5
MAX_CALLS = 256
# The driver bounds a dial. An answer may be held until the one called has heard its own coordinator.
ANSWER_MARGIN = 1.0


@dataclass
class Call:
    address: str
    port: int
    wanted: str | None
    """The voter that should answer. None if we were only told to try there."""
    route: Route | None = None
    deadline: float | None = None


class Search:
    def __init__(self, context: Context, coordinator: Coordinator, *, not_before: float, skip: str) -> None:
        self._context = context
        self._coordinator = coordinator
        self._skip = skip
        self.calls: dict[int, Call] = {}
        self.has_no_senior = False
        """No node that is earlier in the succession has answered."""
        self.refusing: set[str] = set()
        """The voters whose ports refused our last call. They are dead, or behind a firewall."""
        self._heirs: deque[Entry] | None = None
        self._heir_call: int | None = None
        self._next_heir_at = not_before
        self._retries: dict[str, tuple[float, float]] = {}

    def start_over(self) -> None:
        """The roster has changed."""
        self._heirs = None
        self._retries.clear()

    def tick(self) -> None:
        clock = self._context.clock
        for link in [link for link, c in self.calls.items() if c.deadline and clock.reached(c.deadline)]:
            self._context.close(link)
            self.end(link)
        coordinator = self._coordinator
        self.has_no_senior = not coordinator.missing or coordinator.in_office or self._tried_heirs()
        if self.has_no_senior:
            self._call_missing()

    def call(self, address: str, port: int, wanted: str | None = None) -> int | None:
        if any(call.port == port and call.address == address for call in self.calls.values()):
            return None
        link = self._context.dial(address, port)
        self.calls[link] = Call(address, port, wanted)
        return link

    def connected(self, link: int, route: Route) -> None:
        context, call = self._context, self.calls[link]
        call.route, call.deadline = (
            route,
            context.clock.awake + context.ledger.policy.heartbeat_timeout + ANSWER_MARGIN,
        )
        context.send(link, m.Hello(context.node.id, context.ledger.standing(self._coordinator.in_office)))

    def end(self, link: int, *, dead: bool = False, refused: bool = False) -> Call:
        call, clock = self.calls.pop(link), self._context.clock
        if call.wanted:
            (self.refusing.add if refused else self.refusing.discard)(call.wanted)
        if call.wanted and dead:
            self._context.ledger.dead.add(call.wanted)
        elif call.wanted:
            delay = min(2 * self._retries.get(call.wanted, (0, FIRST_RETRY / 2))[1], MAX_RETRY)
            self._retries[call.wanted] = (clock.awake + delay, delay)
        if link == self._heir_call:
            self._next_heir_at = clock.awake
        self._coordinator.review_soon()
        return call

    def close(self) -> None:
        for link in self.calls:
            self._context.close(link)

    def _tried_heirs(self) -> bool:
        context = self._context
        if self._heirs is None:
            self._heirs = deque()
            for entry in context.ledger.roster.entries:
                if entry.node.id == context.node.id:
                    break
                self._heirs.append(entry)
        while context.clock.reached(self._next_heir_at):
            if not self._heirs:
                return True
            heir = self._heirs.popleft()
            if heir.node.id not in (self._skip, *context.ledger.dead) and (link := self._call_voter(heir)):
                self._heir_call, self._next_heir_at = link, context.clock.awake + HEIR_PATIENCE
        return False

    def _call_missing(self) -> None:
        clock, busy = self._context.clock, {call.wanted for call in self.calls.values()}
        never_tried = (0.0, 0.0)
        idle = (entry for entry in self._coordinator.missing if entry.node.id not in busy)
        for entry in sorted(idle, key=lambda entry: self._retries.get(entry.node.id, never_tried)):
            if len(self.calls) >= MAX_CALLS or not clock.reached(
                self._retries.get(entry.node.id, never_tried)[0]
            ):
                return
            self._call_voter(entry)

    def _call_voter(self, entry: Entry) -> int | None:
        address: str | None = entry.address
        if address == LOOPBACK and self._context.node.id not in self._context.ledger.voters:
            address = self._context.coordinator_address  # All voters are on one host, which may not be ours.
        return self.call(address, entry.node.port, entry.node.id) if address else None
