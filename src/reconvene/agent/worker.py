"""A worker process as its agent knows it, with the table of its states, and the summary of all of them.

The agent keeps a `WorkerState`, which says whether the worker has a rank. A worker that has connected also
reports a `WorkerPhase`, which says where its script is.
"""

import enum
import socket
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import NamedTuple

from reconvene import log
from reconvene.agent.children import Child
from reconvene.agent.logs import AttemptLogs
from reconvene.agent.streams import Stream
from reconvene.agent.worker_server import WorkerConnection
from reconvene.ipc.status_file import StatusReader
from reconvene.ipc.worker_protocol import WorkerPhase, WorkerRole, WorkerStatus
from reconvene.membership.events import Keep
from reconvene.membership.leaving import Need
from reconvene.membership.model import STORE_RANK, Leaver, LoopStage, WorkerSummary

logger = log.get_logger(__name__)


class WorkerState(enum.Enum):
    """What the agent has made of a worker. One that exits stays in its last state."""

    IDLE = enum.auto()
    """It has no rank: it is new, or has given up the groups of its last generation."""
    PLACEHOLDER = enum.auto()
    """It is a replacement on its way to the elastic function, with a rank that may yet change."""
    ASSIGNED = enum.auto()
    """It has a rank in the generation that runs."""
    INTERRUPTED = enum.auto()
    """Its generation has ended, and it has yet to give up its groups."""
    DISMISSED = enum.auto()
    """The agent is ending it, so its exit is no failure."""


class WorkerEvent(enum.Enum):
    """What changes a worker's state."""

    ASSIGN = enum.auto()
    ASSIGN_PLACEHOLDER = enum.auto()
    INTERRUPT = enum.auto()
    LEAVE = enum.auto()
    """The worker reports that it has given up its generation. All other events are the agent's orders."""
    DISMISS = enum.auto()


# An event that a state does not list changes nothing.
TRANSITIONS = {
    WorkerState.IDLE: {
        WorkerEvent.ASSIGN: WorkerState.ASSIGNED,
        WorkerEvent.ASSIGN_PLACEHOLDER: WorkerState.PLACEHOLDER,
        WorkerEvent.DISMISS: WorkerState.DISMISSED,
    },
    WorkerState.PLACEHOLDER: {
        WorkerEvent.ASSIGN: WorkerState.ASSIGNED,
        WorkerEvent.DISMISS: WorkerState.DISMISSED,
    },
    WorkerState.ASSIGNED: {
        WorkerEvent.INTERRUPT: WorkerState.INTERRUPTED,
        WorkerEvent.LEAVE: WorkerState.IDLE,
        WorkerEvent.DISMISS: WorkerState.DISMISSED,
    },
    WorkerState.INTERRUPTED: {
        WorkerEvent.ASSIGN: WorkerState.ASSIGNED,
        WorkerEvent.LEAVE: WorkerState.IDLE,
        WorkerEvent.DISMISS: WorkerState.DISMISSED,
    },
    WorkerState.DISMISSED: {},
}


class PhaseMeaning(NamedTuple):
    """What follows for the agent from a phase that a worker reports."""

    stage: LoopStage
    is_in_function: bool
    waits_for_orders: bool


PHASES = {
    WorkerPhase.INITIALIZING: PhaseMeaning(LoopStage.OUTSIDE, is_in_function=False, waits_for_orders=False),
    WorkerPhase.OUTSIDE: PhaseMeaning(LoopStage.OUTSIDE, is_in_function=False, waits_for_orders=False),
    WorkerPhase.WAITING: PhaseMeaning(LoopStage.OUTSIDE, is_in_function=True, waits_for_orders=True),
    WorkerPhase.INSIDE: PhaseMeaning(LoopStage.INSIDE, is_in_function=True, waits_for_orders=False),
    WorkerPhase.FINISHED: PhaseMeaning(LoopStage.FINISHED, is_in_function=True, waits_for_orders=False),
    WorkerPhase.STOPPED: PhaseMeaning(LoopStage.STOPPED, is_in_function=True, waits_for_orders=True),
    WorkerPhase.SAVED: PhaseMeaning(LoopStage.SAVED, is_in_function=True, waits_for_orders=True),
}


def awaited_from_peers(status: WorkerStatus) -> str:
    """Returns what a worker waits for all ranks to do, if it is in a wait whose deadline the agent keeps."""
    if status.waits_to_hand_over or status.phase is WorkerPhase.STOPPED:
        return "stop at a commit"
    return "finish the elastic function" if status.phase is WorkerPhase.FINISHED else ""


@dataclass(eq=False)
class Process:
    """A process whose failure concerns the job: a worker, or the store."""

    rank: int
    local_rank: int
    attempt: int
    """The job's restart count when it was last given a rank."""
    child: Child
    stderr: Stream | None
    error_file: str = ""
    state: WorkerState = WorkerState.IDLE
    is_reported: bool = False
    """Whether the coordinator has been told of its failure."""
    killed_for: str = ""
    """Why the agent has killed it, as in `frozen for 3 s`."""

    def apply(self, event: WorkerEvent) -> None:
        """Changes its state as `TRANSITIONS` says."""
        if state := TRANSITIONS[self.state].get(event):
            name = "the store" if self.rank == STORE_RANK else f"rank {self.rank}"
            logger.info("%s (pid %d): %s -> %s", name, self.child.pid, self.state.name, state.name)
            self.state = state

    @property
    def pid(self) -> int:
        """Returns the id of the process that does its work."""
        return self.child.pid

    @property
    def alive(self) -> bool:
        """Tells whether its exit has yet to be heard of."""
        return not self.child.exit_code.done()

    @property
    def is_accounted_for(self) -> bool:
        """Tells whether it has succeeded, or its failure has been reported."""
        return self.is_reported or (not self.alive and self.child.exit_code.result() == 0)

    @property
    def is_dismissed(self) -> bool:
        """Tells whether the agent is ending it."""
        return self.state is WorkerState.DISMISSED


@dataclass(eq=False, kw_only=True)
class Worker(Process):
    """A process that runs the user's command."""

    connection: WorkerConnection
    logs: AttemptLogs
    status_file: StatusReader
    stdout: Stream | None
    generation: int = 0
    """The last one in which it has had a rank, or 0."""
    world_size: int = 0
    began_as_rank_0: bool = False
    """Whether it was rank 0 when `rc.init` returned."""
    gives_way: bool = False
    """Whether a new worker is to take its place, to begin as rank 0."""
    status: WorkerStatus | None = None
    """None until it connects, which an unmodified script never does."""
    was_signalled: bool = False
    """Whether it has caught a signal that would have killed it."""

    @property
    def pid(self) -> int:
        """Returns the id of the process that has connected, which a shell wrapper may have started."""
        return self.connection.pid or self.child.pid

    @property
    def role(self) -> WorkerRole | None:
        """Returns the role that it has reported, if any."""
        return self.status.role if self.status else None

    @property
    def has_rank(self) -> bool:
        """Tells whether it has yet to give up its last generation."""
        return self.state in (WorkerState.ASSIGNED, WorkerState.INTERRUPTED)

    @property
    def is_initializing(self) -> bool:
        """Tells whether it is in `rc.init`, and will not get past that without an order."""
        is_in_init = self.status is not None and self.status.phase is WorkerPhase.INITIALIZING
        return is_in_init and self.state is not WorkerState.PLACEHOLDER

    @property
    def is_in_function(self) -> bool:
        """Tells whether it is in an elastic function, or waits at one."""
        return self.status is not None and PHASES[self.status.phase].is_in_function

    @property
    def waits_for_orders(self) -> bool:
        """Tells whether it would act on an order to exit."""
        if self.status is None:
            return False
        cannot_go_on = self.status.needs_restart or self.status.required_size not in (
            None,
            0,
            self.world_size,
        )
        return PHASES[self.status.phase].waits_for_orders or self.role is WorkerRole.HELPER or cannot_go_on

    @property
    def has_stopped(self) -> bool:
        """Tells whether it has stopped at a commit with all others, and so has handed its state over."""
        return self.status is not None and PHASES[self.status.phase].stage >= LoopStage.STOPPED

    @property
    def as_leaver(self) -> Leaver | None:
        """Describes how it has left the elastic function, unless it has failed or is about to."""
        if not (self.status and (left := self.status.departure)) or self.is_dismissed:
            return None
        if self.status_file.trace or (not self.alive and self.child.exit_code.result()):
            return None
        return Leaver(
            self.rank,
            self.local_rank,
            socket.gethostname(),
            self.child.pid,
            self.status.generation,
            has_succeeded=not self.alive,
            **asdict(left),
        )

    @property
    def need_of_leaver(self) -> Need:
        """Returns what it does about a rank that has left the elastic function."""
        if self.status is None:
            return Need.UNKNOWN
        need = self.status.need_of_leaver
        return Need.HAS_LEFT if self.status.departure and need is not Need.WAITS_AT_END else need

    def is_kept(self, keep: Keep) -> bool:
        """Tells whether it stays when its generation ends."""
        if keep is Keep.NONE or not self.alive or self.gives_way:
            return False
        if self.role is WorkerRole.HELPER or self.state is WorkerState.PLACEHOLDER:
            return keep is Keep.ALL and (self.status is None or self.status.recovers)
        return self.status is not None and self.status.recovers


def summarize(
    workers: Collection[Worker], generation: int | None, *, leader_succeeded: bool, completed: bool
) -> WorkerSummary:
    """Returns what the coordinator needs to know of a node's workers. `generation` is the one that runs."""
    living = [worker for worker in workers if worker.alive and not worker.is_dismissed]
    healable = [
        worker for worker in living if worker.status and worker.status.recovers and worker.is_in_function
    ]
    holders = [each.local_rank for each in healable if each.generation and each.role is not WorkerRole.HELPER]
    peers = [worker.status for worker in healable if worker.status and worker.role is WorkerRole.PEER]
    working = [worker for worker in workers if worker.generation == generation]
    current = [w.status for w in working if w.status and w.status.generation == generation and w.alive]
    stage, finishes = LoopStage.OUTSIDE, 0
    if current and len(current) == len(working):
        stage = min(PHASES[status.phase].stage for status in current)
        finishes = min(status.finishes for status in current)
    leavers = filter(None, (worker.as_leaver for worker in working))
    needs = [worker.need_of_leaver for worker in working]
    unreported = [worker for worker in workers if not worker.is_accounted_for]
    return WorkerSummary(
        has_called_init=any(worker.role is WorkerRole.PEER for worker in living),
        holds_state=bool(holders),
        ready=tuple(sorted(worker.local_rank for worker in healable if not worker.has_rank)),
        awaited=() if generation else tuple(sorted(worker.rank for worker in living if worker.has_rank)),
        stage=stage,
        finishes=finishes,
        failing=any(worker.status and worker.status.raised for worker in unreported),
        progressed=any(status.progressed for status in current),
        announcement=next(filter(None, (w.status.announcement for w in living if w.status)), ""),
        leader_succeeded=leader_succeeded,
        completed=completed,
        first_is_sole_holder=holders == [0],
        first_began_as_rank_0=any(worker.began_as_rank_0 and not worker.local_rank for worker in living),
        minds_rank_0=any(not status.may_become_rank_0 for status in peers),
        needs_restart=any(worker.status and worker.status.needs_restart for worker in living),
        waits_for_peers=any(map(awaited_from_peers, current)),
        leaver=min(leavers, key=lambda each: each.precedence, default=None),
        need_of_leaver=Need.COMMITS_ON if Need.COMMITS_ON in needs else min(needs, default=Need.UNKNOWN),
    )
