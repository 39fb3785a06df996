"""A coordinator's dealings with the arbiter: taking the office, recording job states, and reading the news.

The office keeps coordinators from duelling and lets newcomers find the job. Safety needs only that the
record never goes back within a run; see `consensus`.
"""

from msgspec.structs import replace

from reconvene.constants import LOOPBACK
from reconvene.errors import NEVER_FORMED, NODE_LOST, USAGE
from reconvene.membership import admission, arbiter, directory
from reconvene.membership import events as e
from reconvene.membership.arbiter import Books, Office, Record
from reconvene.membership.consensus import NEVER
from reconvene.membership.context import Context
from reconvene.membership.coordinator import Coordinator
from reconvene.membership.knocker import RETRY, TAKEOVER, Listing
from reconvene.membership.model import Outcome, Value
from reconvene.membership.search import ANSWER_MARGIN, MAX_CALLS, Search
from reconvene.membership.state import Roster
from reconvene.reasons import Code

# An answer that takes longer is an outage, until it comes.
PATIENCE = 1.0


class Superseded(Value, frozen=True):
    """This node's run is over for it, and it looks for the job anew."""

    reason: str


class Late(Value, frozen=True):
    """For this node alone. Those who follow it may be in another position."""

    outcome: Outcome


Verdict = Record | Superseded | Late | Outcome | None


class Advocate:
    def __init__(self, context: Context, listing: Listing) -> None:
        self._context = context
        self._listing = listing
        self._books = Books()
        self._asked_at = NEVER
        self._asked_in: str | None = None
        """Our run when the open question was put. None if there is none."""
        self._stale = False
        self._failed = False
        self._holder_since = self._record_since = 0.0
        self._roster = Roster()

    def tick(self, coordinator: Coordinator, search: Search) -> None:
        context, clock = self._context, self._context.clock
        if self._asked_in is not None:
            if not coordinator.arbiter_trouble and clock.reached(self._asked_at + PATIENCE):
                self._report_trouble(coordinator, "no answer")
            return
        is_our_turn = not context.ledger.run or search.has_no_senior
        if not is_our_turn and not clock.reached(coordinator.out_of_office_since + TAKEOVER):
            return
        swap = self._wanted_swap(coordinator)
        refresh = min(directory.REFRESH, context.ledger.policy.heartbeat_timeout / 3)
        pause = refresh if coordinator.has_mandate else RETRY
        if ((swap.office or swap.record) and not self._failed) or clock.reached(self._asked_at + pause):
            self._asked_at, self._asked_in = clock.awake, context.ledger.run
            context.effects.append(e.Petition(swap))

    def withdraw(self) -> None:
        """The office is left to lapse, or to be taken by one who sees that we no longer want it."""
        self._stale = self._asked_in is not None
        self._asked_at = NEVER

    def note(self, answer: arbiter.Answer) -> None:
        """All that is done with an answer once this node follows another."""
        self._asked_in, self._stale = None, False
        self._failed = isinstance(answer, arbiter.Unavailable)
        if isinstance(answer, Books):
            self._keep(answer)

    def answered(self, answer: arbiter.Answer, coordinator: Coordinator, search: Search) -> Verdict:
        ledger = self._context.ledger
        stale = self._stale or self._asked_in != ledger.run
        self.note(answer)
        coordinator.review_soon()
        if isinstance(answer, arbiter.Unavailable):
            self._report_trouble(coordinator, answer.reason)
            is_final = answer.denied and not (ledger.run or self._context.former_run)
            return (
                Outcome(USAGE, Code.TEXT(text=f"cannot use {coordinator.arbiter_trouble}"))
                if is_final
                else None
            )
        if stale:
            self._asked_at = NEVER
            return None
        holder = answer.office
        if coordinator.arbiter_trouble:
            coordinator.arbiter_trouble, coordinator.obstacle = "", "the job's coordinator"
        coordinator.has_mandate = holder is not None and holder.id == self._context.node.id
        if holder and not coordinator.has_mandate:
            if holder.confined and holder.host != self._context.node.host:
                return Outcome(
                    USAGE, Code.TEXT(text=admission.etcd_on_loopback(holder.host, self._context.node.host))
                )
            search.call(holder.address, holder.port)
        return self._in_a_run(coordinator) if ledger.run else self._without_a_run(coordinator, search)

    def _report_trouble(self, coordinator: Coordinator, reason: str) -> None:
        coordinator.arbiter_trouble = coordinator.obstacle = f"etcd at {self._listing.endpoint}: {reason}"
        coordinator.has_mandate, coordinator.too_early = False, True
        coordinator.review_soon()

    def _keep(self, books: Books) -> None:
        before, now = self._books, self._context.clock.awake
        if not (books.office and before.office and books.office.id == before.office.id):
            self._holder_since = now
        if books.record and books.revisions[1] != before.revisions[1]:
            self._record_since = now
            if not before.record or books.record.job_state.roster != before.record.job_state.roster:
                self._roster = books.record.job_state.unpack_roster()
        self._books = books

    def _wanted_swap(self, coordinator: Coordinator) -> arbiter.Swap:
        context, books = self._context, self._books
        ledger, node, holder = context.ledger, context.node, books.office
        recorded = books.record and books.record.job_state
        is_behind = (
            recorded and ledger.run and (recorded.run != ledger.run or recorded.number > ledger.number)
        )
        if books == Books() or is_behind or (ledger.run and node.id not in ledger.voters):
            return arbiter.Swap(books)
        willing = [seat.node for seat in coordinator.seats.present.values() if not seat.state.leaving]
        enough = ledger.policy.is_met_by(willing)
        ours = Office(node.id, node.host, node.port, ledger.run, enough, self._listing.confined)
        if holder and holder.id != node.id and not self._displaces(ours, holder, coordinator):
            return arbiter.Swap(books)
        # After an outage, the record lacks what all the members have decided without it.
        lacking = ledger.job_state if not recorded or recorded.number < ledger.number else None
        job_state = coordinator.motion or lacking
        record = Record(job_state, ledger.age) if job_state else None
        is_listed = holder is not None and replace(holder, address="") == ours
        return arbiter.Swap(books, None if is_listed else ours, record, renews=True)

    def _displaces(self, ours: Office, holder: Office, coordinator: Coordinator) -> bool:
        ledger, record = self._context.ledger, self._books.record
        on_roster = (entry.node.id for entry in self._roster.entries)
        has_left = holder.run and record and (record.job_state.outcome or holder.id not in on_roster)
        if has_left or holder.id in ledger.dead or holder.id in coordinator.seats.present:
            return True
        if ours.enough:
            return not holder.enough or bool(ours.run and not holder.run)
        # Two groups that are too small take turns, until one can reach and follow the other.
        waited = self._context.clock.awake > self._holder_since + ledger.policy.heartbeat_timeout
        return waited and not holder.enough and not (ours.run and holder.run)

    def _in_a_run(self, coordinator: Coordinator) -> Verdict:
        context, ledger, books = self._context, self._context.ledger, self._books
        if books.record and books.record.job_state.run != ledger.run:
            return Superseded("etcd has another run of this job on record; this one stops and joins it")
        if books.record and books.record.job_state.number > ledger.number:
            return books.record
        if context.node.id in ledger.voters or (books.office and books.office.enough and books.office.run):
            return None
        if context.clock.reached(
            coordinator.out_of_office_since + ledger.policy.heartbeat_timeout + ANSWER_MARGIN
        ):
            return Superseded("too few of the job's members are left, so this node looks for others")
        return None

    def _without_a_run(self, coordinator: Coordinator, search: Search) -> Verdict:
        context, record = self._context, self._books.record
        coordinator.may_found, coordinator.too_early = coordinator.has_mandate, False
        coordinator.hint, coordinator.is_unfinished = "", bool(record and not record.job_state.outcome)
        if record is None:
            return None
        if any(entry.node.id == context.node.id for entry in self._roster.entries):
            return record
        if record.job_state.outcome:
            return self._after_the_end(coordinator, record.job_state.run, record.job_state.outcome)
        if coordinator.has_mandate:
            # The run may be alive and only cut off from etcd.
            quiet_since = max(self._holder_since, self._record_since)
            patience = context.ledger.policy.heartbeat_timeout + ANSWER_MARGIN
            coordinator.too_early = not context.clock.reached(quiet_since + patience)
            for entry in self._roster.entries[:MAX_CALLS]:
                if entry.address != LOOPBACK or entry.node.host == context.node.host:
                    search.call(entry.address, entry.node.port)
                else:
                    search.call(record.address, entry.node.port)
        return None

    def _after_the_end(self, coordinator: Coordinator, run: str, outcome: Outcome) -> Verdict:
        context, seats = self._context, coordinator.seats
        ending = f"ended with status {outcome.status}: {outcome.reason}" if outcome.status else "succeeded"
        if context.former_run:
            elsewhere = Outcome(NODE_LOST, Code.TEXT(text=f"the job went on without this node, and {ending}"))
            return Late(outcome if run == context.former_run else elsewhere)
        coordinator.hint = f"etcd has on record that the last run with this id {ending}"
        present, policy = [seat.node for seat in seats.present.values()], context.ledger.policy
        if outcome.status or admission.is_rerun(present, policy, self._roster):
            return None
        coordinator.too_early = True
        last_call = min(admission.last_call(0, policy, context.timeouts), context.timeouts.join)
        if coordinator.has_mandate and context.clock.reached(seats.last_arrival + last_call):
            reason = "the job had succeeded before this node came; to run it again, give another --rdzv-id"
            return Outcome(NEVER_FORMED, Code.TEXT(text=reason))
        return None
