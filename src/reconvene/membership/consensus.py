"""Why a run never forks. All that safety rests on is in this file.

Each job state is one single-job state Paxos decision among the nodes on the previous one's roster. Votes
live in an agent's memory, so a restarted agent is a new node, and a dead one never votes again.
What proves a death is in `watches`.

A set of votes is decisive in two cases:

1. It is a quorum: a majority, or the half that holds the roster's first node. Every other voter
   must be dead, or have been out of touch with every coordinator for the job's `silence`.
2. Every other voter is dead, and the coordinator holds a lease.

Without the lease, case 2 would fork: a node that was cut off could come back to find the others
dead, after they had gone on without it. A lease is the promise, kept by the wait in case 1, that
nothing is decided without its holder before a certain time. A coordinator grants one for as long
as a quorum vouches for it. A node vouches by answering a pulse, and tells its next coordinator how
long ago that was, and any two quorums share a node. Clocks need only run at about the same rate.

With an arbiter, neither case counts. The coordinator, itself a voter, first votes for its proposal. Then:

3. The arbiter records it, which it does only over a lower number. So one proposal gets there.
4. Or, while the arbiter is away, every voter has promised with no earlier vote to report, and voted.

These two cannot differ. Whoever gets a proposal recorded has voted for it, so its ballot is not lower
than that of case 4. If it is higher, its proposer had cast the vote of case 4, and inherited that.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from reconvene.membership import messages as m
from reconvene.membership.clock import Clock
from reconvene.membership.model import JobPolicy
from reconvene.membership.state import Ballot, Entry, JobState, Proposal, Roster, Standing

# Leaves room for clocks that run at different rates.
LEASE_SHARE = 0.9
NEVER = -math.inf


class Ledger:
    """One node's knowledge of its run, and its vote on the next job state."""

    def __init__(self, clock: Clock, policy: JobPolicy) -> None:
        self._clock = clock
        self.policy = policy
        self.job_state: JobState | None = None
        self.number = 0
        self.promised: Ballot = (0, "")
        self.accepted: Proposal | None = None
        self.dead: set[str] = set()
        self.lease = NEVER
        self.vouched = NEVER
        self._born = clock.now
        self._roster: Roster | None = Roster()
        self._voters: dict[str, Entry] | None = None

    @property
    def run(self) -> str:
        return self.job_state.run if self.job_state else ""

    @property
    def age(self) -> float:
        return self._clock.now - self._born if self.job_state else 0.0

    @property
    def roster(self) -> Roster:
        if self._roster is None:
            assert self.job_state
            self._roster = self.job_state.unpack_roster()
        return self._roster

    @property
    def voters(self) -> Mapping[str, Entry]:
        if self._voters is None:
            self._voters = {entry.node.id: entry for entry in self.roster.entries}
        return self._voters

    def standing(self, in_office: bool) -> Standing:
        return Standing(self.run, self.number, self.age, in_office)

    def learn(self, job_state: JobState, age: float) -> None:
        assert job_state.number > self.number and self.run in ("", job_state.run)
        if self.job_state is None:
            self._born = self._clock.now - age
        if self.job_state is None or job_state.roster != self.job_state.roster:
            self._roster = self._voters = None
        self.job_state, self.number, self.policy = job_state, job_state.number, job_state.policy
        self.promised, self.accepted = (0, ""), None
        self.dead = set()
        # Leases from the old roster's quorums were all granted before now.
        self.vouched = self._clock.awake

    def promise(self, ballot: Ballot) -> m.Promise:
        self.promised = max(self.promised, ballot)
        return m.Promise(self.number + 1, self.promised, self.accepted)

    def vote(self, proposal: Proposal) -> m.Vote:
        if proposal.ballot >= self.promised:
            self.promised, self.accepted = proposal.ballot, proposal
        return m.Vote(self.number + 1, self.promised)

    def is_everyone(self, nodes: Collection[str]) -> bool:
        return all(id in nodes for id in self.voters)

    def is_quorum(self, nodes: Collection[str]) -> bool:
        entries = self.roster.entries
        count = sum(node in self.voters for node in nodes)
        return 2 * count > len(entries) or (2 * count == len(entries) and entries[0].node.id in nodes)

    def is_decisive(self, votes: Collection[str], silent: Collection[str]) -> bool:
        """With an arbiter, only enough to put the proposal to it."""
        absent = (node for node in self.voters if node not in votes and node not in self.dead)
        if self.policy.uses_etcd or self.is_quorum(votes):
            return all(node in silent for node in absent)
        return next(absent, None) is None and self._clock.now < self.lease

    def lease_from(self, vouched: Mapping[str, float]) -> float:
        """Until when a coordinator can grant leases, given when each voter last vouched for it."""
        latest_first = sorted(vouched, key=vouched.__getitem__, reverse=True)
        half = len(self.voters) // 2
        for count in (half, half + 1):
            if 0 < count <= len(latest_first) and self.is_quorum(latest_first[:count]):
                return vouched[latest_first[count - 1]] + LEASE_SHARE * self.policy.heartbeat_timeout
        return NEVER


@dataclass
class Round:
    """A coordinator's attempt at the next job state: first promises, then votes."""

    ballot: Ballot
    promises: dict[str, Proposal | None] = field(default_factory=dict)
    proposal: Proposal | None = None
    votes: set[str] = field(default_factory=set)

    def is_unanimous(self, ledger: "Ledger") -> bool:
        return not self.inherited() and ledger.is_everyone(self.promises.keys() & self.votes)

    def inherited(self) -> JobState | None:
        """What may have been decided already, and so must be proposed again."""
        earlier = [proposal for proposal in self.promises.values() if proposal]
        return max(earlier, key=lambda proposal: proposal.ballot).job_state if earlier else None
