"""What passes between an agent and a worker that has called `rc.init` or `reconvene.dask.connect`.

The worker connects to the socket that LINK_VARIABLE names, proves which worker it is, and then sends its
whole `WorkerStatus` whenever that changes. The agent sends `Welcome`, and then any of `ToWorker`.
"""

import enum
from dataclasses import dataclass, field

from reconvene.membership.leaving import LeavingWay, Need

LINK_VARIABLE = "RECONVENE_LINK"
# An agent holds so many files for each worker's own commits, and so many more for those that it mirrors.
OWN_FILES, MIRROR_FILES = 4, 2
# The seconds of torch's default, for workers that have not said what their group's timeout is.
DEFAULT_GROUP_TIMEOUT = 1800.0


class WorkerPhase(enum.StrEnum):
    """Where a worker is, with respect to its elastic function."""

    INITIALIZING = enum.auto()
    """It is in `rc.init`."""
    OUTSIDE = enum.auto()
    WAITING = enum.auto()
    """It waits at the function for a generation, with no group."""
    INSIDE = enum.auto()
    FINISHED = enum.auto()
    STOPPED = enum.auto()
    SAVED = enum.auto()


class WorkerRole(enum.StrEnum):
    """What a worker's success or failure means for the job."""

    PEER = enum.auto()
    """It is one of a group of equals."""
    LEADER = enum.auto()
    """It alone holds state, and its success is the job's."""
    HELPER = enum.auto()
    """It works for the leader, and once it has `progressed` is replaced at no cost."""


class ExitAction(enum.StrEnum):
    """The agent's answer to a worker that has caught a signal which would have killed it."""

    EXIT = enum.auto()
    STAY = enum.auto()
    """The signal has come to the whole node, which stops in order."""


@dataclass(frozen=True)
class SaveStatus:
    """The last good save in a folder, and what has gone wrong since."""

    folder: str
    commit: int | None = None
    at: float = 0.0
    """When that commit was saved, in seconds since 1970."""
    error: str = ""
    identity: str = ""
    """The name by which the next checkpoint's manifest refers to that one."""
    since: float = 0.0
    """When the job began to use the folder."""


@dataclass(frozen=True)
class SaverSettings:
    """What a worker leaves with its agent, so that the last commit can be saved without any worker."""

    pickled: bytes = field(default=b"", repr=False)
    """Only a saver reads it. It may hold credentials, and is empty if there is nothing to save."""
    timeout: float = 0.0
    is_resumable: bool = False
    """Whether new workers would go on from the commit in memory."""


class MirrorStage(enum.IntEnum):
    """How far a generation has come in protecting its state from the loss of a node."""

    HEALED = 0  # It has only what earlier generations have left.
    MIRRORED = 1
    HANDED_OVER = 2


@dataclass(frozen=True)
class StableCommit:
    """What a node holds of the commit that the job would go back to, if it had to do without a node."""

    generation: int
    stage: MirrorStage
    ranks: tuple[int, ...]
    """The ranks, as they were at that commit, whose records it has as its own or as a mirror."""
    is_per_rank: bool
    ranks_to_come: tuple[int, ...] = ()
    """At the stage HEALED, the ranks whose records it will have at the next."""


@dataclass(frozen=True)
class Rollback:
    """A generation begins further back than the job's last commit."""

    generation: int
    reached: int
    commit: int
    reason: str

    def __str__(self) -> str:
        return f"going back from commit {self.reached} to commit {self.commit}: {self.reason}"


@dataclass(frozen=True)
class Departure:
    """How a worker has left the elastic function. `membership.model.Leaver` explains the fields."""

    entry: int
    way: LeavingWay
    how: str
    stack: str
    commits: int
    collectives: dict[str, int]


@dataclass(frozen=True)
class WorkerStatus:
    """All that a worker tells its agent."""

    role: WorkerRole = WorkerRole.PEER
    announcement: str = ""
    """What the leader has to tell all helpers."""
    phase: WorkerPhase = WorkerPhase.INITIALIZING
    generation: int = 0
    """The last generation that it has entered."""
    left_generation: int = 0
    """The last generation whose groups it has given up."""
    can_heal: bool = True
    """False in an elastic function whose state a new worker could not be given."""
    can_abort: bool = True
    """False if it could not free itself from a group whose generation has ended."""
    progressed: bool = False
    finishes: int = 0
    """How often it has reached the end of an elastic function in this generation."""
    has_checkpoint: bool = False
    """It has saved the commit at which it has stopped."""
    is_aborting: bool = False
    """It is in an aborted collective, or is destroying its groups, which should take no time."""
    raised: bool = False
    """It has left the elastic function with an error of its own."""
    departure: Departure | None = None
    """It is None again once all ranks have returned, and if an exception ends the script."""
    need_of_leaver: Need = Need.UNKNOWN
    timeout: float = 0.0
    """The seconds of its default group's timeout, or 0 if it has not made that group through us."""
    lost_peer_error: str = ""
    """The error with which it lost a peer in this generation."""
    is_fatal: bool = False
    """It has raised an error that a restart would not cure."""
    has_returned: bool = False
    """Its last elastic function has returned, and no checkpoint would tell a new worker so."""
    holds_commits: bool | None = None
    """Its node's commit files hold a commit from which new workers could go on. None until it knows."""
    stable_commit: StableCommit | None = None
    required_size: int | None = None
    """The only number of workers with which the state can go on, or 0 for any. None until it knows."""
    size_reason: str = ""
    """Why that is so, as in `state.loader differs by rank`."""
    waits_to_hand_over: bool = False
    """It is at the commit where all are to stop, and waits for the others so as to mirror that."""
    must_stay: bool = False
    """It has stopped at a commit, and the other nodes would lack some of the state without its own."""
    needs_restart: bool = False
    """The state is lost, and all workers have to run the script again. That is no failure."""
    may_become_rank_0: bool = False
    """It can be given rank 0 although it has begun with another, as Horovod promises."""
    rollback: Rollback | None = None
    saves: SaveStatus | None = None
    folder: str = ""
    """Where the script's first State is saved."""
    folder_is_finished: bool = False
    """That State's elastic function has returned."""
    tenure: str = ""
    """The run's hold on its folder's lease. Only workers read it."""
    waits_for_storage: bool = False
    saves_at_stop: bool = False
    """It can save only once all workers have stopped at one commit."""
    saver_settings: SaverSettings | None = None
    """They are only in the one status that brings them."""
    exit_requests: int = 0
    """How often it has asked for an ExitAction."""

    @property
    def recovers(self) -> bool:
        """Whether it can go on in another generation."""
        return self.can_heal and self.can_abort


@dataclass(frozen=True)
class RankAssignment:
    """A worker's rank and environment in one generation, and what its agent remembers of the job."""

    generation: int
    slot: int
    variables: dict[str, str] = field(repr=False)
    neighbours: dict[int, int]
    """The slot of each rank on this node."""
    address: str
    """This node's address, for the job's other nodes."""
    secret: str = field(repr=False)
    """It is the same for all of the job's workers, and empty on several nodes without a token."""
    run: str
    agent_pid: int
    agent: str
    """The agent's process, as `linux.process_identity` names it."""
    reached: tuple[int, int, int]
    """How far this node's workers had come: the generation, the number of the State, and the commit."""
    folder: str
    folder_is_finished: bool
    """This and `folder` are what the node's workers last had in their status."""
    saves: SaveStatus | None = None
    """The last good save that this node has heard of."""
    has_fixed_size: bool = False
    """Whether the node's workers last said that the state fits only one size."""
    tenure: str = ""
    """It is what the node's workers last had in their status."""


class JoinMode(enum.StrEnum):
    """How a worker gets into the generation that it is assigned to."""

    FORM_GROUP = enum.auto()
    """All workers are new, and meet in `rc.init`."""
    PLACEHOLDER = enum.auto()
    """It is a replacement, and goes to the elastic function with a placeholder for a group."""
    HEAL = enum.auto()
    """The workers meet in the elastic function, where those with state heal the rest."""


@dataclass(frozen=True)
class Identify:
    """The worker's first message, which proves which worker it is."""

    key: str = field(repr=False)


@dataclass(frozen=True)
class Welcome:
    """The agent's first message."""

    checkpoint_signal: int
    """0 if the job has none."""


@dataclass(frozen=True)
class Assign:
    """Gives the worker its rank in a generation."""

    mode: JoinMode
    assignment: RankAssignment


@dataclass(frozen=True)
class CommitFilePaths:
    """Says where the agent holds the commit files of each local rank. It is empty if it could make none."""

    by_local_rank: tuple[tuple[str, ...], ...]
    local_rank: int | None
    """That of the worker that is told, among its agent's. `LOCAL_RANK` may count otherwise."""


@dataclass(frozen=True)
class NodeIsLeaving:
    """This node is being drained, so no mirror is safe on it."""


@dataclass(frozen=True)
class Interrupt:
    """The generation has ended, so the worker is to give up its groups."""


@dataclass(frozen=True)
class StopAtCommit:
    """All workers are to agree on a commit, and stop there."""


@dataclass(frozen=True)
class SaveAtStop:
    """All workers have stopped at one commit, and are to save it."""


@dataclass(frozen=True)
class HoldCommits:
    """The worker is to make no commit until `ResumeCommits`, as its last one is being saved."""

    ends_job: bool


@dataclass(frozen=True)
class ResumeCommits:
    """The save is over, so a worker that got `HoldCommits` may commit again."""


@dataclass(frozen=True)
class SaveLastCommit:
    """The agent's one message to a saver, which answers with a `SaveStatus` whenever that changes."""

    settings: SaverSettings
    files: CommitFilePaths
    ends_job: bool
    only_helps: bool
    """It is to save only if another node wants to, as the job may go on without this one."""


@dataclass(frozen=True)
class ExitAnswer:
    """Answers a worker whose `exit_requests` has gone up."""

    action: ExitAction


@dataclass(frozen=True)
class AllowReturn:
    """Every worker has finished the elastic function, so it may return."""


@dataclass(frozen=True)
class PeerHasLeft:
    """A rank has left the elastic function, so the worker is to say whether it still needs that one.

    The generation 0 takes that back.
    """

    generation: int = 0
    entry: int = 0
    commits: int = 0
    collectives: dict[str, int] = field(default_factory=dict)
    has_returned: bool = False


@dataclass(frozen=True)
class Announcement:
    """Passes on what the leading worker has announced, such as the address of Dask's scheduler."""

    text: str


@dataclass(frozen=True)
class Exit:
    """A worker that waits for orders is to exit, so that its own clean-up runs."""

    status: int


ToWorker = (
    Assign
    | CommitFilePaths
    | NodeIsLeaving
    | Interrupt
    | StopAtCommit
    | SaveAtStop
    | HoldCommits
    | ResumeCommits
    | ExitAnswer
    | AllowReturn
    | PeerHasLeft
    | Announcement
    | Exit
)
