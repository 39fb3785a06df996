"""The role that proposes job states.

Every node that follows no one coordinates, if only itself. It is in office once the nodes that
follow it could decide. Until then, its `Search` looks for a better coordinator to follow.

Messages only record what they say. `review` acts on all of it at once, so the work for each message
stays constant in a job of any size.
"""

from reconvene.constants import HEARTBEAT
from reconvene.membership import founding, penalties, policy, ranks, waiting
from reconvene.membership import messages as m
from reconvene.membership.consensus import NEVER, Round
from reconvene.membership.context import OWN_LINK, Context
from reconvene.membership.review import Review
from reconvene.membership.seats import Seat, Seats
from reconvene.membership.stack_request import StackRequest
from reconvene.membership.state import Ballot, Entry, JobState, Proposal
from reconvene.membership.stragglers import Stragglers

# A review looks at every node, so a larger job has them less often.
REVIEW_DELAY_PER_NODE = 1e-5


class Coordinator:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._clock = context.clock
        self._ledger = context.ledger
        self.seats = Seats(context)
        self.stack_request = StackRequest(context, self.seats)
        self._stragglers = Stragglers(context, self.seats)
        self.may_found = False
        self.too_early = False
        """A run that exists may not have made itself known yet, or these nodes may be late for one."""
        self.obstacle = "the job's coordinator"
        """What keeps it from founding or joining a run."""
        self.hint = ""
        self.is_unfinished = False
        """The arbiter has a run on record that never ended."""
        self.has_mandate = False
        """It holds the arbiter's office."""
        self.motion: JobState | None = None
        """Decided as soon as the arbiter has recorded it."""
        self.arbiter_trouble = ""
        self.in_office = False
        self.out_of_office_since = self._clock.awake
        self.missing: list[Entry] = []
        """Voters that neither follow it nor are known to be dead."""
        self._round: Round | None = None
        self._highest = self._ledger.promised[0]
        self._since = self._clock.awake
        self._had_outage = False
        self._next_pulse = NEVER
        self._clock.wake_in(0)

    @property
    def can_be_followed(self) -> bool:
        return self._context.node.id in self._ledger.voters if self._ledger.run else self.may_found

    def receive(self, link: int, message: m.ToCoordinator) -> None:
        if seat := self.seats.by_link.get(link):
            seat.heard = self._clock.awake
            if isinstance(message, m.Alive):
                self.seats.hear_echo(seat, message)
                return
            self._note(seat, message)
        elif isinstance(message, m.Join):
            ahead = message.run not in ("", self._ledger.run) or message.number > self._ledger.number
            if link != OWN_LINK and (ahead or not self.can_be_followed):
                self._context.close(link)
                return
            self.seats.arrive(link, message)
            self._had_outage |= link != OWN_LINK and message.node.id in self._ledger.voters
        self.review_soon()

    def disconnect(self, link: int) -> None:
        self.seats.drop(link)
        self.review_soon()

    def review_soon(self) -> None:
        self._clock.wake_in(len(self.seats.present) * REVIEW_DELAY_PER_NODE)

    def review(self) -> JobState | None:
        """The next job state, once it is decided. The caller learns it, and then calls `announce`."""
        self.seats.drop_silent()
        ledger, present = self._ledger, self.seats.present
        ledger.dead.update(id for seat in present.values() for id in seat.state.dead)
        self.missing = [e for id, e in ledger.voters.items() if id not in present and id not in ledger.dead]
        in_office = bool(ledger.run) and self.can_be_followed and ledger.is_decisive(present, ledger.voters)
        if ledger.policy.uses_etcd and not self.has_mandate:
            in_office = in_office and ledger.is_everyone(present)
        if in_office or self.in_office:
            self.out_of_office_since = self._clock.awake
        if in_office != self.in_office:
            self.in_office, self._next_pulse = in_office, NEVER
            if own := self.seats.by_link.get(OWN_LINK):
                own.greeted = False  # While it was alone, it was given no assignment.
            if in_office and ledger.roster.entries[0].node.id != self._context.node.id:
                self._context.say("this node coordinates the job now")
        self._greet([seat for seat in present.values() if not seat.greeted])
        job_state = None
        if in_office:
            job_state = self._deliberate()
        elif not ledger.run and self.may_found and not self.too_early:
            job_state = founding.found(self._context, self.seats, is_unfinished=self.is_unfinished)
        if not ledger.policy.uses_etcd:
            return job_state
        self.motion = job_state
        can_do_without = self._round is not None and self._round.is_unanimous(ledger)
        return job_state if self.arbiter_trouble and can_do_without else None

    def has_proposed(self, job_state: JobState) -> bool:
        proposal = self._round.proposal if self._round else None
        return job_state == (proposal.job_state if proposal else self.motion)

    def announce(self, *, news: bool) -> None:
        """Pass on the ledger's new job state. It is news unless we proposed it ourselves."""
        voted = self._round.votes if self._round and not news else set()
        inherited = self._round is not None and self._round.inherited() is not None
        if news or inherited:
            self.seats.vouched_elsewhere = self._clock.awake
        self._round, self.motion, self._highest, self._had_outage = None, None, 0, False
        self._since, self._next_pulse = self._clock.awake, NEVER
        for id, seat in self.seats.present.items():
            seat.undecided = False
            seat.number = self._ledger.number if id in voted or seat.link == OWN_LINK else seat.number
        self._greet(list(self.seats.present.values()))
        self.review_soon()

    def pulse(self) -> None:
        if not self._clock.reached(self._next_pulse):
            return
        self._next_pulse = self._clock.awake + HEARTBEAT
        self._clock.wake_in(HEARTBEAT)
        self._stragglers.tick()
        self._pulse(list(self.seats.present.values()))
        if self._round is None:
            self.seats.forget_gone()

    def _note(self, seat: Seat, message: m.ToCoordinator) -> None:
        match message:
            case m.NodeState():
                if not seat.state.failure or seat.state.pause != message.pause:
                    seat.failure_seen = self._clock.awake
                if not seat.state.stalled:
                    seat.stall_seen = self._clock.awake
                seat.state = message
            case m.Promise(number, ballot, accepted) if round := self._round_for(number, ballot):
                round.promises[seat.node.id] = accepted
            case m.Vote(number, ballot) if round := self._round_for(number, ballot):
                round.votes.add(seat.node.id)

    def _round_for(self, number: int, ballot: Ballot) -> Round | None:
        if self._round is None or number != self._ledger.number + 1:
            return None
        if ballot > self._round.ballot:
            self._highest, self._round = ballot[0], None
        return self._round if self._round and ballot == self._round.ballot else None

    def _deliberate(self) -> JobState | None:
        ledger, round = self._ledger, self._round
        silent = {entry.node.id for entry in self.missing if self._clock.reached(self._silent_at(entry))}
        if round and round.proposal:
            return round.proposal.job_state if ledger.is_decisive(round.votes, silent) else None
        if len(silent) < len(self.missing) or (round and not ledger.is_decisive(round.promises, silent)):
            return None
        # Asked again after the promises, by which time a node that died with its workers is known as lost.
        review = Review(self._context, self.seats, self.stack_request, silent, self._since, self._had_outage)
        job_state = (round and round.inherited()) or policy.successor(review)
        if round and job_state:
            round.proposal = Proposal(round.ballot, job_state)
        elif job_state or any(seat.undecided for seat in self._voting_seats()):
            self._highest += 1
            self._round = Round((self._highest, self._context.node.id))
        else:
            self._round = None
        self._ask(self._voting_seats())
        return None

    def _silent_at(self, entry: Entry) -> float:
        seat = self.seats.known.get(entry.node.id)
        return (
            max(seat.heard if seat else NEVER, self.seats.vouched_elsewhere)
            + self._ledger.policy.heartbeat_timeout
        )

    def _voting_seats(self) -> list[Seat]:
        return [seat for id, seat in self.seats.present.items() if id in self._ledger.voters]

    def _ask(self, seats: list[Seat]) -> None:
        if (round := self._round) and (job_state := self._ledger.job_state):
            question: m.ToMember = m.Canvass(job_state.number + 1, round.ballot)
            if round.proposal:
                question = m.Propose(round.proposal.in_brief(job_state))
            for seat in seats:
                self._context.send(seat.link, question)

    def _greet(self, seats: list[Seat]) -> None:
        """Bring these up to date."""
        if not seats:
            return
        ledger = self._ledger
        if job_state := ledger.job_state:
            lone = not self.in_office and len(self.seats.present) == 1
            assignments = {} if lone else ranks.assign(job_state, ledger.roster)
            for seat in seats:
                entry = ledger.voters.get(seat.node.id)
                news = job_state if seat.number < job_state.number else None
                rank, assignment = entry.node_rank if entry else None, assignments.get(seat.node.id)
                self._context.send(seat.link, m.Commit(news, job_state.number, ledger.age, rank, assignment))
                seat.number = job_state.number
            self._ask([seat for seat in seats if seat.node.id in ledger.voters])
        for seat in seats:
            seat.greeted = True
        if self._next_pulse > self._clock.awake:
            self._pulse(seats)

    def _pulse(self, seats: list[Seat]) -> None:
        ledger, now = self._ledger, self._clock.now
        # A vote that was cast elsewhere may have been decisive, so its caster vouches for nothing.
        vouched = {
            seat.node.id: now if seat.link == OWN_LINK else seat.echoed
            for seat in self._voting_seats()
            if not seat.undecided
        }
        remaining = ledger.lease_from(vouched) - now
        if remaining > 0:
            ledger.vouched = self._clock.awake
        members, viable = self._waiting_for()
        spares = self.seats.spares
        for seat in seats:
            lease = (now if seat.link == OWN_LINK else seat.stamp) + remaining
            is_spare = self.in_office and seat.node.id not in ledger.voters
            waiting_for = self._spare_waits_for(seat) if is_spare else members
            self._context.send(
                seat.link, m.Pulse(now, lease, waiting_for, viable, spares, self._stragglers.remark)
            )

    def _waiting_for(self) -> tuple[str, bool]:
        """And whether the wait is in a viable group."""
        context, ledger, present = self._context, self._ledger, self.seats.present
        if self.arbiter_trouble and (self.motion or not self.in_office):
            return self.arbiter_trouble + (
                "; without it, every member must be here" if ledger.run else ""
            ), False
        if not ledger.job_state:
            if present and all(seat.join.veteran for seat in present.values()) and not self.is_unfinished:
                cut_off = "the job that this node was cut off from, or a new node to start it again with"
                return cut_off if self.may_found else f"{cut_off}; {self.obstacle}", False
            if not self.may_found:
                return self.obstacle, False
            if len(present) >= ledger.policy.max_nodes:
                return "", True
            short = not ledger.policy.is_met_by([seat.node for seat in present.values()], founding=True)
            text = waiting.headcount(context, self.seats) if short or not ledger.policy.start_slots else ""
            return f"{text}; {self.hint}" if self.hint and (short or self.too_early) else text, not short
        if not self.in_office and ledger.policy.uses_etcd:
            return self.obstacle, False
        if not self.in_office:
            silence = waiting.silence_of(self.missing) if self.missing else "the job's other nodes"
            return f"{silence}: too few are here to go on safely", False
        if self.missing:
            return waiting.silence_of(self.missing), True
        if not (ledger.job_state.store or ledger.policy.is_met_by([e.node for e in ledger.voters.values()])):
            return waiting.headcount(context, self.seats), True
        if ledger.job_state.store:
            return "", True
        if unprepared := waiting.unprepared(context, self.seats):
            return unprepared if self._clock.awake - self._since >= waiting.SLOW_PREPARATION else "", True
        return waiting.busy_workers(context, self.seats), True

    def _spare_waits_for(self, seat: Seat) -> str:
        assert self._ledger.job_state
        if strikes := penalties.cooling(self._ledger.job_state, self._ledger.age).get(seat.node.host):
            return f"a cool-down to end: {penalties.describe(strikes)}"
        return "a place in the job: this node is a spare" if seat.state.loaded else ""
