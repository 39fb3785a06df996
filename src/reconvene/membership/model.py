"""The values that membership shares with the rest of reconvene: settings, nodes, failures and outcomes."""

import enum

from msgspec import Struct

from reconvene.constants import DEFAULT_HEARTBEAT_TIMEOUT, DEFAULT_JOB_ID
from reconvene.errors import HUNG, LAUNCHER_FAILED, signal_status
from reconvene.membership.leaving import LeavingWay, Need
from reconvene.reasons import Code, Reason
from reconvene.text import signal_name

STORE_RANK = -1
NO_RANK = -2  # The rank of a node's loss, or of a hang in which no rank stands out.
EXCUSED = -1  # The attempt of a failure that does not count as a restart.


class JobPolicy(Struct, frozen=True):
    """The job-wide settings. Those of the node that starts a run hold for all of it.

    Consensus goes by the node counts, `heartbeat_timeout` and `uses_etcd`. Only `policy` reads the rest.
    """

    job_id: str = DEFAULT_JOB_ID
    min_nodes: int = 1
    max_nodes: int = 1
    max_restarts: int = 0
    fatal_exit_codes: frozenset[int] = frozenset()
    max_backoff: float = 30.0
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT  # A node that is silent for so long may be left out.
    min_workers: int = 0  # With this many ready, a recovery does not wait for the rest. 0 waits for all.
    min_slots: int = 0  # The nodes must have this many workers together, however many nodes that takes.
    start_slots: int = 0  # They must have this many for the job to start at all.
    max_reconfigurations: int | None = None  # How often it may go on after a failure or with other nodes.
    fails_without_survivor: bool = False  # The job fails where it would otherwise start all workers again.
    node_loss_counts_as_restart: bool = False  # It counts only if all workers must start again.
    ends_at_first_failure: bool = True
    """If not, the other workers run on after one has failed, until all have exited or the job is stopped."""
    uses_etcd: bool = False  # Job states are recorded in etcd, which takes the place of a majority.
    has_fixed_nodes: bool = False  # No node will come in the place of one that has ended.
    node_counts: frozenset[int] = frozenset()  # The only ones that the job may have, under --world-sizes.
    lasting_name: str = ""  # It is the same when a scheduler starts the job again, and no other job's.

    @property
    def nnodes(self) -> str:
        """Returns the range of node counts as `--nnodes` takes it."""
        if self.min_nodes == self.max_nodes:
            return str(self.max_nodes)
        return f"{self.min_nodes}:{self.max_nodes}"


class Timeouts(Struct, frozen=True):
    """How long one node waits, in seconds on its own monotonic clock."""

    join: float = 600.0
    last_call: float | None = None
    close: float = 5.0
    grace: float = 30.0  # What stopping the workers may take.
    extra_start_time: float = 0.0  # Added to `join` before a run has started.
    extra_import_time: float = 0.0  # Added to `join` for libraries to load.
    extra_drain_time: float = 0.0  # Added to `grace` for a leaving node's workers to reach a commit.
    exit_barrier: float | None = None
    """How long a node whose workers have succeeded waits for the other nodes, if not until they end."""


class Node(Struct, frozen=True, array_like=True, gc=False):
    """One agent process. A restarted agent is a new node."""

    id: str
    host: str
    pid: int
    workers: int
    role: str = "default"
    command: str = ""  # A digest of the command line, which tells two jobs with the default id apart.
    rank: int | None = None  # Its --node-rank, in the static form.
    address: str | None = None  # Its --local-addr, which overrides what the route shows.
    port: int = 0  # Where it listens for other agents.
    order: int = 0  # Its place in the user's list of hosts.
    home: bytes = b""  # The tag of the key in its user's home, if it goes by one.

    @property
    def name(self) -> str:
        """Returns what messages call this node."""
        return f"{self.host} (pid {self.pid})"


class Route(Struct, frozen=True):
    """The two ends of a node's connection to the coordinator, as that node sees them."""

    near: str
    far: str

    @property
    def within_one_host(self) -> bool:
        """Tells whether both ends are on the same machine."""
        return self.near == self.far or self.near.startswith("127.") or self.near == "::1"


class StoreAddress(Struct, frozen=True):
    """The port on node 0 at which a generation's workers find torch's store."""

    port: int
    served: bool  # If not, the port is only reserved, and rank 0 must serve it.


class Assignment(Struct, frozen=True):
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
    local_ranks: tuple[int, ...]  # The workers that take part, which have the ranks from `first_rank` on.
    slots: tuple[int, ...]  # Each worker's slot, by local rank.
    is_recovery: bool  # The workers run already, and meet in the elastic function.
    host_rank: int = 0  # These two are `node_rank` and `node_count`, with all nodes on one host taken as one.
    host_count: int = 1
    keeps_slots: bool = False  # A job does so only once its workers have called `rc.init`.

    def rank_of(self, local_rank: int) -> int:
        """Returns the global rank of a worker that takes part."""
        return self.first_rank + self.local_ranks.index(local_rank)


class HeldRanks(Struct, frozen=True, array_like=True, gc=False):
    """The ranks that a node has had in a generation."""

    first_rank: int = 0
    local_ranks: tuple[int, ...] = ()


class HeldRecords(Struct, frozen=True, array_like=True, gc=False):
    """Whose records a node has of the stable commit, as its own or as a mirror."""

    as_of: tuple[int, int] = (0, 0)  # A generation and its stage of mirroring. Equal ones mean one commit.
    ranks: tuple[int, ...] = ()
    is_per_rank: bool = False  # No rank's record can stand in for another's.
    ranks_to_come: tuple[int, ...] = ()  # Until the generation's first mirror, those that it will have then.


class RequiredSize(Struct, frozen=True, array_like=True, gc=False):
    """The only number of workers with which the state can go on, as a worker has reported it."""

    workers: int = 0  # 0 allows any.
    reason: str = ""
    generation: int = 0  # The one in which the worker said so.


class LoopStage(enum.IntEnum):
    """Where workers are, as seen from the elastic function."""

    OUTSIDE = 0
    INSIDE = 1
    FINISHED = 2
    STOPPED = 3  # They wait at the commit that all have agreed on.
    SAVED = 4


class NodeStall(Struct, frozen=True):
    """None of a node's workers has made progress for so many seconds, which is that node's limit."""

    seconds: float
    only_waits: bool = False  # They have done their part, and wait for other ranks or for their caller.


class Leaver(Struct, frozen=True):
    """A rank that has left the elastic function, and has not failed."""

    rank: int
    local_rank: int
    host: str
    pid: int
    generation: int
    entry: int  # How often it had entered an elastic function in that generation.
    way: LeavingWay
    how: str  # As in `returned at train.py:17`.
    stack: str
    commits: int  # How many it has made since that entry.
    collectives: dict[str, int] = {}  # How many it has queued in each of its NCCL groups.
    has_succeeded: bool = False  # Its process has exited with the status 0.

    @property
    def has_returned(self) -> bool:
        """Tells whether it waits at the function's end, where the others may yet join it."""
        return self.way is LeavingWay.RETURNED

    @property
    def precedence(self) -> tuple[int, ...]:
        """Returns a key by which the likeliest culprit comes first."""
        return -self.entry, self.has_returned, self.commits, self.rank


class WorkerSummary(Struct, frozen=True):
    """The state of those of a node's workers that have called `rc.init`."""

    has_called_init: bool = False  # There is such a worker.
    holds_state: bool = False  # One of them can heal others.
    ready: tuple[int, ...] = ()  # The local ranks that wait at the elastic function.
    awaited: tuple[int, ...] = ()  # The ranks that have yet to notice that their generation has ended.
    stage: LoopStage = LoopStage.OUTSIDE  # Where the slowest is.
    finishes: int = 0  # How often all have finished an elastic function in this generation.
    progressed: bool = False
    failing: bool = False  # One has raised an error of its own, and has yet to exit.
    announcement: str = ""  # What a worker that leads the others wants them to know, such as its address.
    leader_succeeded: bool = False  # Such a leading worker has succeeded, and with it the job.
    completed: bool = False  # One has finished its training and succeeded, which new workers would repeat.
    first_is_sole_holder: bool = False  # Local rank 0 can heal others, and no other worker here can.
    first_began_as_rank_0: bool = False  # Local rank 0 has run the top of the script as the job's rank 0.
    minds_rank_0: bool = False  # Their script may rely on that of whichever worker is rank 0.
    needs_restart: bool = False  # One asks for all of the job's workers to start again.
    waits_for_peers: bool = False  # One has finished the elastic function, or has stopped at a commit.
    leaver: Leaver | None = None
    need_of_leaver: Need = Need.UNKNOWN  # That of the first that commits on, or else the least of all.
    holds_commits: bool = False  # New workers could go on from its memory. This and the rest outlast workers.
    held_records: HeldRecords = HeldRecords()
    must_stay: bool = False  # At the last stop, its state was not handed over to other nodes.
    required_size: RequiredSize = RequiredSize()


class FailureKind(enum.StrEnum):
    """The way in which a worker has failed."""

    EXIT = enum.auto()  # It ended with a code or by a signal, and nothing more is known.
    RAISED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    CRASH = enum.auto()
    ABORT_AT_EXIT = enum.auto()
    PEER_LOSS = enum.auto()
    TIMEOUT = enum.auto()  # It gave up waiting for a peer.
    MISMATCH = enum.auto()  # Its collectives differ from its peers'.
    LEFT_EARLY = enum.auto()
    ABSENT = enum.auto()  # It lives, but a peer gave up waiting for it.
    HANG = enum.auto()
    NODE_LOST = enum.auto()


# The order among possible consequences. A rank that times out hangs up on its other peers, who then lose it.
_DOUBT = {FailureKind.RAISED: 1, FailureKind.MISMATCH: 2, FailureKind.TIMEOUT: 3, FailureKind.PEER_LOSS: 5}


class Failure(Struct, frozen=True):
    """A worker that ended badly, or with STORE_RANK the store."""

    rank: int
    local_rank: int
    host: str
    pid: int
    exit_code: int  # It is negative for a signal.
    detail: str = ""  # Its traceback or stack, else the last lines of its standard error.
    error_file: str = ""
    maybe_consequence: bool = False  # It may have failed only because a peer went away.
    attempt: int = 0  # The restart count when it last started or healed. A stale one costs no restart.
    alive: bool = False  # Only its connections broke.
    killed_for: str = ""  # Why its agent killed it.
    expendable: bool = False  # It only served a leading worker, and is replaced at no cost.
    kind: FailureKind = FailureKind.EXIT
    summary: str = ""  # The exception's first line, or what is known of the memory that ran out.
    output: str = ""  # Its last lines before `detail`.
    others: str = ""  # Where the other ranks stood, if they were asked.
    was_signalled: bool = False  # It had got a signal that tells a process to stop.
    is_fatal: bool = False  # By the worker's own account, a restart would not help.
    finding: Reason | None = None  # What the ranks' stacks show, for LEFT_EARLY, ABSENT and HANG.

    @property
    def precedence(self) -> tuple[int, int]:
        """Returns a key by which the likeliest cause is lowest."""
        return (-self.attempt, _DOUBT.get(self.kind, 4) if self.maybe_consequence else 0)

    @property
    def status(self) -> int:
        """Returns the exit status of a job that ends with this failure."""
        if self.rank == STORE_RANK:
            return LAUNCHER_FAILED
        if self.kind is FailureKind.HANG:
            return HUNG
        return signal_status(-self.exit_code) if self.exit_code < 0 else self.exit_code or 1

    @property
    def headline(self) -> Reason:
        """Returns who has failed, and how."""
        if self.rank == NO_RANK:
            return self.how
        if self.rank == STORE_RANK:
            return Code.STORE_FAILED(self.how, host=self.host, pid=self.pid)
        return Code.RANK_FAILED(
            self.how, rank=self.rank, local_rank=self.local_rank, host=self.host, pid=self.pid
        )

    @property
    def last_words(self) -> str:
        """Returns the process's last output, followed by its traceback or stack."""
        return f"{self.output}\n{self.detail}".strip("\n")

    @property
    def how(self) -> Reason:
        """Returns how the process has failed, without naming it."""
        code = self.exit_code
        ended = Code.KILLED_BY_SIGNAL(signal=signal_name(-code)) if code < 0 else Code.EXITED(code=code)
        match self.kind:
            case FailureKind.RAISED:
                return Code.RAISED(error=self.summary)
            case FailureKind.OUT_OF_MEMORY if self.summary:
                return Code.OUT_OF_MEMORY_WITH_USAGE(ended, usage=self.summary)
            case FailureKind.OUT_OF_MEMORY:
                return Code.OUT_OF_MEMORY(ended)
            case FailureKind.EXIT if self.summary and not self.killed_for:
                return Code.EXITED_AFTER_LOGGING(ended, error=self.summary)
            case FailureKind.MISMATCH if not self.finding:
                return Code.TOO_LARGE_MESSAGE()
            case FailureKind.CRASH:
                return Code.CRASHED(ended)
            case FailureKind.ABORT_AT_EXIT:
                return Code.ABORTED_AT_EXIT(ended)
            case FailureKind.PEER_LOSS:
                return Code.LOST_PEER()
            case FailureKind.TIMEOUT:
                return Code.TIMED_OUT()
        return self.finding or (Code.KILLED_BY_AGENT(state=self.killed_for) if self.killed_for else ended)


class Outcome(Struct, frozen=True):
    """How a job, or one node's part in it, has ended."""

    status: int
    reason: Reason = Code.SUCCEEDED()
    cause: Failure | None = None
    consequences: tuple[int, ...] = ()  # The other ranks that had failed when the outcome was decided.
    coincident: dict[int, Reason] = {}  # How some of those failed, if it was not because of a peer.
    world_size: int = 0


class DrainRequest(Struct, frozen=True):
    """A node's wish to leave once its workers have stopped at a commit."""

    outcome: Outcome
    ends_job: bool = False
