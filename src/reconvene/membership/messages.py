"""What agents say to each other.

The handshake binds a connection to one job. A call opens with `Hello` both ways, and becomes a
member's link to its coordinator with `Join`, unless it opens with `Watch`. Every vote names the job state that
it is about.
"""

from msgspec import Struct

from reconvene.constants import Profile
from reconvene.membership.model import (
    Assignment,
    DrainRequest,
    Failure,
    JobPolicy,
    Node,
    Outcome,
    Route,
    StoreAddress,
    WorkerSummary,
)
from reconvene.membership.stack_groups import StackGroup
from reconvene.membership.state import Ballot, JobState, Proposal, Standing


class PeerMessage(Struct, frozen=True, tag=True):
    pass


class Hello(PeerMessage, frozen=True):
    id: str
    standing: Standing
    coordinates: bool = False
    follows: tuple[str | None, int] | None = None
    """Its coordinator's address and port. No address means its own host."""
    job_state: JobState | None = None
    """In an answer to a caller whose run is another, or who is behind."""


class News(PeerMessage, frozen=True):
    """From a caller to one who is behind."""

    job_state: JobState
    age: float


class Watch(PeerMessage, frozen=True):
    """Opens a connection that then stays idle, so that its end shows a death. The callee answers in kind."""

    id: str
    """The sender's node id, by which the caller sees whom it has reached."""


class NodeState(PeerMessage, frozen=True):
    """All that a coordinator needs to know of a node, so that a new one can carry on from it."""

    loaded: bool = False
    pause: int = 0
    """The one that `prepared` and `failure` have come after."""
    prepared: bool = False
    """Its workers have been stopped or interrupted, and new ones can start at once."""
    store: StoreAddress | None = None
    generation: int = 0
    failure: Failure | None = None
    failed_ranks: tuple[int, ...] = ()
    coincident: dict[int, str] = {}
    """As in Outcome."""
    exited: bool = False
    stalled: float = 0.0
    """Its --hang-timeout, while none of its workers has made progress within that."""
    stack_request: str = ""
    """The one that `stack_groups` answer."""
    stack_groups: tuple[StackGroup, ...] = ()
    profiles: dict[int, Profile] = {}
    """By rank."""
    summary: WorkerSummary = WorkerSummary()
    withdrawn: int = 0
    dead: tuple[str, ...] = ()
    """The voters whose deaths its watches have seen."""
    goodbye: DrainRequest | None = None
    leaving: Outcome | None = None
    """Why, and how the job ends if it cannot do without this node."""


class Join(PeerMessage, frozen=True):
    node: Node
    policy: JobPolicy
    route: Route | None
    """None for the coordinator's own node."""
    state: NodeState
    run: str
    number: int
    undecided: bool
    """It has voted for a job state whose fate it does not know."""
    vouched_ago: float
    veteran: bool
    former_commands: tuple[str, ...]
    """Of the run that it has lost, if it has no other."""
    stamp: float


class Alive(PeerMessage, frozen=True):
    echo: float
    stamp: float


class Promise(PeerMessage, frozen=True):
    number: int
    ballot: Ballot
    """The highest that it has promised. If that is not the one asked for, this is a refusal."""
    accepted: Proposal | None


class Vote(PeerMessage, frozen=True):
    number: int
    ballot: Ballot
    """As in Promise."""


class Pulse(PeerMessage, frozen=True):
    """The coordinator's heartbeat. Stamps are readings of the sender's own clock, and are only echoed."""

    stamp: float
    lease: float
    """Until when, on the receiver's clock."""
    waiting_for: str
    viable: bool
    """The coordinator can decide, so it keeps the deadlines."""
    spares: int
    straggler: str = ""


class Inquire(PeerMessage, frozen=True):
    name: str


class Canvass(PeerMessage, frozen=True):
    number: int
    ballot: Ballot


class Propose(PeerMessage, frozen=True):
    proposal: Proposal


class Commit(PeerMessage, frozen=True):
    job_state: JobState | None
    """None if the receiver holds it already, or has just voted for it."""
    number: int
    age: float
    node_rank: int | None
    """None for a spare."""
    assignment: Assignment | None


class Dismiss(PeerMessage, frozen=True):
    """This node is to end, although the job has no outcome."""

    outcome: Outcome


class Disband(PeerMessage, frozen=True):
    """This run is given up. Its nodes look for the job anew."""

    reason: str


ToCoordinator = Join | NodeState | Alive | Promise | Vote
ToMember = Pulse | Inquire | Canvass | Propose | Commit | Dismiss | Disband
AnyMessage = Hello | News | Watch | ToCoordinator | ToMember
