"""The values that membership reasons about."""

import enum
from collections.abc import Collection

from msgspec import Struct

from reconvene.constants import DEFAULT_HEARTBEAT_TIMEOUT, DEFAULT_JOB_ID
from reconvene.errors import HUNG, LAUNCHER_FAILED, signal_status
from reconvene.reasons import Code, Reason
from reconvene.text import signal_name

STORE_RANK = -1
# Of a node's loss, or of a hang in which no rank stands out.
NO_RANK = -2
# The attempt of a failure that costs nothing.
EXCUSED = -1


class Value(Struct, frozen=True):
    pass


class JobPolicy(Value, frozen=True):
    """What a node believes the job to be. The founder's policy hold for the whole run."""

    job_id: str = DEFAULT_JOB_ID
    min_nodes: int = 1
    max_nodes: int = 1
    max_restarts: int = 0
    fatal_exit_codes: frozenset[int] = frozenset()
    max_backoff: float = 30.0
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT
    """Seconds without a word after which a node may be left out."""
    min_workers: int = 0
    """With this many ready, a recovery does not wait for the rest. 0 waits for all."""
    min_slots: int = 0
    """The nodes must have this many together, however many nodes that takes."""
    start_slots: int = 0
    """The same, for the job to start at all."""
    max_reconfigurations: int | None = None
    """How often the job may go on after a failure, or with other nodes."""
    fails_without_survivor: bool = False
    """The job fails where it would otherwise start all workers again."""
    node_loss_counts_as_restart: bool = False
    """Starting all workers again for a lost node counts as a restart."""
    ends_at_first_failure: bool = True
    """If not, the other workers run on after one has failed, until all have exited or the job is stopped."""
    uses_etcd: bool = False
    """JobStates are recorded at an arbiter, which takes the place of a majority."""
    has_fixed_nodes: bool = False
    """No node will come in the place of one that has ended."""
    withdrawn: int = 0
    """Nodes that the scheduler has taken away while it lets the job run. They lower the minimum."""
    node_counts: frozenset[int] = frozenset()
    """The only ones that the job may have, if it has --world-sizes."""

    def is_met_by(self, nodes: Collection["Node"], *, founding: bool = False) -> bool:
        needed = max(self.min_slots, self.start_slots * founding)
        has_workers = not needed or sum(node.workers for node in nodes) >= needed
        return (
            len(nodes) >= max(self.min_nodes - self.withdrawn, min(self.node_counts, default=1))
            and has_workers
        )

    @property
    def nnodes(self) -> str:
        return (
            str(self.max_nodes) if self.min_nodes == self.max_nodes else f"{self.min_nodes}:{self.max_nodes}"
        )


class Timeouts(Value, frozen=True):
    """Seconds, on the monotonic clock of whoever waits."""

    join: float = 600.0
    last_call: float | None = None
    close: float = 5.0
    grace: float = 30.0
    """What stopping workers may take."""
    arrival: float = 0.0
    """Added to `join` before a run is founded."""
    loading: float = 0.0
    """Added to `join` for libraries to load."""
    parting: float = 0.0
    """Added to `grace` for workers to reach a commit before their node leaves."""
    exit_barrier: float | None = None
    """How long a node whose workers have succeeded waits for the other nodes, if not until they end."""


class Node(Value, frozen=True, array_like=True, gc=False):
    """One agent process. A restarted agent is a new node."""

    id: str
    host: str
    pid: int
    workers: int
    role: str = "default"
    command: str = ""
    """A digest of the command line, which tells two jobs with the default id apart."""
    rank: int | None = None
    """`--node-rank`, in the static form."""
    address: str | None = None
    """`--local-addr`, which overrides what the route shows."""
    port: int = 0
    """Where it listens for other agents."""
    order: int = 0
    """Its place in the user's list of hosts."""

    @property
    def name(self) -> str:
        return f"{self.host} (pid {self.pid})"


class Route(Value, frozen=True):
    """The two ends of a node's connection to the coordinator, as that node sees them."""

    near: str
    far: str

    @property
    def within_one_host(self) -> bool:
        return self.near == self.far or self.near.startswith("127.") or self.near == "::1"


class StoreAddress(Value, frozen=True):
    port: int
    served: bool
    """False when the port is only reserved, and rank 0 must serve it."""


class Assignment(Value, frozen=True):
    """One node's part in one generation."""

    run: str
    generation: int
    restarts: int
    max_restarts: int
    node_rank: int
    node_count: int
    first_rank: int
    world_size: int
    first_role_rank: int
    role_size: int
    address: str
    store_address: str
    store: StoreAddress
    local_ranks: tuple[int, ...]
    """The workers that take part, which have the ranks from `first_rank` on."""
    slots: tuple[int, ...]
    """By local rank."""
    heals: bool
    """Its workers run already, and meet in the elastic function."""
    host_rank: int = 0
    host_count: int = 1
    """As `node_rank` and `node_count`, with all nodes on one host taken as one."""

    def rank_of(self, local_rank: int) -> int:
        return self.first_rank + self.local_ranks.index(local_rank)


class LoopStage(enum.IntEnum):
    """Where workers are, as seen from the elastic function."""

    OUTSIDE = 0
    INSIDE = 1
    FINISHED = 2
    STOPPED = 3
    """At the commit that all have agreed on."""
    SAVED = 4


class WorkerSummary(Value, frozen=True):
    """A node's workers, as far as they have called `rc.init`."""

    declared: bool = False
    holds_state: bool = False
    """One of them can heal others."""
    ready: tuple[int, ...] = ()
    """The local ranks that wait at the elastic function."""
    awaited: tuple[int, ...] = ()
    """Ranks that have yet to notice that their generation has ended."""
    stage: LoopStage = LoopStage.OUTSIDE
    """Of the slowest."""
    finishes: int = 0
    """How often all have finished an elastic function in this generation."""
    progressed: bool = False
    failing: bool = False
    """One has raised an error of its own, and has yet to exit."""
    announcement: str = ""
    """What a worker that leads the others wants them to know."""
    concluded: bool = False
    """Such a worker has succeeded."""
    completed: bool = False
    """One has finished its training and succeeded, and new workers would do that training again."""


class FailureKind(enum.StrEnum):
    EXIT = enum.auto()
    """With a code or by a signal, and nothing more is known."""
    RAISED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    CRASH = enum.auto()
    ABORT_AT_EXIT = enum.auto()
    PEER_LOSS = enum.auto()
    TIMEOUT = enum.auto()
    """It gave up waiting for a peer."""
    LEFT_EARLY = enum.auto()
    ABSENT = enum.auto()
    """It lives, but a peer gave up waiting for it."""
    HANG = enum.auto()
    NODE_LOST = enum.auto()


class Failure(Value, frozen=True):
    """A worker that ended badly, or with STORE_RANK the store."""

    rank: int
    local_rank: int
    host: str
    pid: int
    exit_code: int
    """Negative for a signal."""
    detail: str = ""
    """Its traceback or stack, else the last lines of its standard error."""
    error_file: str = ""
    maybe_consequence: bool = False
    """It may have failed only because a peer went away."""
    attempt: int = 0
    """The restart count when it was last started or healed. An earlier one has been paid for."""
    alive: bool = False
    """Only its connections broke."""
    killed_for: str = ""
    """Why its agent killed it."""
    expendable: bool = False
    """It only served another worker."""
    kind: FailureKind = FailureKind.EXIT
    summary: str = ""
    """What the headline says besides the kind."""
    output: str = ""
    """Its last lines before `detail`."""
    others: str = ""
    """Where the other ranks stood, if they were asked."""
    was_signalled: bool = False
    """It had got a signal that tells a process to stop."""
    is_fatal: bool = False
    """By the worker's own account, a restart would not help."""

    @property
    def precedence(self) -> tuple[int, bool, bool]:
        """The lowest is the likeliest cause. A rank that times out hangs up on its other peers."""
        return (
            -self.attempt,
            self.maybe_consequence,
            self.maybe_consequence and self.kind is not FailureKind.TIMEOUT,
        )

    @property
    def status(self) -> int:
        if self.rank == STORE_RANK:
            return LAUNCHER_FAILED
        if self.kind is FailureKind.HANG:
            return HUNG
        return signal_status(-self.exit_code) if self.exit_code < 0 else self.exit_code or 1

    @property
    def headline(self) -> str:
        if self.rank == NO_RANK:
            return f"the job made {self.summary}, and no rank stands out"
        if self.rank == STORE_RANK:
            return f"the workers' store (on {self.host}, pid {self.pid}) {self.how}"
        return f"rank {self.rank} (local rank {self.local_rank} on {self.host}, pid {self.pid}) {self.how}"

    @property
    def last_words(self) -> str:
        return f"{self.output}\n{self.detail}".strip("\n")

    @property
    def how(self) -> str:
        code = self.exit_code
        ended = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"
        match self.kind:
            case FailureKind.RAISED:
                return f"raised {self.summary}"
            case FailureKind.OUT_OF_MEMORY:
                return f"ran out of memory, and {ended}" + f"; {self.summary}" * bool(self.summary)
            case FailureKind.CRASH:
                return f"crashed in native code, and {ended}"
            case FailureKind.ABORT_AT_EXIT:
                return f"{ended} while Python exited, after its script had ended"
            case FailureKind.PEER_LOSS:
                return "lost its connection to a peer"
            case FailureKind.TIMEOUT:
                return "timed out waiting for a peer"
            case FailureKind.LEFT_EARLY | FailureKind.ABSENT | FailureKind.HANG:
                return self.summary
        return f"was killed for being {self.killed_for}" if self.killed_for else ended


class Outcome(Value, frozen=True):
    status: int
    reason: Reason = Reason(Code.SUCCEEDED)
    cause: Failure | None = None
    consequences: tuple[int, ...] = ()
    """The other ranks that had failed when the outcome was decided."""
    coincident: dict[int, str] = {}
    """How some of those failed, whose failure does not follow from a peer's."""
    world_size: int = 0


class DrainRequest(Value, frozen=True):
    """A node's wish to go once its workers have stopped at a commit."""

    outcome: Outcome
    ends_job: bool = False
