"""The role that proposes job states, and sends the heartbeats.

Every node that follows no one coordinates, if only itself. It has a quorum once its followers could decide.
Until then, its `LeaderDiscovery` looks for a better coordinator to follow.

Messages only record what they say. `review` acts on all of it at once, so the work for each message stays
constant in a job of any size.
"""

from msgspec.structs import replace

from reconvene.membership import messages as m
from reconvene.membership import progress
from reconvene.membership.clock import NEVER, heartbeat_interval
from reconvene.membership.consensus import PaxosRound
from reconvene.membership.context import OWN_LINK, BackendStatus, Context
from reconvene.membership.followers import Follower, FollowerTable, StackRequest
from reconvene.membership.members import JobMember
from reconvene.membership.model import Assignment, Leaver
from reconvene.membership.policy import departures, fixed_size, placement, restart, waiting
from reconvene.membership.policy.view import ClusterView
from reconvene.membership.stalls import StallReporter
from reconvene.membership.state import Ballot, JobState, Proposal
from reconvene.membership.stragglers import StragglerDetector
from reconvene.reasons import Code, Reason, joined

REVIEW_DELAY_PER_NODE = 1e-5  # A review looks at every node, so a larger job has them less often.


class Coordinator:
    """The proposer of Paxos. It asks `policy` what to propose, and `consensus` whether that is decided."""

    def __init__(self, context: Context, status: BackendStatus) -> None:
        self._context = context
        self._clock = context.clock
        self._acceptor = context.acceptor
        self.status = status
        self.followers = FollowerTable(context)
        self.stack_request = StackRequest(context, self.followers)
        self.has_quorum = False
        self.no_quorum_since = self._clock.awake
        self.missing: list[JobMember] = []  # The voters that neither follow it nor are known to be dead.
        self.pending_entry: JobState | None = None  # It is decided as soon as etcd has recorded it.
        self._stragglers = StragglerDetector(context, self.followers)
        self._stalls = StallReporter(context, self.followers, self.stack_request)
        self._assignments: dict[str, Assignment] | None = None
        self._round: PaxosRound | None = None
        self._highest_ballot = self._acceptor.promised[0]
        self._learned_at = self._clock.awake
        self._had_outage = False  # A member has had to connect anew since the last job state.
        self._announcement: str | None = None  # What the heartbeats pass on from node 0.
        self._progress: progress.RankProgress | None = None
        self._next_heartbeat = NEVER
        self._clock.wake_in(0)

    @property
    def can_be_followed(self) -> bool:
        """Tells whether this node is a voter, or the one that starts the run."""
        return self._context.is_voter if self._acceptor.run else self.status.may_bootstrap

    def update_status(self, status: BackendStatus) -> None:
        """Takes the news from the directory or etcd."""
        self.status = status
        self.review_soon()

    def note_obstacle(self, obstacle: Reason) -> None:
        """Takes note of what keeps this node from the job."""
        self.update_status(replace(self.status, obstacle=obstacle))

    def receive(self, link: int, message: m.ToCoordinator) -> None:
        """Records a message from a follower, or from a node that wants to be one."""
        if follower := self.followers.by_link.get(link):
            follower.heard_at = self._clock.awake
            match message:
                case m.HeartbeatAck():
                    self.followers.note_ack(follower, message)
                    return
                case m.NodeState():
                    self.followers.note_state(follower, message)
                case m.Promise(number, ballot, accepted) if round := self._round_for(number, ballot):
                    held = self._acceptor.job_state
                    round.promises[follower.node.id] = accepted.in_full(held) if accepted and held else None
                case m.Accepted(number, ballot) if round := self._round_for(number, ballot):
                    round.votes.add(follower.node.id)
        elif isinstance(message, m.Join):
            is_ahead = message.run not in ("", self._acceptor.run) or message.number > self._acceptor.number
            if link != OWN_LINK and (is_ahead or not self.can_be_followed):
                self._context.close(link)
                return
            self.followers.admit(link, message)
            self._had_outage |= link != OWN_LINK and message.node.id in self._acceptor.voters
        self.review_soon()

    def disconnect(self, link: int) -> None:
        """Records that a link has ended."""
        self.followers.drop(link)
        self.review_soon()

    def review_soon(self) -> None:
        """Asks for a tick, as something has changed."""
        self._clock.wake_in(len(self.followers.present) * REVIEW_DELAY_PER_NODE)

    def review(self) -> JobState | None:
        """Returns the next job state once it is decided. The caller learns it, and then calls `publish`."""
        self.followers.drop_silent()
        acceptor, present = self._acceptor, self.followers.present
        acceptor.note_deaths(id for follower in present.values() for id in follower.state.dead)
        voters = acceptor.voters.items()
        self.missing = [member for id, member in voters if id not in present and id not in acceptor.dead]
        self._update_quorum()
        self._greet()
        job_state = None
        if self.has_quorum:
            silent = {member.node.id for member in self.missing if self._is_silent(member)}
            self._update_announcement(silent)
            job_state = self._run_paxos(silent)
        elif not acceptor.run and self.status.may_bootstrap and not self.status.too_early:
            job_state = restart.first_job_state(self._context, self.followers, self.status)
        if not acceptor.policy.uses_etcd:
            return job_state
        self.pending_entry = job_state
        is_unanimous = self._round is not None and self._round.is_unanimous(acceptor)
        return job_state if self.status.etcd_trouble and is_unanimous else None

    def has_proposed(self, job_state: JobState) -> bool:
        """Tells whether this job state is the one that this coordinator is trying to decide."""
        proposal = self._round.proposal if self._round else None
        return job_state == (proposal.job_state if proposal else self.pending_entry)

    def publish(self, *, is_ours: bool) -> None:
        """Passes on the job state that this node has just learned, whether or not it proposed that itself."""
        voted = self._round.votes if self._round and is_ours else set()
        if not is_ours or (self._round and self._round.inherited()):
            self.followers.acked_elsewhere = self._clock.awake
        self._round, self.pending_entry, self._highest_ballot, self._had_outage = None, None, 0, False
        self._learned_at = self._clock.awake
        self._hurry_heartbeat()
        self._assignments = None
        for id, follower in self.followers.present.items():
            follower.undecided = follower.greeted = False
            follower.has_voted = id in voted
        self._greet()
        self.review_soon()

    def heartbeat(self) -> None:
        """Sends every follower a heartbeat, if one is due."""
        if not self._clock.reached(self._next_heartbeat):
            return
        interval = heartbeat_interval(len(self.followers.present), self._acceptor.policy.heartbeat_timeout)
        self._next_heartbeat = self._clock.awake + interval
        self._clock.wake_in(interval)
        self._stragglers.tick()
        if job_state := self._acceptor.job_state:
            heard = (follower.heard.progress for follower in self.followers.present.values())
            self._progress = progress.of_job((self._context.progress, *heard), job_state.generation)
        if self.has_quorum:
            self._stalls.tick()
        self._send_heartbeats(list(self.followers.present.values()))
        if self._round is None:
            self.followers.forget_gone()

    def _hurry_heartbeat(self) -> None:
        """Has the next heartbeat go out now. In a large job, that would hold the next job state up."""
        if self._acceptor.neighbours.is_small:
            self._next_heartbeat = NEVER

    def _update_quorum(self) -> None:
        context, acceptor = self._context, self._acceptor
        present, holds_key = self.followers.present, self.status.holds_leader_key
        has_quorum = context.is_voter and acceptor.could_decide(present, holds_key)
        if has_quorum or self.has_quorum:
            self.no_quorum_since = self._clock.awake
        if has_quorum != self.has_quorum:
            self.has_quorum, self._announcement = has_quorum, None
            self._hurry_heartbeat()
            if own := self.followers.by_link.get(OWN_LINK):
                own.greeted = False  # While it was alone, it was given no assignment.
            if has_quorum and acceptor.membership.members[0].node.id != context.node.id:
                context.say(Code.COORDINATES_NOW())

    def _is_silent(self, member: JobMember) -> bool:
        follower = self.followers.known.get(member.node.id)
        heard_at = follower.heard_at if follower else NEVER
        return self._acceptor.is_silent(heard_at, self.followers.acked_elsewhere)

    def _update_announcement(self, silent: set[str]) -> None:
        """Adopts node 0's announcement and no other, as a node that was cut off may bring a stale one."""
        first = next((id for id, member in self._acceptor.voters.items() if member.node_rank == 0), "")
        if follower := self.followers.present.get(first):
            self._announcement = follower.state.summary.announcement
        elif not first or first in silent or first in self._acceptor.dead:
            self._announcement = ""
        else:
            self._announcement = None  # It may be on its way here, and a takeover must not disturb workers.
        if self._announcement not in (None, self._context.announcement):
            self._next_heartbeat = NEVER

    def _round_for(self, number: int, ballot: Ballot) -> PaxosRound | None:
        """Returns the open round, if this answers it. A higher ballot is a refusal, which ends the round."""
        if self._round is None or number != self._acceptor.number + 1:
            return None
        if ballot > self._round.ballot:
            self._highest_ballot, self._round = ballot[0], None
        return self._round if self._round and ballot == self._round.ballot else None

    def _run_paxos(self, silent: set[str]) -> JobState | None:
        """Opens a round or moves it on a phase, and returns its proposal once the votes are decisive."""
        acceptor, round = self._acceptor, self._round
        if round and round.proposal:
            return round.proposal.job_state if acceptor.is_decisive(round.votes, silent) else None
        if len(silent) < len(self.missing) or (round and not acceptor.is_decisive(round.promises, silent)):
            return None
        # Policy is asked again after the promises, when a node that died with its workers is known as lost.
        view = ClusterView(
            self._context, self.followers, self.stack_request, silent, self._learned_at, self._had_outage
        )
        job_state = (round and round.inherited()) or restart.next_job_state(view)
        voters = self.followers.voters()
        if round and job_state:
            round.proposal = Proposal(round.ballot, job_state)
        elif job_state and self._is_start(job_state) and (ballot := acceptor.take_lowest_ballot()):
            self._round = PaxosRound(ballot, proposal=Proposal(ballot, job_state))
        elif job_state or any(follower.undecided for follower in voters):
            self._highest_ballot += 1
            self._round = PaxosRound((self._highest_ballot, self._context.node.id))
        else:
            self._round = None
        self._ask(voters)
        return None

    def _is_start(self, job_state: JobState) -> bool:
        """Tells whether a job state begins a generation, and so blames no one who may turn out to be lost."""
        current = self._acceptor.job_state
        return current is not None and job_state.generation > current.generation

    def _ask(self, voters: list[Follower]) -> None:
        """Sends the open round's Prepare, or its Accept once it has a proposal."""
        if (round := self._round) and (job_state := self._acceptor.job_state):
            question: m.ToFollower = m.Prepare(job_state.number + 1, round.ballot)
            if round.proposal:
                question = m.Accept(round.proposal.in_brief(job_state))
            for follower in voters:
                self._context.send(follower.link, question)

    def _greet(self) -> None:
        """Brings the followers up to date that are not, or as many as is possible between two heartbeats."""
        acceptor, followers = self._acceptor, self.followers.to_greet()
        if not followers:
            return
        if job_state := acceptor.job_state:
            is_alone = not self.has_quorum and len(self.followers.present) == 1
            assignments = {} if is_alone else self._assign(job_state)
            for follower in followers:
                self._context.send(follower.link, self._learn_for(follower, job_state, assignments))
                follower.number = job_state.number
            self._ask([follower for follower in followers if follower.node.id in acceptor.voters])
        for follower in followers:
            follower.greeted, follower.has_voted = True, False
        if self._next_heartbeat > self._clock.awake:
            is_small = acceptor.neighbours.is_small
            if unheard := [each for each in followers if is_small or each.echoed == NEVER]:
                self._send_heartbeats(unheard)

    def _assign(self, job_state: JobState) -> dict[str, Assignment]:
        """Returns the members' assignments, which are worked out once for each job state."""
        if self._assignments is None:
            self._assignments = placement.assign(job_state, self._acceptor.membership)
        return self._assignments

    def _learn_for(
        self, follower: Follower, job_state: JobState, assignments: dict[str, Assignment]
    ) -> m.Learn:
        """Returns what one follower has to be told of the job state."""
        acceptor, id = self._acceptor, follower.node.id
        news, neighbours = None, None
        if follower.number < job_state.number and follower.link != OWN_LINK:
            held = (
                acceptor.earlier if acceptor.earlier and acceptor.earlier.number == follower.number else None
            )
            if not follower.has_voted:
                news = job_state.in_brief(held) if held else job_state
            if not held or held.membership != job_state.membership:
                neighbours = acceptor.neighbours_of(id)
        rank = member.node_rank if (member := acceptor.voters.get(id)) else None
        return m.Learn(news, job_state.number, acceptor.age, rank, assignments.get(id), neighbours)

    def _send_heartbeats(self, followers: list[Follower]) -> None:
        acceptor, now = self._acceptor, self._clock.now
        # A vote that was cast elsewhere may have been decisive, so its caster backs no lease.
        backers = (
            follower for follower in self.followers.voters() if follower.greeted and not follower.undecided
        )
        acks = {each.node.id: now if each.link == OWN_LINK else each.echoed for each in backers}
        remaining = acceptor.grant_lease(acks)
        members_wait_for, viable = self._waiting_for()
        spares, straggler = len(self.followers.spares()), self._stragglers.finding
        size = fixed_size.required(self.followers.known.values() if spares else ())
        has_progress, leaver = self.has_quorum and self._stalls.has_progress, self._leaver()
        news = (spares, straggler, self._announcement, has_progress, leaver, self._progress)
        for follower in followers:
            lease = (now if follower.link == OWN_LINK else follower.stamp) + remaining
            if not follower.greeted:  # It lacks the latest job state, and must not think none was decided.
                lease = NEVER
            is_spare = self.has_quorum and follower.node.id not in acceptor.voters
            waiting_for = waiting.as_spare(acceptor, follower, size) if is_spare else members_wait_for
            self._context.send(follower.link, m.Heartbeat(now, lease, waiting_for, viable, *news))

    def _leaver(self) -> Leaver | None:
        """Returns the rank that the workers are to mind, without the texts that only a failure needs."""
        job_state = self._acceptor.job_state
        leaver = job_state and departures.first_leaver(self.followers.voters(), job_state.generation)
        return replace(leaver, how="", stack="") if leaver else None

    def _waiting_for(self) -> tuple[Reason | None, bool]:
        """Returns what the members wait for, and whether this coordinator is able to end that wait."""
        acceptor, status = self._acceptor, self.status
        if status.etcd_trouble and (self.pending_entry or not self.has_quorum):
            return joined(status.etcd_trouble, Code.EVERY_MEMBER_NEEDED() if acceptor.run else None), False
        if not acceptor.run:
            return waiting.to_bootstrap(self._context, self.followers, status)
        if not self.has_quorum and acceptor.policy.uses_etcd:
            return status.obstacle, False
        if not self.has_quorum:
            return Code.NO_QUORUM(waiting.silence_of(self.missing) or Code.OTHER_NODES()), False
        if self.missing:
            return waiting.silence_of(self.missing), True
        return waiting.to_resume(self._context, self.followers, self._learned_at), True
