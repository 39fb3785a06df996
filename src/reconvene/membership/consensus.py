"""The rules by which a run never forks, and why they suffice.

Each job state is one single-decree Paxos decision among the members of the previous one. Votes live in an
agent's memory, so a restarted agent is a new node, and a dead one never votes again.

A set of votes is decisive in two cases:

1. It is a quorum: a majority, or the half that holds the first member. Every other voter must be dead, or
   have been out of touch with every coordinator for the heartbeat timeout.
2. Every other voter is dead, and the coordinator holds a lease.

Without the lease, case 2 would fork: a node that was cut off could come back to find the others dead, after
they had gone on without it. A lease is the promise, kept by the wait in case 1, that nothing is decided
without its holder before a certain time. A coordinator grants one for as long as a quorum backs it. A node
backs it by acknowledging a heartbeat, and tells its next coordinator how long ago that was, and any two
quorums share a node. Clocks need only run at about the same rate.

The lowest ballot needs no promises, as nothing can have been decided under a lower one. Only the first member
may use it, and only once.

With etcd, neither case counts. The coordinator, itself a voter, first votes for its proposal. Then:

3. etcd records it, which it does only over a lower number. So one proposal gets there.
4. Or, while etcd is away, every voter has promised with no earlier vote to report, and voted.

These two cannot differ. Whoever gets a proposal recorded has voted for it, so its ballot is not lower than
that of case 4. If it is higher, its proposer had cast the vote of case 4, and inherited that.

Only this module changes a node's votes, its lease and whom it takes for dead. It relies on others for this:

- `coordinator` runs the two phases in order, and `followers` notes when each voter was last heard, here or
  by an earlier coordinator.
- `watches` proves deaths. So does `LeaderDiscovery.end`, if another node or run answers at a voter's port.
- `etcd` never asks to record a job state over a later one.
- `Context.forget_run` gives a node that forgets its votes a new id.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from reconvene.membership import messages as m
from reconvene.membership.clock import NEVER, Clock
from reconvene.membership.members import JobMember, MemberList, Neighbours
from reconvene.membership.model import JobPolicy
from reconvene.membership.state import Ballot, JobState, LogPosition, Proposal

NO_BALLOT: Ballot = (0, "")
LEASE_SHARE = 0.9  # A lease is this share of the heartbeat timeout, as clocks run at different rates.


class Acceptor:
    """One node's knowledge of its run, and its vote on the next job state."""

    def __init__(self, clock: Clock, policy: JobPolicy, node_id: str) -> None:
        self._clock = clock
        self._node_id = node_id
        self.policy = policy
        self.job_state: JobState | None = None
        self.earlier: JobState | None = None  # The one that it held before.
        self.run = ""
        self.number = 0
        self.promised = NO_BALLOT
        self.accepted: Proposal | None = None
        self.dead: set[str] = set()
        self.acked_at = NEVER  # When this node last backed a coordinator's leases, which may be its own.
        self._lease = NEVER
        self._run_began = clock.now
        self._membership: MemberList | None = MemberList()
        self._voters: dict[str, JobMember] | None = None
        self._positions: dict[str, int] | None = None
        self._neighbours: Neighbours | None = Neighbours()

    @property
    def age(self) -> float:
        """Returns for how long the run has existed."""
        return self._clock.now - self._run_began if self.job_state else 0.0

    @property
    def membership(self) -> MemberList:
        """Returns the latest membership. It is the same object until the membership changes."""
        if self._membership is None:
            assert self.job_state
            self._membership = self.job_state.membership.unpack()
        return self._membership

    @property
    def voters(self) -> Mapping[str, JobMember]:
        """Returns the members by node id, in the order of succession."""
        if self._voters is None:
            self._voters = {member.node.id: member for member in self.membership.members}
        return self._voters

    @property
    def neighbours(self) -> Neighbours:
        """Returns this node's neighbours. They are the same object until the membership changes."""
        if self._neighbours is None:
            self._neighbours = self.neighbours_of(self._node_id)
        return self._neighbours

    def neighbours_of(self, node_id: str) -> Neighbours:
        """Works any node's neighbours out from the member list."""
        if self._positions is None:
            self._positions = {id: position for position, id in enumerate(self.voters)}
        return self.membership.neighbours(self._positions.get(node_id))

    def position(self, has_quorum: bool) -> LogPosition:
        """Returns how far along this node is."""
        return LogPosition(self.run, self.number, self.age, has_quorum)

    def learn(self, job_state: JobState, age: float, neighbours: Neighbours | None = None) -> None:
        """Adopts a decided job state, and opens the vote on the next."""
        assert job_state.number > self.number and self.run in ("", job_state.run)
        if self.job_state is None:
            self._run_began = self._clock.now - age
        if self.job_state is None or job_state.membership != self.job_state.membership:
            self._membership = self._voters = self._positions = None
            self._neighbours = neighbours
        self.earlier, self.job_state, self.policy = self.job_state, job_state, job_state.policy
        self.run, self.number = job_state.run, job_state.number
        self.promised, self.accepted = NO_BALLOT, None
        self.dead = set()
        self.acked_at = self._clock.awake  # Leases from the old members' quorums were all granted before now.

    def promise(self, ballot: Ballot) -> m.Promise:
        """Promises to vote under no lower ballot, and returns the answer to `Prepare`."""
        self.promised = max(self.promised, ballot)
        vote = self.accepted.in_brief(self.job_state) if self.accepted and self.job_state else None
        return m.Promise(self.number + 1, self.promised, vote)

    def take_lowest_ballot(self) -> Ballot | None:
        """Returns the ballot that needs no promises, if it is this node's, and it has heard of no other."""
        if self.policy.uses_etcd or self.neighbours.position != 0 or self.promised != NO_BALLOT:
            return None
        self.promised = (0, self._node_id)
        return self.promised

    def accept(self, proposal: Proposal) -> m.Accepted:
        """Votes for the proposal unless that breaks a promise, and returns the answer to `Accept`."""
        if proposal.ballot >= self.promised:
            self.promised, self.accepted = proposal.ballot, proposal
        return m.Accepted(self.number + 1, self.promised)

    def note_deaths(self, node_ids: Iterable[str]) -> None:
        """Notes voters that are proven never to vote again."""
        self.dead.update(node_ids)

    def take_lease(self, until: float) -> None:
        """Takes the lease that a heartbeat has brought."""
        self._lease = max(self._lease, until)

    def acknowledge(self, heartbeat: m.Heartbeat) -> m.HeartbeatAck:
        """Backs the leases of another node that coordinates, and returns the answer to its heartbeat."""
        self.acked_at = self._clock.awake
        return m.HeartbeatAck(heartbeat.stamp, self._clock.now)

    def grant_lease(self, acks: Mapping[str, float]) -> float:
        """Returns the length of the leases that we may grant now, given when each voter last backed it."""
        latest_first = sorted(acks, key=acks.__getitem__, reverse=True)
        half, until = len(self.voters) // 2, NEVER
        for count in (half, half + 1):
            if 0 < count <= len(latest_first) and self.is_quorum(latest_first[:count]):
                until = acks[latest_first[count - 1]] + LEASE_SHARE * self.policy.heartbeat_timeout
                break
        if until > self._clock.now:
            self.acked_at = self._clock.awake
        return until - self._clock.now

    def is_silent(self, heard_at: float, acked_elsewhere: float) -> bool:
        """Tells whether all leases have run out that a missing voter got from us or another coordinator."""
        return self._clock.reached(max(heard_at, acked_elsewhere) + self.policy.heartbeat_timeout)

    def is_everyone(self, nodes: Collection[str]) -> bool:
        """Tells whether these nodes include every voter."""
        return all(id in nodes for id in self.voters)

    def is_quorum(self, nodes: Collection[str]) -> bool:
        """Tells whether these nodes are a majority of the voters, or the half that holds the first."""
        members = self.membership.members
        count = sum(node in self.voters for node in nodes)
        return 2 * count > len(members) or (2 * count == len(members) and members[0].node.id in nodes)

    def is_decisive(self, votes: Collection[str], silent: Collection[str]) -> bool:
        """Tells whether these votes decide, by case 1 or 2. With etcd, they only let us ask it."""
        absent = (node for node in self.voters if node not in votes and node not in self.dead)
        if self.policy.uses_etcd or self.is_quorum(votes):
            return all(node in silent for node in absent)
        return next(absent, None) is None and self._clock.now < self._lease

    def could_decide(self, present: Collection[str], holds_leader_key: bool) -> bool:
        """Tells whether a coordinator with these followers can decide, once the other voters are silent."""
        if self.policy.uses_etcd and not holds_leader_key:
            return self.is_everyone(present)
        return self.is_decisive(present, silent=self.voters)


@dataclass
class PaxosRound:
    """A coordinator's attempt at the next job state: first promises, then votes."""

    ballot: Ballot
    promises: dict[str, Proposal | None] = field(default_factory=dict)
    proposal: Proposal | None = None
    votes: set[str] = field(default_factory=set)

    def is_unanimous(self, acceptor: Acceptor) -> bool:
        """Tells whether the round decides without etcd, by case 4."""
        return not self.inherited() and acceptor.is_everyone(self.promises.keys() & self.votes)

    def inherited(self) -> JobState | None:
        """Returns what may have been decided already, and so must be proposed again."""
        earlier = [proposal for proposal in self.promises.values() if proposal]
        return max(earlier, key=lambda proposal: proposal.ballot).job_state if earlier else None
