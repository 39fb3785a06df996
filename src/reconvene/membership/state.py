"""What a run's nodes agree on. A run is one line of job states, numbered from 1.

    pause   these nodes are the job; end the generation and prepare     (no store)
    run     start a new generation on the same nodes                   (a store)
    end     the job's outcome

Further run job states in one generation steer workers that commit their state.

The nodes on a job state's roster are the ones who vote on the next.
"""

import zlib
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from reconvene.membership.model import Failure, JobPolicy, LoopStage, Node, Outcome, StoreAddress, Value

MAX_ROSTER = 16 * 1024 * 1024


class Entry(Value, frozen=True, array_like=True, gc=False):
    node: Node
    address: str
    node_rank: int
    slots: tuple[int, ...] = ()
    """By local rank. Empty while every slot is its worker's rank."""


class Roster(Value, frozen=True):
    entries: tuple[Entry, ...] = ()
    """In the order of succession: the first that can be reached coordinates."""
    commands: tuple[str, ...] = ()
    """What the job's nodes have run, which tells a latecomer from another job."""

    def by_rank(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: entry.node_rank)

    def pack(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self))


class Strikes(Value, frozen=True):
    """A host that has failed. Times in a job state are the run's age, which needs no wall clock."""

    host: str
    count: int
    last: float
    until: float
    symptom: tuple[int, int] | None = None
    """The rank and exit code of its last failure."""


class JobState(Value, frozen=True):
    run: str
    number: int
    policy: JobPolicy
    roster: bytes
    """Packed, since every node holds it but few have to read it."""
    pause: int
    """The number of the latest pause."""
    reason: str = ""
    cause: Failure | None = None
    """During a pause, the failure that has led to it."""
    gaps: tuple[int, ...] = ()
    """During a pause, the node ranks that have fallen vacant since the last generation."""
    generation: int = 0
    store: StoreAddress | None = None
    started: float = 0.0
    winding_down: bool = False
    """Nodes whose workers had succeeded are gone from the roster."""
    outcome: Outcome | None = None
    restarts: int = 0
    lineup: int = 0
    """A digest of the last generation's nodes and restart count."""
    resets: int = 0
    """How often that has changed."""
    quick_failures: int = 0
    resume: float = 0.0
    strikes: tuple[Strikes, ...] = ()
    leavers: tuple[str, ...] = ()
    """Nodes that have said goodbye, and whose workers may still be saving."""
    recovering: bool = False
    """Workers hold state that can heal others, so they are kept through the pause."""
    shares: dict[str, tuple[int, ...]] = {}  # noqa: RUF012  msgspec copies it.
    """The local ranks that take part, for nodes where not all do."""
    stage: LoopStage = LoopStage.OUTSIDE
    """STOPPED or SAVED, if the workers are to get there."""
    released: tuple[int, int] = (0, 0)
    """The last generation in which an elastic function was allowed to return, and how often."""
    announcement: str = ""
    """From the worker that leads the others, if one does."""

    def is_idle(self, node: Node) -> bool:
        return self.shares.get(node.id) == ()

    def workers_of(self, node: Node) -> int:
        """Those that take part."""
        return len(self.shares.get(node.id, range(node.workers)))

    def local_ranks_by_node(self) -> list[Sequence[int]]:
        """Returns the local ranks of each node that take part, or that will once the pause is over."""
        shares = self.shares if self.store else {}
        return [shares.get(each.node.id, range(each.node.workers)) for each in self.unpack_roster().by_rank()]

    def unpack_roster(self) -> Roster:
        return _ROSTER.decode(zlib.decompressobj().decompress(self.roster, MAX_ROSTER))


_ROSTER = msgspec.msgpack.Decoder(Roster)

Ballot = tuple[int, str]


class Proposal(Value, frozen=True):
    ballot: Ballot
    job_state: JobState

    def in_brief(self, previous: JobState) -> "Proposal":
        """Without the roster, if the voters hold that one already."""
        same = self.job_state.roster == previous.roster
        return replace(self, job_state=replace(self.job_state, roster=b"")) if same else self

    def in_full(self, previous: JobState) -> "Proposal":
        return replace(
            self, job_state=replace(self.job_state, roster=self.job_state.roster or previous.roster)
        )


class Standing(Value, frozen=True):
    """How far along a node is, to judge who should follow whom."""

    run: str = ""
    """Empty before a run is founded."""
    number: int = 0
    age: float = 0.0
    in_office: bool = False
    """It coordinates enough nodes to decide."""

    def outranks(self, other: "Standing") -> bool:
        if not (self.run and other.run):
            return bool(self.run)
        if self.run == other.run:
            return (self.number, self.in_office) > (other.number, other.in_office)
        # Ages are measured apart and travel, so close ones are a tie.
        elder = self.age > other.age if abs(self.age - other.age) > 2.0 else self.run < other.run
        return self.in_office and (elder or not other.in_office)
