"""What a node is waiting for: in words, aloud once it has lasted, and as the error if it lasts too long."""

from collections.abc import Sequence

from reconvene.constants import REMINDER
from reconvene.membership.consensus import NEVER
from reconvene.membership.context import Context
from reconvene.membership.seats import Seats
from reconvene.membership.state import Entry
from reconvene.text import short_list

# A wait is worth a line once it has lasted this long, and again after each reminder.
QUIET = 1.0
# Importing torch often takes several seconds, which is no news.
SLOW_PREPARATION = 10.0


def headcount(context: Context, seats: Seats) -> str:
    nodes, policy = [seat.node for seat in seats.present.values()], context.ledger.policy
    text = f"more nodes: {len(nodes)} of {policy.nnodes} nodes here ({short_list([node.host for node in nodes])})"
    if needed := policy.min_slots if context.ledger.job_state else policy.start_slots:
        slots = sum(node.workers for node in nodes)
        text = f"more hosts: {slots} of {needed} slots here ({short_list([node.host for node in nodes])})"
    if context.node.rank is not None:
        missing = sorted(set(range(policy.max_nodes)) - {node.rank or 0 for node in nodes})
        text += f", missing --node-rank {short_list(missing)}" if missing else ""
    return text


def unprepared(context: Context, seats: Seats) -> str:
    ledger = context.ledger
    members = (seat for id, seat in seats.present.items() if id in ledger.voters)
    slow = [
        seat.node.name
        for seat in members
        if not (seat.state.prepared and ledger.job_state and seat.state.pause == ledger.job_state.pause)
    ]
    if slow and ledger.policy.max_nodes == 1:
        return "libraries to load, or old workers to stop"
    return f"{short_list(slow)} to load libraries or stop old workers" if slow else ""


def busy_workers(context: Context, seats: Seats) -> str:
    """Those that a pause waits for, although their nodes are prepared."""
    job_state, voters = context.ledger.job_state, context.ledger.voters
    members = [seat for id, seat in seats.present.items() if id in voters]
    if leavers := [
        seats.present[id].node.name for id in (job_state.leavers if job_state else ()) if id in seats.present
    ]:
        return f"the workers on {short_list(leavers)} to stop"
    if ranks := sorted(rank for seat in members for rank in seat.state.summary.awaited):
        return f"rank {short_list(ranks)}, busy in its own code, to reach a collective or a commit"
    slow = [seat.node.name for seat in members if len(seat.state.summary.ready) < seat.node.workers]
    return (
        f"new workers on {short_list(slow)} to reach the elastic function"
        if slow and job_state and job_state.recovering
        else ""
    )


def silence_of(entries: Sequence[Entry]) -> str:
    return f"word from {short_list(entries, lambda entry: entry.node.name)}, gone silent"


def gave_up(seconds: float, waiting_for: str) -> str:
    return f"gave up after {seconds:g} s waiting for {waiting_for}"


class Wait:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.what = ""
        self._since = 0.0
        self._adrift_since: float | None = 0.0
        self._said, self._said_at = "", NEVER

    def update(self, what: str, *, viable: bool) -> None:
        """In a viable group the coordinator keeps the deadlines, and a spare waits while the job lasts."""
        now = self._context.clock.awake
        if not self.what or viable != (self._adrift_since is None):
            self._since = now
        self.what = what
        if viable:
            self._adrift_since = None
        elif self._adrift_since is None:
            self._adrift_since = now

    def tick(self) -> str | None:
        """The reason to give up, if it is time to."""
        context = self._context
        patience = context.timeouts.join + (0.0 if context.ledger.job_state else context.timeouts.arrival)
        if self._adrift_since is not None and context.clock.reached(self._adrift_since + patience):
            return gave_up(context.timeouts.join, self.what)
        pause = REMINDER if self.what == self._said else QUIET
        if self.what and context.clock.awake >= max(self._since + QUIET, self._said_at + pause):
            self._said, self._said_at = self.what, context.clock.awake
            context.say(f"waiting for {self.what}")
        return None
