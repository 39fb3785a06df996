"""What goes into a peer, and what comes out.

A link is a connection. The peer numbers those that it dials from 1 up, and its driver numbers
those that it accepts from -1 down.
"""

import enum

from reconvene.membership.directory import Answer, Claim
from reconvene.membership.messages import AnyMessage
from reconvene.membership.model import Assignment, Failure, Outcome, Route, Store, Value


class Tick(Value, frozen=True):
    """Due at the peer's `wake_at`."""


class Connected(Value, frozen=True):
    link: int
    route: Route


class Received(Value, frozen=True):
    link: int
    message: AnyMessage


class Ending(enum.Enum):
    UNEXPLAINED = enum.auto()
    REFUSED = enum.auto()
    """The host is up, and nothing listens on the port."""
    REJECTED = enum.auto()
    """Its version, token or TLS settings are not ours."""


class Closed(Value, frozen=True):
    """A link has ended, or could not be made."""

    link: int
    why: str
    ending: Ending = Ending.UNEXPLAINED


class Answered(Value, frozen=True):
    answer: Answer


class Loaded(Value, frozen=True):
    """The node's libraries are imported, so admitting it will not keep the others waiting."""


class Prepared(Value, frozen=True):
    ticket: int
    store: Store | None


class WorkerFailed(Value, frozen=True):
    generation: int
    failure: Failure


class WorkersExited(Value, frozen=True):
    generation: int


class Leave(Value, frozen=True):
    outcome: Outcome


Report = Loaded | Prepared | WorkerFailed | WorkersExited | Leave
Event = Tick | Connected | Received | Closed | Answered | Report


class Dial(Value, frozen=True):
    link: int
    address: str
    port: int


class Send(Value, frozen=True):
    link: int
    message: AnyMessage


class Close(Value, frozen=True):
    link: int


class Ask(Value, frozen=True):
    """Put this to the directory. Exactly one `Answered` follows."""

    claim: Claim


class Withdraw(Value, frozen=True):
    """Hang up on the directory, which drops our claim."""


class Say(Value, frozen=True):
    text: str


class Halt(Value, frozen=True):
    """Stop the workers."""


class Prepare(Value, frozen=True):
    """Answer `Prepared` once no worker runs and libraries are loaded."""

    ticket: int
    hosts_store: bool


class Start(Value, frozen=True):
    assignment: Assignment


class Finish(Value, frozen=True):
    outcome: Outcome


Order = Halt | Prepare | Start | Finish
Effect = Dial | Send | Close | Ask | Withdraw | Say | Order
