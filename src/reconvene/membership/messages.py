"""What agents say to each other.

The handshake binds a connection to one job. A call opens with `Hello` both ways, and becomes a
member's link to its coordinator with `Join`, unless it opens with `Watch`. Every vote names the decree that
it is about.
"""

from msgspec import Struct

from reconvene.membership.decree import Ballot, Decree, Proposal, Standing
from reconvene.membership.model import Assignment, Failure, Goodbye, Node, Outcome, Roll, Route, Store, Terms
from reconvene.membership.profiles import Profile
from reconvene.membership.sightings import Sighting


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    id: str
    standing: Standing
    coordinates: bool = False
    follows: tuple[str | None, int] | None = None
    """Its coordinator's address and port. No address means its own host."""
    decree: Decree | None = None
    """In an answer to a caller whose run is another, or who is behind."""


class News(Message, frozen=True):
    """From a caller to one who is behind."""

    decree: Decree
    age: float


class Watch(Message, frozen=True):
    """Opens a connection that then stays idle, so that its end shows a death. The callee answers in kind."""

    id: str
    """The sender's node id, by which the caller sees whom it has reached."""


class State(Message, frozen=True):
    """All that a coordinator needs to know of a node, so that a new one can carry on from it."""

    loaded: bool = False
    pause: int = 0
    """The one that `prepared` and `failure` have come after."""
    prepared: bool = False
    """Its workers have been stopped or interrupted, and new ones can start at once."""
    store: Store | None = None
    generation: int = 0
    failure: Failure | None = None
    failed_ranks: tuple[int, ...] = ()
    coincident: dict[int, str] = {}
    """As in Outcome."""
    exited: bool = False
    stalled: float = 0.0
    """Its --hang-timeout, while none of its workers has made progress within that."""
    inquiry: str = ""
    """The one that `sightings` answer."""
    sightings: tuple[Sighting, ...] = ()
    profiles: dict[int, Profile] = {}
    """By rank."""
    roll: Roll = Roll()
    withdrawn: int = 0
    dead: tuple[str, ...] = ()
    """The voters whose deaths its watches have seen."""
    goodbye: Goodbye | None = None
    leaving: Outcome | None = None
    """Why, and how the job ends if it cannot do without this node."""


class Join(Message, frozen=True):
    node: Node
    terms: Terms
    route: Route | None
    """None for the coordinator's own node."""
    state: State
    run: str
    number: int
    undecided: bool
    """It has voted for a decree whose fate it does not know."""
    vouched_ago: float
    veteran: bool
    former_commands: tuple[str, ...]
    """Of the run that it has lost, if it has no other."""
    stamp: float


class Alive(Message, frozen=True):
    echo: float
    stamp: float


class Promise(Message, frozen=True):
    number: int
    ballot: Ballot
    """The highest that it has promised. If that is not the one asked for, this is a refusal."""
    accepted: Proposal | None


class Vote(Message, frozen=True):
    number: int
    ballot: Ballot
    """As in Promise."""


class Pulse(Message, frozen=True):
    """The coordinator's heartbeat. Stamps are readings of the sender's own clock, and are only echoed."""

    stamp: float
    lease: float
    """Until when, on the receiver's clock."""
    waiting_for: str
    viable: bool
    """The coordinator can decide, so it keeps the deadlines."""
    spares: int
    straggler: str = ""


class Inquire(Message, frozen=True):
    name: str


class Canvass(Message, frozen=True):
    number: int
    ballot: Ballot


class Propose(Message, frozen=True):
    proposal: Proposal


class Commit(Message, frozen=True):
    decree: Decree | None
    """None if the receiver holds it already, or has just voted for it."""
    number: int
    age: float
    node_rank: int | None
    """None for a spare."""
    assignment: Assignment | None


class Dismiss(Message, frozen=True):
    """This node is to end, although the job has no outcome."""

    outcome: Outcome


class Disband(Message, frozen=True):
    """This run is given up. Its nodes look for the job anew."""

    reason: str


ToCoordinator = Join | State | Alive | Promise | Vote
ToMember = Pulse | Inquire | Canvass | Propose | Commit | Dismiss | Disband
AnyMessage = Hello | News | Watch | ToCoordinator | ToMember
