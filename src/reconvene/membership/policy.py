"""What the next decree should be, if any. Nothing here matters for safety."""

import signal
from collections.abc import Collection

from msgspec.structs import replace

from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.membership import admission, penalties, ranks, selection
from reconvene.membership.context import Context
from reconvene.membership.decree import Decree, Entry, Roster
from reconvene.membership.model import STORE_RANK, Failure, Outcome
from reconvene.membership.seats import Seat, Seats
from reconvene.membership.waiting import gave_up, headcount, silence_of, unprepared
from reconvene.membership.wording import count, some

# How long a failure waits to turn out as the consequence of another.
SETTLE = 3.0
# How long a killed worker waits for its agent to follow, as when a host is shut down.
SETTLE_KILLED = 0.1
SETTLE_KILLED_IF_FINAL = 1.0
MAX_COMMANDS = 4096


def found(context: Context, seats: Seats) -> Decree | None:
    terms, present = context.ledger.terms, list(seats.present.values())
    # Nodes that were cut off from a run cannot tell whether it finished, so they start none on their own.
    if len(present) < terms.min_nodes or all(seat.join.veteran for seat in present):
        return None
    last_call = seats.last_arrival + admission.last_call(len(present), terms, context.timings)
    if not context.clock.reached(min(last_call, context.timings.join)):
        return None
    members = sorted(present[: terms.max_nodes], key=lambda seat: ranks.founding_order(seat.node))
    return Decree(context.node.id, 1, terms, _roster(context, members))


def _roster(context: Context, members: list[Seat]) -> bytes:
    ledger = context.ledger
    entries = ranks.enrol([seat.join for seat in members], context.node.id, ledger.voters)
    commands = dict.fromkeys([*ledger.roster.commands, *(seat.node.command for seat in members)])
    return Roster(entries, tuple(commands)[-MAX_COMMANDS:]).pack()


class Review:
    """One look at a run in which every voter is present, dead or silent."""

    def __init__(
        self, context: Context, seats: Seats, silent: Collection[str], since: float, had_outage: bool
    ) -> None:
        assert context.ledger.decree
        self._context = context
        self._ledger = context.ledger
        self._clock = context.clock
        self._decree = context.ledger.decree
        self._terms = self._decree.terms
        self._seats = seats
        self._silent = silent
        self._since = since
        self._had_outage = had_outage
        self._staying = {id: seat for id, seat in seats.present.items() if not seat.state.leaving}
        self._gone = [entry for id, entry in self._ledger.voters.items() if id not in self._staying]

    def successor(self) -> Decree | None:
        decree = self._while_running() if self._decree.store else self._while_paused()
        return decree and replace(decree, number=self._decree.number + 1)

    def _while_running(self) -> Decree | None:
        decree, voters = self._decree, self._ledger.voters
        known = filter(None, map(self._seats.known.get, voters))
        started = [seat for seat in known if seat.state.generation == decree.generation]
        failed = [seat for seat in started if seat.state.failure]
        exited = {seat.node.id for seat in started if seat.state.exited}
        if failed:
            return self._after_failure(failed, all_exited=len(exited) == len(voters))
        if len(exited) == len(voters):
            return replace(decree, outcome=Outcome(0))
        if (
            self._gone
            and len(started) == len(voters)
            and all(entry.node.id in exited for entry in self._gone)
        ):
            rest = tuple(entry for id, entry in voters.items() if id in self._staying)
            roster = replace(self._ledger.roster, entries=rest).pack()
            return replace(decree, roster=roster, winding_down=True, reason="")
        if self._gone:
            return self._ride_out() if self._could_return() else self._regroup(decree, self._losses())
        has_room = len(voters) < min(self._terms.max_nodes, len(self._staying))
        if has_room and not exited and not decree.winding_down:
            joiners = [seat.node.name for seat in self._choose(decree) if seat.node.id not in voters]
            if joiners:
                return self._regroup(decree, f"{some(joiners)} joined")
        return None

    def _could_return(self) -> bool:
        """Leaving silent nodes out only helps if the job can go on without them."""
        only_silent = all(entry.node.id in self._silent for entry in self._gone)
        return only_silent and len(self._staying) < self._terms.min_nodes

    def _ride_out(self) -> Decree | None:
        known = self._seats.known
        heard = min(known[e.node.id].heard if e.node.id in known else self._since for e in self._gone)
        return self._give_up(heard, silence_of(self._gone))

    def _after_failure(self, failed: list[Seat], *, all_exited: bool) -> Decree | None:
        decree = self._decree
        failed.sort(key=lambda seat: seat.failure_seen)
        cause = min(filter(None, (seat.state.failure for seat in failed)), key=lambda f: f.maybe_consequence)
        fatal = cause.status in self._terms.fatal_exit_codes
        final = fatal or decree.restarts >= self._terms.max_restarts
        if self._gone and not (fatal and not cause.maybe_consequence and cause.exit_code > 0):
            return self._regroup(decree, self._losses())
        if not self._clock.reached(failed[0].failure_seen + self._settle(cause, all_exited, final)):
            return None
        if cause.maybe_consequence and self._had_outage:
            return self._regroup(decree, f"{cause.headline}, after an outage")
        if not final:
            charged = penalties.charge(decree, cause, self._ledger.age)
            return self._regroup(charged, charged.reason)
        after = f", after {count(decree.restarts, 'restart')}" if decree.restarts else ""
        note = ", which --fatal-exit-codes lists" if fatal else after
        others = {rank for seat in failed for rank in seat.state.failed_ranks} - {cause.rank, STORE_RANK}
        return replace(
            decree, outcome=Outcome(cause.status, cause.headline + note, cause, tuple(sorted(others)))
        )

    def _settle(self, cause: Failure, all_exited: bool, final: bool) -> float:
        if cause.maybe_consequence:
            return 0.0 if all_exited else SETTLE
        if len(self._ledger.voters) > 1 and -cause.exit_code in (signal.SIGKILL, signal.SIGTERM):
            return SETTLE_KILLED_IF_FINAL if final else SETTLE_KILLED
        return 0.0

    def _while_paused(self) -> Decree | None:
        decree, voters = self._decree, self._ledger.voters
        members = self._choose(decree)
        if self._gone or {seat.node.id for seat in members} != voters.keys():
            joiners = some([seat.node.name for seat in members if seat.node.id not in voters])
            return self._regroup(decree, self._losses() or (joiners and f"{joiners} joined"))
        if len(members) < self._terms.min_nodes:
            return self._give_up(self._since, headcount(self._context, self._seats))
        if slow := unprepared(self._context, self._seats):
            return self._give_up(self._since, slow)
        if len(members) < self._terms.max_nodes and self._seats.spares_are_on_their_way():
            return None
        age = self._ledger.age
        if not self._clock.reached(self._clock.awake + decree.resume - age):
            return None
        store = members[0].state.store
        return replace(decree, generation=decree.generation + 1, store=store, started=age, gaps=(), reason="")

    def _regroup(self, decree: Decree, reason: str) -> Decree:
        # A host whose network comes and goes would otherwise restart the job without end.
        unreachable = {entry.node.host for entry in self._gone if entry.node.id in self._silent}
        unreachable -= {seat.node.host for seat in self._staying.values()}
        decree = penalties.strike(decree, sorted(unreachable), self._ledger.age)
        places = selection.places(decree, self._ledger, self._staying)
        members = list(filter(None, places))
        goodbyes = [
            seat.state.leaving for id, seat in self._seats.present.items() if id in self._ledger.voters
        ]
        if len(members) < self._terms.min_nodes and (goodbye := next(filter(None, goodbyes), None)):
            return replace(self._decree, outcome=goodbye)
        hosts_now = {entry.node.host for entry in self._ledger.roster.entries}
        benched = hosts_now - {seat.node.host for seat in members}
        cooling = penalties.cooling(decree, self._ledger.age)
        notes = [
            reason,
            *(penalties.describe(strikes) for host, strikes in cooling.items() if host in benched),
        ]
        return replace(
            decree,
            roster=_roster(self._context, members),
            gaps=tuple(i for i, seat in enumerate(places) if seat is None),
            reason="; ".join(filter(None, notes)),
            store=None,
            winding_down=False,
        )

    def _choose(self, decree: Decree) -> list[Seat]:
        return list(filter(None, selection.places(decree, self._ledger, self._staying)))

    def _losses(self) -> str:
        def describe(entry: Entry) -> str:
            if (seat := self._seats.present.get(entry.node.id)) and seat.state.leaving:
                return seat.state.leaving.reason
            why = f"silent for {self._terms.silence:g} s" if entry.node.id in self._silent else "it has ended"
            return f"lost {entry.node.name}: {why}"

        return some(self._gone, describe)

    def _give_up(self, since: float, waiting_for: str) -> Decree | None:
        if not self._clock.reached(since + self._context.timings.join):
            return None
        status = NODE_LOST if self._decree.generation else NEVER_FORMED
        return replace(self._decree, outcome=Outcome(status, gave_up(self._context, waiting_for)))
