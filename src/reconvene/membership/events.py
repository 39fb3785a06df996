"""What goes into `Peer.step`, and what comes out. A `Session` or the simulator stands on the other side.

    Effect              Asks to                             Events that follow
    (`Peer.wake_at`)    wake the peer                       Tick
    Dial                open a link                         Connected, Received..., Closed
    Send, Close         use a link
    AskDirectory        register with the directory         Answered
    Withdraw            give that registration up
    AskEtcd             run a transaction                   Answered
    Say                 tell the user
    StacksCollected     answer CollectStacks

    Order to the agent                                      Reports that follow
    Halt                end the generation
    PrepareWorkers      get ready for the next              Prepared
    Start               start it                            WorkerFailed, WorkersExited, Stalled, Profiled
    Advance, Release    steer workers that commit           SummaryChanged
    Announce            pass on node 0's announcement
    MindLeaver          pass on that a rank has left        SummaryChanged
    Inspect             take the workers' stacks            Inspected
    Finish              stop the workers for good           Stopped

Loaded, NodesWithdrawn, Drain, Leave and CollectStacks come unasked, as do the events of accepted links.

A link is a connection. The peer numbers those that it dials from 1 up, and the other side numbers those that
it accepts from -1 down.
"""

import enum

from msgspec import Struct

from reconvene.constants import Profile
from reconvene.membership import directory, model
from reconvene.membership.collectives import RankLog
from reconvene.membership.messages import AnyMessage, EtcdResult, EtcdTxn
from reconvene.membership.progress import RankProgress
from reconvene.membership.stack_groups import StackGroup
from reconvene.membership.state import JobState
from reconvene.reasons import Reason


class Tick(Struct, frozen=True):
    """The time that the peer asked to be woken at has come."""


class Connected(Struct, frozen=True):
    """A link that the peer has dialled is open."""

    link: int
    route: model.Route


class Received(Struct, frozen=True):
    """A message has arrived on a link."""

    link: int
    message: AnyMessage


class LinkEnding(enum.Enum):
    """The way in which a link has ended."""

    UNEXPLAINED = enum.auto()
    ORDERLY = enum.auto()  # The other end closed it, or the kernel did for a dead process. It was not reset.
    REFUSED = enum.auto()  # Nothing listens on the port, or a firewall says so.
    REJECTED = enum.auto()  # The other end's version, token or TLS settings are not ours.


class Closed(Struct, frozen=True):
    """A link has ended, or could not be made."""

    link: int
    error: str
    ending: LinkEnding = LinkEnding.UNEXPLAINED


class Answered(Struct, frozen=True):
    """The directory or etcd has answered, or has failed to. Each question gets exactly one of these."""

    answer: directory.Answer | EtcdResult


class CollectStacks(Struct, frozen=True):
    """Someone wants the present stacks of all nodes' workers. Exactly one `StacksCollected` follows."""

    request: int


class Loaded(Struct, frozen=True):
    """The node's libraries are imported, so admitting it will not keep the others waiting."""


class Prepared(Struct, frozen=True):
    """The `PrepareWorkers` with this ticket is done."""

    ticket: int
    store: model.StoreAddress | None


class WorkerFailed(Struct, frozen=True):
    """A worker or the store has failed."""

    ticket: int  # That of the agent's last `PrepareWorkers`. It deals with earlier failures at the next.
    failure: model.Failure


class WorkersExited(Struct, frozen=True):
    """All of this node's workers have exited."""

    generation: int


class SummaryChanged(Struct, frozen=True):
    """The state of the workers that have called `rc.init` has changed."""

    summary: model.WorkerSummary


class Stalled(Struct, frozen=True):
    """Whether the workers here have all been without progress for each of the two limits."""

    generation: int
    seconds: float  # --hang-timeout if so, or else 0.
    stall: model.NodeStall | None = None


class Inspected(Struct, frozen=True):
    """This node's workers have these stacks."""

    stack_request: str
    stack_groups: tuple[StackGroup, ...]
    collectives: tuple[RankLog, ...] = ()


class Profiled(Struct, frozen=True):
    """This node's ranks have spent the last window at these places."""

    generation: int
    profiles: dict[int, Profile]


class Progressed(Struct, frozen=True):
    """This node's workers have come so far."""

    progress: RankProgress


class NodesWithdrawn(Struct, frozen=True):
    """The cluster's scheduler has taken so many nodes in all from the job."""

    count: int


class Drain(Struct, frozen=True):
    """This node wants to leave once its workers' state is safe."""

    request: model.DrainRequest


class Leave(Struct, frozen=True):
    """This node leaves now."""

    outcome: model.Outcome


class Stopped(Struct, frozen=True):
    """No worker is left after `Finish`."""


Observation = Stalled | Inspected | Profiled | Progressed
WorkerReport = Prepared | WorkerFailed | WorkersExited | SummaryChanged | Stopped | Observation
Report = Loaded | NodesWithdrawn | Drain | Leave | WorkerReport
Event = Tick | Connected | Received | Closed | Answered | CollectStacks | Report


class Dial(Struct, frozen=True):
    """Call another node, and give the link this number."""

    link: int
    address: str
    port: int


class Send(Struct, frozen=True):
    """Send a message, unless the link has ended."""

    link: int
    message: AnyMessage


class Close(Struct, frozen=True):
    """Close a link, and deliver no more events from it."""

    link: int


class AskDirectory(Struct, frozen=True):
    """Put this claim to the directory."""

    claim: directory.Claim


class Withdraw(Struct, frozen=True):
    """Hang up on the directory, which drops our claim."""


class AskEtcd(Struct, frozen=True):
    """Run this transaction in etcd."""

    txn: EtcdTxn


class Say(Struct, frozen=True):
    """Show this to the user."""

    reason: Reason


class StacksCollected(Struct, frozen=True):
    """Hand these stacks to whoever asked. They are None if this node does not coordinate."""

    request: int
    stack_groups: list[StackGroup] | None


class Keep(enum.Enum):
    """The workers that outlive a generation."""

    NONE = enum.auto()
    SURVIVORS = enum.auto()  # Those that can go on in their process.
    ALL = enum.auto()  # Also those that were started to be healed.


class Halt(Struct, frozen=True):
    """Interrupt the workers that are kept, and stop the rest, as the generation has ended."""

    keep: Keep
    ends_run: bool = False  # What the workers have said of their state means nothing from now on.


class PrepareWorkers(Struct, frozen=True):
    """Answer `Prepared` once the workers that are not kept are gone, and libraries are loaded."""

    ticket: int
    restarts: int
    hosts_store: bool
    for_replacements: model.Assignment | None  # In a recovery, the workers that fill empty slots get this.
    delay: float  # The back-off before those start.
    job_state: JobState


class Start(Struct, frozen=True):
    """Start this node's part in a generation."""

    assignment: model.Assignment
    job_state: JobState


class Advance(Struct, frozen=True):
    """Have the workers stop at a commit, or save it."""

    stage: model.LoopStage


class Release(Struct, frozen=True):
    """Let the elastic function return, as every worker has finished it."""


class Announce(Struct, frozen=True):
    """Pass this on to all workers, also to those that start later."""

    announcement: str


class MindLeaver(Struct, frozen=True):
    """Have the workers say whether they still need this rank, which has left, or with None stop that."""

    leaver: model.Leaver | None


class Inspect(Struct, frozen=True):
    """Take the workers' stacks, and answer `Inspected`."""

    stack_request: str


class Finish(Struct, frozen=True):
    """Stop the workers, answer `Stopped`, and end with this outcome."""

    outcome: model.Outcome


Order = Halt | PrepareWorkers | Start | Advance | Release | Announce | MindLeaver | Inspect | Finish
Effect = Dial | Send | Close | AskDirectory | Withdraw | AskEtcd | Say | StacksCollected | Order
