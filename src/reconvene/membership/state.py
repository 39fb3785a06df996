"""What the nodes of a run agree on. A run is one log of job states, numbered from 1, of three kinds.

    pause   These nodes are the job. End the generation, and prepare the next.    (It has no store.)
    start   Start a new generation on the same nodes.                             (It has a store.)
    end     This is the job's outcome.

Further job states within one generation steer workers that commit their state. The members of one job state
are the voters on the next.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from reconvene.membership.model import Failure, JobPolicy, LoopStage, Node, Outcome, StoreAddress
from reconvene.membership.packing import PackedMembers
from reconvene.reasons import Reason

SAME_AGE = 2.0  # Ages are measured apart and take time to travel, so closer ones are a tie.

Ballot = tuple[int, str]


class HostFailures(Struct, frozen=True):
    """How often a host has failed of late, and until when it is blacklisted for that."""

    host: str
    count: int
    last: float
    until: float
    symptom: tuple[int, int] | None = None  # The rank and exit code of its last failure.


class Bookkeeping(Struct, frozen=True):
    """What `policy` carries from one decision to the next. Times are the run's age, not a wall clock's."""

    formed_in: float | None = None  # How long the first node waited for the run, unless that follows another.
    started_at: float = 0.0  # When the generation began.
    resume_at: float = 0.0  # When the back-off ends.
    quick_failures: int = 0  # How many generations in a row have failed before they made progress.
    last_error: int = 0  # A checksum of the error behind every restart so far, or 0 if they differ.
    host_failures: tuple[HostFailures, ...] = ()
    vacant_ranks: tuple[int, ...] = ()  # In a pause, the node ranks vacated since the last generation.
    leavers: tuple[str, ...] = ()  # The nodes that are leaving, and whose workers may still be saving.
    winding_down: bool = False  # Nodes whose workers had succeeded are no longer members.
    digest: int = 0  # A checksum of the last generation's nodes and restart count.
    reconfigurations: int = 0  # How often that checksum has changed.
    withdrawn_nodes: int = 0  # How many the scheduler has taken from the running job. They lower the minimum.
    has_explained_size: bool = False  # The nodes have said why the job does not take another size.


class JobState(Struct, frozen=True):
    """One entry in a run's log: all that a node must know to play its part, or to coordinate."""

    run: str
    number: int
    policy: JobPolicy
    membership: PackedMembers
    pause: int  # The number of the latest pause.
    reason: Reason | None = None  # What each node tells its user of this change.
    cause: Failure | None = None  # In a pause, the failure that has led to it.
    generation: int = 0
    store: StoreAddress | None = None
    outcome: Outcome | None = None
    restarts: int = 0
    recovering: bool = False  # Workers hold state that can heal others, so they are kept through the pause.
    discarded: int = 0  # The last generation after which every worker had to end, whatever it held.
    replaces_rank_0: bool = False  # In this pause, node 0's first worker gives way to a new one.
    active_ranks: dict[str, tuple[int, ...]] = {}  # The local ranks that take part, where not all do.
    stage: LoopStage = LoopStage.OUTSIDE  # STOPPED or SAVED, if the workers are to get there.
    released: tuple[int, int] = (0, 0)
    """The last generation in which an elastic function was allowed to return, and how often."""
    bookkeeping: Bookkeeping = Bookkeeping()
    secret: str = ""  # It is the run's own, and its workers get it.

    def with_bookkeeping(self, **changes: object) -> "JobState":
        """Returns a copy in which these fields of the bookkeeping are changed."""
        return replace(self, bookkeeping=replace(self.bookkeeping, **changes))

    def is_idle(self, node: Node) -> bool:
        """Tells whether none of a member's workers takes part."""
        return self.active_ranks.get(node.id) == ()

    def workers_of(self, node: Node) -> int:
        """Returns how many of a member's workers take part."""
        return len(self.active_ranks.get(node.id, range(node.workers)))

    def local_ranks_by_node(self) -> list[Sequence[int]]:
        """Returns the local ranks of each node that take part, or that will once the pause is over."""
        active = self.active_ranks if self.store else {}
        return [
            active.get(each.node.id, range(each.node.workers)) for each in self.membership.unpack().by_rank()
        ]

    def in_brief(self, held: "JobState") -> "JobState":
        """Returns a copy without the parts of the membership that the receiver holds in another job state."""
        return replace(self, membership=self.membership.in_brief(held.membership))

    def in_full(self, held: "JobState") -> "JobState":
        """Returns a copy with the parts that `in_brief` has left out."""
        return replace(self, membership=self.membership.in_full(held.membership))


class Proposal(Struct, frozen=True):
    """A job state that a coordinator puts to the vote under one ballot."""

    ballot: Ballot
    job_state: JobState

    def in_brief(self, previous: JobState) -> "Proposal":
        """Returns the proposal as it is sent between nodes that hold the previous job state."""
        return Proposal(self.ballot, self.job_state.in_brief(previous))

    def in_full(self, previous: JobState) -> "Proposal":
        """Returns the proposal with the parts that `in_brief` has left out."""
        return Proposal(self.ballot, self.job_state.in_full(previous))


class LogPosition(Struct, frozen=True):
    """How far along a node is, to judge who should follow whom."""

    run: str = ""  # It is empty before a run has started.
    number: int = 0
    age: float = 0.0
    has_quorum: bool = False  # It coordinates enough nodes to decide.

    def outranks(self, other: "LogPosition") -> bool:
        """Tells whether the other should give way. Of two runs that can both decide, the older wins."""
        if not (self.run and other.run):
            return bool(self.run)
        if self.run == other.run:
            return (self.number, self.has_quorum) > (other.number, other.has_quorum)
        is_older = self.age > other.age if abs(self.age - other.age) > SAME_AGE else self.run < other.run
        return self.has_quorum and (is_older or not other.has_quorum)
