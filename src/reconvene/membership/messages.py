"""What members and their coordinator say to each other.

The handshake binds a connection to one job. Whatever concerns workers names its generation.
"""

from msgspec import Struct

from reconvene.membership.model import Assignment, Failure, Node, Outcome, Route, Store, Terms


class Message(Struct, frozen=True, tag=True):
    pass


class Join(Message, frozen=True):
    node: Node
    terms: Terms
    route: Route | None
    """None for the coordinator's own node."""


class Alive(Message, frozen=True):
    pass


class Loaded(Message, frozen=True):
    """The node's libraries are imported, so admitting it will not keep the others waiting."""


class Prepared(Message, frozen=True):
    """No older worker runs here, and new ones can start at once."""

    generation: int
    store: Store | None


class WorkerFailed(Message, frozen=True):
    generation: int
    failure: Failure


class WorkersExited(Message, frozen=True):
    generation: int


class Leave(Message, frozen=True):
    outcome: Outcome
    """Why, and how the job ends if it cannot do without this node."""


class Pulse(Message, frozen=True):
    """The coordinator's heartbeat, and what the receiver is being kept waiting for."""

    waiting_for: str = ""
    short_of_nodes: bool = False


class Notice(Message, frozen=True):
    text: str


class Halt(Message, frozen=True):
    """The generation is over, and another will follow."""

    generation: int
    reason: str


class Prepare(Message, frozen=True):
    generation: int
    hosts_store: bool


class Start(Message, frozen=True):
    assignment: Assignment


class Finish(Message, frozen=True):
    outcome: Outcome


Report = Loaded | Prepared | WorkerFailed | WorkersExited | Leave
Order = Halt | Prepare | Start | Finish
ToCoordinator = Join | Alive | Report
ToMember = Pulse | Notice | Order
