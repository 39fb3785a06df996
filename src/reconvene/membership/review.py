"""One look at a run in which every voter is present, dead or silent, and the pause that may come of it."""

import math
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.membership import penalties, ranks, selection
from reconvene.membership.context import Context
from reconvene.membership.model import NO_RANK, Failure, FailureKind, LoopStage, Outcome
from reconvene.membership.seats import Seat, Seats
from reconvene.membership.stack_request import StackRequest
from reconvene.membership.state import Entry, JobState
from reconvene.membership.waiting import gave_up
from reconvene.reasons import Code
from reconvene.text import short_list

LOADING_PATIENCE = 60.0


class Review:
    def __init__(
        self,
        context: Context,
        seats: Seats,
        stack_request: StackRequest,
        silent: Collection[str],
        since: float,
        had_outage: bool,
    ) -> None:
        assert context.ledger.job_state
        self.context = context
        self.ledger = context.ledger
        self.job_state = context.ledger.job_state
        self.policy = self.job_state.policy
        self.seats = seats
        self.stack_request = stack_request
        self.silent = silent
        self.since = since
        """When the coordinator learned the job state."""
        # A coordinator that is done hands over as it leaves, which is no excuse to run the job again.
        self.had_outage = had_outage and not self.job_state.winding_down
        self.staying = {id: seat for id, seat in seats.present.items() if not seat.state.leaving}
        self.gone = [entry for id, entry in self.ledger.voters.items() if id not in self.staying]
        self.goodbyes = {id: seat.state.goodbye for id, seat in self.staying.items() if seat.state.goodbye}
        """Of nodes that would go once the state is safe."""

    def leaves_with_success(self, entry: Entry) -> bool:
        """Tells whether a voter's workers have succeeded, and it will not wait for the others any longer."""
        seat = self.seats.present.get(entry.node.id)
        return bool(seat and seat.state.leaving and not seat.state.leaving.status)

    def suffice(self, seats: Iterable[Seat]) -> bool:
        return self.policy.is_met_by([seat.node for seat in seats])

    def members(self) -> list[Seat]:
        return list(
            filter(None, selection.places(self.job_state, self.ledger, self._without_laggards(self.staying)))
        )

    def _without_laggards(self, willing: dict[str, Seat]) -> dict[str, Seat]:
        """Nodes whose imports hang are left out, if the job can start without them. They join when loaded."""
        loaded = {id: seat for id, seat in willing.items() if seat.state.loaded}
        patience = min(LOADING_PATIENCE, self.context.timeouts.join)
        can_do = self.suffice(loaded.values()) and len(loaded) < len(willing) and not self.job_state.store
        return loaded if can_do and self.context.clock.reached(self.since + patience) else willing

    def joiners(self, members: list[Seat]) -> str:
        names = [seat.node.name for seat in members if seat.node.id not in self.ledger.voters]
        return f"{short_list(names)} joined" if names else ""

    def losses(self) -> str:
        def describe(entry: Entry) -> str:
            if (seat := self.seats.present.get(entry.node.id)) and seat.state.leaving:
                return str(seat.state.leaving.reason)
            why = (
                f"silent for {self.policy.heartbeat_timeout:g} s"
                if entry.node.id in self.silent
                else "it has ended"
            )
            return f"lost {entry.node.name}: {why}"

        return short_list(self.gone, describe)

    def _lost_node(self) -> Failure | None:
        lost = (entry.node for entry in self.gone if entry.node.id not in self.seats.present)
        return next(
            (Failure(NO_RANK, NO_RANK, node.host, node.pid, 0, kind=FailureKind.NODE_LOST) for node in lost),
            None,
        )

    def last_goodbye(self) -> Outcome | None:
        """How the job ends, if it cannot or must not go on without those who want to go."""
        final = [goodbye for goodbye in self.goodbyes.values() if goodbye.ends_job]
        if not self.suffice(seat for id, seat in self.staying.items() if id not in self.goodbyes):
            final += self.goodbyes.values()
        return final[0].outcome if final else None

    @property
    def has_returned(self) -> bool:
        """Tells whether an elastic function has been allowed to return in the latest generation."""
        return self.job_state.released[0] == self.job_state.generation > 0

    def without_survivor(self) -> JobState:
        """Ends a job that must not start all its workers again."""
        return self.end(
            Outcome(1, Code.TEXT(text="; ".join(filter(None, [self.job_state.reason, "no worker is left"]))))
        )

    def end(self, outcome: Outcome) -> JobState:
        return replace(self.job_state, outcome=outcome)

    def give_up(self, since: float, waiting_for: str, at_most: float = math.inf) -> JobState | None:
        patience = min(self.context.timeouts.join, at_most)
        if not self.context.clock.reached(since + patience):
            return None
        status = NODE_LOST if self.job_state.generation else NEVER_FORMED
        return self.end(Outcome(status, Code.TEXT(text=gave_up(patience, waiting_for))))

    def regroup(self, reason: str, charged: JobState | None = None) -> JobState:
        """A pause, or the end if that is what a goodbye leads to."""
        ledger, last_goodbye = self.ledger, self.last_goodbye()
        # A job that has to stop goes on for one more commit, to save it.
        willing = {id: seat for id, seat in self.staying.items() if last_goodbye or id not in self.goodbyes}
        # A host whose network comes and goes would otherwise restart the job without end.
        unreachable = {entry.node.host for entry in self.gone if entry.node.id in self.silent}
        unreachable -= {seat.node.host for seat in willing.values()}
        job_state = penalties.strike(
            charged or penalties.credit(self.job_state, ledger.age), sorted(unreachable), ledger.age
        )
        places = selection.places(job_state, ledger, self._without_laggards(willing))
        members = list(filter(None, places))
        recovering = any(seat.state.summary.holds_state for seat in members)
        short = not self.suffice(members)
        if last_goodbye and (short or not recovering):
            return self.end(last_goodbye)
        leaving = (seat.state.leaving for id, seat in self.seats.present.items() if id in ledger.voters)
        if short and (outcome := next((each for each in leaving if each and each.status), None)):
            return self.end(outcome)
        has_run = self.job_state.store or self.job_state.recovering
        if self.policy.node_loss_counts_as_restart and self.gone and has_run and not recovering:
            if job_state.restarts >= self.policy.max_restarts:
                return self.end(Outcome(NODE_LOST, Code.TEXT(text=f"{reason}, and no restart is left")))
            job_state = replace(job_state, restarts=job_state.restarts + 1)
        # Workers whose elastic function has returned hold no state, but may be about to succeed.
        if (
            self.policy.fails_without_survivor
            and self.job_state.recovering
            and not (recovering or self.has_returned)
        ):
            return self.without_survivor()

        benched = {entry.node.host for entry in ledger.roster.entries} - {seat.node.host for seat in members}
        cooling = penalties.cooling(job_state, ledger.age)
        notes = [
            reason,
            short_list(
                [goodbye.outcome.reason for id, goodbye in self.goodbyes.items() if id not in willing]
            ),
            *(penalties.describe(strikes) for host, strikes in cooling.items() if host in benched),
        ]
        roster = ranks.enrol([seat.join for seat in members], self.context.node.id, ledger.roster)
        if any(seat.state.summary.declared for seat in members):
            roster = ranks.with_slots(roster, ledger.roster)
        idle = (s.node for s in members if s.node.id not in ledger.voters or job_state.is_idle(s.node))
        return replace(
            job_state,
            roster=roster.pack(),
            pause=job_state.number + 1,
            cause=job_state.cause or self._lost_node(),
            gaps=tuple(rank for rank, seat in enumerate(places) if seat is None),
            reason="; ".join(filter(None, notes)),
            leavers=tuple(
                id for id, seat in self.seats.present.items() if seat.state.leaving and seat.state.generation
            ),
            store=None,
            winding_down=False,
            recovering=recovering,
            shares={node.id: () for node in idle} if recovering else {},
            stage=LoopStage.OUTSIDE,
        )
