"""What agents say to each other, and to etcd. The handshake has bound each connection to one job.

Between any two nodes:
    Hello           Opens a call, and answers it. Each side learns which should follow the other.
    CatchUp         Gives the latest job state to a callee who turns out to be behind.
    OpenWatch       Opens an idle connection, and answers it. See `watches`.

From a follower to its coordinator:
    Join            Makes a call or an idle connection a follower's link. It carries the node's whole state.
    NodeState       Replaces that state whenever it changes.
    HeartbeatAck    Answers Heartbeat. The coordinator grants leases on the strength of these.
    Promise         Answers Prepare (Paxos phase 1b).
    Accepted        Answers Accept (phase 2b).

From a coordinator to its followers:
    Heartbeat       Goes out at a steady pace, with a lease and with news that needs no agreement.
    Prepare         Asks the voters to promise a ballot for the next job state (phase 1a).
    Accept          Asks them to vote for a proposal (phase 2a).
    Learn           Gives the decided job state and the node's part in it, also to each that joins.
    RequestStacks   Asks where the workers stand. The answer comes in NodeState.
    StallNews       Says why the job stands still. It goes to each node once, as it holds stacks.
    Reject          Ends this one node.
    AbandonRun      Sends the node off to look for the job anew.

The job states in Accept, Promise and Learn lack the parts of the member list that the receiver holds.

An EtcdTxn is answered with EtcdState or EtcdUnavailable. The directory's messages are in `directory`.
"""

from msgspec import Struct

from reconvene.constants import Profile
from reconvene.membership import model
from reconvene.membership.collectives import RankLog
from reconvene.membership.members import Neighbours
from reconvene.membership.progress import RankProgress
from reconvene.membership.stack_groups import StackGroup
from reconvene.membership.state import Ballot, JobState, LogPosition, Proposal
from reconvene.reasons import Reason


class PeerMessage(Struct, frozen=True, tag=True):
    """A message that is tagged with its class's name on the wire."""


class Hello(PeerMessage, frozen=True):
    """A node's account of who it is and how far along."""

    id: str
    position: LogPosition
    coordinates: bool = False
    follows: tuple[str | None, int] | None = None  # Where its coordinator is. No address means its own host.
    job_state: JobState | None = None  # It is given to a caller who is behind, or in another run.


class CatchUp(PeerMessage, frozen=True):
    """The caller's job state, with its run's age."""

    job_state: JobState
    age: float


class OpenWatch(PeerMessage, frozen=True):
    """The sender's node id, by which a watcher sees whom it has reached."""

    id: str


class NodeState(PeerMessage, frozen=True):
    """All that a coordinator needs to know of a node, so that a new one can carry on from it."""

    loaded: bool = False
    pause: int = 0  # The number of the pause that `prepared` and `failure` have come after.
    prepared: bool = False  # Its workers have been stopped or interrupted, and new ones can start at once.
    store: model.StoreAddress | None = None
    generation: int = 0
    ranks: model.HeldRanks = model.HeldRanks()  # Its ranks in that generation.
    failure: model.Failure | None = None
    failed_ranks: tuple[int, ...] = ()
    coincident: dict[int, Reason] = {}
    exited: bool = False
    stalled: float = 0.0  # Its --hang-timeout, while none of its workers has made progress within that.
    stall: model.NodeStall | None = None  # The same for the limit at which a stall is only reported.
    broken_links: dict[str, str] | None = (
        None  # In a stall, whom it cannot call, and why. None while it tries.
    )
    stack_request: str = ""  # The request that `stack_groups` answer.
    stack_groups: tuple[StackGroup, ...] = ()
    collectives: tuple[RankLog, ...] = ()  # Its workers' latest at that time.
    profiles: dict[int, Profile] = {}
    summary: model.WorkerSummary = model.WorkerSummary()
    withdrawn_nodes: int = 0
    dead: tuple[str, ...] = ()  # The voters whose deaths its watches have seen.
    drain: model.DrainRequest | None = None
    leaving: model.Outcome | None = None  # Why it leaves, and how the job ends if it needs this node.


class Join(PeerMessage, frozen=True):
    """A node's request to follow the receiver."""

    node: model.Node
    policy: model.JobPolicy
    route: model.Route | None  # It is None for the coordinator's own node.
    state: NodeState
    run: str
    number: int
    undecided: bool  # It has voted for a job state whose fate it does not know.
    acked_ago: float  # How long ago it may last have backed a coordinator's leases.
    was_member: bool  # It has been part of a working run.
    former_commands: tuple[str, ...]  # The commands of the run that it has lost, if it has no other.
    stamp: float  # The time on the sender's clock.
    awake: float = 0.0  # For how long the sender has run.


class HeartbeatAck(PeerMessage, frozen=True):
    """The heartbeat's stamp, and the follower's own. Stamps are only echoed, so clocks need not agree."""

    echo: float
    stamp: float
    progress: RankProgress | None = None  # That of the follower's own workers.


class Promise(PeerMessage, frozen=True):
    """A voter's highest promised ballot and its last vote. Any ballot but the one asked for is a refusal."""

    number: int
    ballot: Ballot
    accepted: Proposal | None


class Accepted(PeerMessage, frozen=True):
    """A vote, or a refusal if the ballot is not the one asked for."""

    number: int
    ballot: Ballot


class Heartbeat(PeerMessage, frozen=True):
    """The coordinator's sign of life."""

    stamp: float
    lease: float  # When the lease ends, on the receiver's clock.
    waiting_for: Reason | None
    viable: bool  # The coordinator can decide, so it ends a wait that is too long, and the receiver need not.
    spares: int
    straggler: Reason | None = None
    announcement: str | None = None  # Node 0's announcement, or None if the coordinator cannot know it.
    has_progress: bool = False  # The workers of some member are known to make progress.
    leaver: model.Leaver | None = None  # A rank that has left the elastic function before others.
    progress: RankProgress | None = None


class Prepare(PeerMessage, frozen=True):
    """A request to vote under no lower ballot on the job state with this number."""

    number: int
    ballot: Ballot


class Accept(PeerMessage, frozen=True):
    """A request to vote for a proposal."""

    proposal: Proposal


class Learn(PeerMessage, frozen=True):
    """The latest job state, and what it means for the receiver."""

    job_state: JobState | None  # It is None if the receiver holds it already, or has just voted for it.
    number: int
    age: float
    node_rank: int | None  # It is None for a spare.
    assignment: model.Assignment | None
    neighbours: Neighbours | None = None  # They are left out if the receiver holds the same members already.


class RequestStacks(PeerMessage, frozen=True):
    """A request for the workers' stacks, with the name that the answer repeats."""

    name: str


class StallNews(PeerMessage, frozen=True):
    """Why a generation or a pause stands still, with the stacks."""

    reason: Reason


class Reject(PeerMessage, frozen=True):
    """An order to end, although the job has no outcome."""

    outcome: model.Outcome


class AbandonRun(PeerMessage, frozen=True):
    """An order to stop the workers and forget the run."""

    reason: Reason


ToCoordinator = Join | NodeState | HeartbeatAck | Promise | Accepted
ToFollower = Heartbeat | Prepare | Accept | Learn | RequestStacks | StallNews | Reject | AbandonRun
AnyMessage = Hello | CatchUp | OpenWatch | ToCoordinator | ToFollower


class LeaderKey(Struct, frozen=True):
    """The key in etcd that says who coordinates. Unless renewed, it lapses after the heartbeat timeout."""

    id: str
    host: str
    port: int
    run: str
    enough: bool  # The holder's followers are the job's minimum.
    loopback_only: bool = False
    address: str = ""  # Whoever talks to etcd fills it in.


class StateKey(Struct, frozen=True):
    """The key in etcd with the latest job state of the latest run. It outlasts the job."""

    job_state: JobState
    age: float
    address: str = ""  # Its writer's address, which leads to a job whose members only know loopback.


class EtcdState(Struct, frozen=True):
    """A job's two keys in etcd, with their revisions. The default revisions match nothing."""

    leader: LeaderKey | None = None
    state: StateKey | None = None
    revisions: tuple[int, int] = (-1, -1)

    def lacks(self, job_state: JobState) -> bool:
        """Tells whether a job state has yet to be recorded. Another run's record is never written over."""
        recorded = self.state.job_state if self.state else None
        return recorded is None or (recorded.run == job_state.run and recorded.number < job_state.number)


class EtcdTxn(Struct, frozen=True):
    """A compare-and-swap, which writes the given keys if both are still as seen, and then reads them."""

    seen: EtcdState
    leader: LeaderKey | None = None
    state: StateKey | None = None
    renews: bool = False  # The sender holds the leader key, or is taking it.


class EtcdUnavailable(Struct, frozen=True):
    """The answer to a transaction that may or may not have happened."""

    error: str
    denied: bool = False  # Our certificate, user or password is at fault, so waiting will not help.


EtcdResult = EtcdState | EtcdUnavailable
