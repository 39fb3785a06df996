"""What goes into a peer, and what comes out.

A link is a connection. The peer numbers those that it dials from 1 up, and its driver numbers
those that it accepts from -1 down.
"""

import enum

from reconvene.constants import Profile
from reconvene.membership import arbiter
from reconvene.membership.directory import Answer, Claim
from reconvene.membership.messages import AnyMessage
from reconvene.membership.model import (
    Assignment,
    DrainRequest,
    Failure,
    LoopStage,
    Outcome,
    Route,
    StoreAddress,
    Value,
    WorkerSummary,
)
from reconvene.membership.stack_groups import StackGroup
from reconvene.membership.state import JobState
from reconvene.reasons import Reason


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
    ORDERLY = enum.auto()
    """The other end closed it, or the kernel did for a process that died. It was not reset."""
    REFUSED = enum.auto()
    """Nothing listens on the port, or a firewall says so."""
    REJECTED = enum.auto()
    """Its version, token or TLS settings are not ours."""


class Closed(Value, frozen=True):
    """A link has ended, or could not be made."""

    link: int
    why: str
    ending: Ending = Ending.UNEXPLAINED


class Answered(Value, frozen=True):
    answer: Answer


class Ruled(Value, frozen=True):
    answer: arbiter.Answer


class Loaded(Value, frozen=True):
    """The node's libraries are imported, so admitting it will not keep the others waiting."""


class Prepared(Value, frozen=True):
    ticket: int
    store: StoreAddress | None


class WorkerFailed(Value, frozen=True):
    ticket: int
    """Of the last `PrepareWorkers` that the agent had seen. It deals with earlier failures at the next."""
    failure: Failure


class WorkersExited(Value, frozen=True):
    generation: int


class SummaryChanged(Value, frozen=True):
    summary: WorkerSummary


class Stalled(Value, frozen=True):
    generation: int
    seconds: float
    """0 once a worker makes progress again."""


class Inspected(Value, frozen=True):
    stack_request: str
    stack_groups: tuple[StackGroup, ...]


class Profiled(Value, frozen=True):
    generation: int
    profiles: dict[int, Profile]


class NodesWithdrawn(Value, frozen=True):
    """So many of the job's nodes in all have been taken away by its scheduler."""

    count: int


class SawDeaths(Value, frozen=True):
    """From the node's own watches: all the voters that they know to be dead."""

    ids: tuple[str, ...]


class Drain(Value, frozen=True):
    goodbye: DrainRequest


class Leave(Value, frozen=True):
    outcome: Outcome


class Stopped(Value, frozen=True):
    """After `Finish`: no worker is left."""


Observation = Stalled | Inspected | Profiled
Report = (
    Loaded
    | Prepared
    | WorkerFailed
    | WorkersExited
    | SummaryChanged
    | NodesWithdrawn
    | SawDeaths
    | Drain
    | Leave
    | Stopped
    | Observation
)
Event = Tick | Connected | Received | Closed | Answered | Ruled | Report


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


class Petition(Value, frozen=True):
    """Put this to the arbiter. Exactly one `Ruled` follows."""

    swap: arbiter.Swap


class Withdraw(Value, frozen=True):
    """Hang up on the directory, which drops our claim."""


class Say(Value, frozen=True):
    reason: Reason


class Keep(enum.Enum):
    NONE = enum.auto()
    SURVIVORS = enum.auto()
    """Those that can go on in their process."""
    ALL = enum.auto()
    """Also those that were started to be healed."""


class Halt(Value, frozen=True):
    """The generation has ended. Interrupt the workers that are kept, and stop the rest."""

    keep: Keep


class PrepareWorkers(Value, frozen=True):
    """Answer `Prepared` once the workers that are not kept are gone, and libraries are loaded."""

    ticket: int
    restarts: int
    hosts_store: bool
    refill: Assignment | None
    """In a recovery: start a worker in each empty slot, and have it assume this."""
    delay: float
    """The back-off before that."""
    job_state: JobState


class Start(Value, frozen=True):
    assignment: Assignment
    job_state: JobState


class Advance(Value, frozen=True):
    stage: LoopStage


class Release(Value, frozen=True):
    """Every worker has finished the elastic function, so it may return."""


class Announce(Value, frozen=True):
    """For all workers, also those that start later."""

    announcement: str


class Inspect(Value, frozen=True):
    """Answer `Inspected`."""

    stack_request: str


class Finish(Value, frozen=True):
    outcome: Outcome


Order = Halt | PrepareWorkers | Start | Advance | Release | Announce | Inspect | Finish
Effect = Dial | Send | Close | Ask | Petition | Withdraw | Say | Order
