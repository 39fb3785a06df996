"""One worker process as its agent knows it, and what all of a node's workers add up to."""

from collections.abc import Collection
from dataclasses import dataclass

from reconvene.agent.children import Child
from reconvene.agent.logs import AttemptLogs
from reconvene.agent.streams import Stream
from reconvene.agent.worker_server import WorkerConnection
from reconvene.ipc.status_reader import StatusReader
from reconvene.ipc.worker_protocol import WorkerPhase, WorkerRole, WorkerStatus
from reconvene.membership.events import Keep
from reconvene.membership.model import LoopStage, WorkerSummary

_STAGES = {
    WorkerPhase.INSIDE: LoopStage.INSIDE,
    WorkerPhase.FINISHED: LoopStage.FINISHED,
    WorkerPhase.STOPPED: LoopStage.STOPPED,
    WorkerPhase.SAVED: LoopStage.SAVED,
}


@dataclass(eq=False)
class Process:
    """A worker, or the store."""

    rank: int
    local_rank: int
    attempt: int
    child: Child
    stderr: Stream | None
    error_file: str = ""
    dismissed: bool = False
    """We are ending it, so that is no failure."""
    reported: bool = False
    killed_for: str = ""
    suspicions: int = 0

    @property
    def alive(self) -> bool:
        return not self.child.exit_code.done()


@dataclass(eq=False, kw_only=True)
class Worker(Process):
    line: WorkerConnection
    logs: AttemptLogs
    status_file: StatusReader
    stdout: Stream | None
    generation: int = 0
    """The last that it was given a place in."""
    alone: bool = False
    """It was told to go to the elastic function on its own."""
    status: WorkerStatus | None = None
    last_saves: int = 0
    """How many it has been ordered to make."""
    was_signalled: bool = False
    """It has caught a signal that would have killed it."""
    is_exiting: bool = False
    """It has said that it is leaving its elastic function, so the state cannot be left to it."""

    @property
    def pid(self) -> int:
        """Of the script, as far as it has told us."""
        return self.line.caller or self.child.pid

    @property
    def has_raised(self) -> bool:
        """An error of its own, by its own account."""
        return self.status is not None and self.status.raised

    @property
    def role(self) -> WorkerRole | None:
        return self.status.role if self.status else None

    @property
    def is_expendable(self) -> bool:
        return self.status is not None and self.role is WorkerRole.HELPER and self.status.progressed

    @property
    def has_succeeded(self) -> bool:
        return not self.alive and self.child.exit_code.result() == 0

    @property
    def has_concluded(self) -> bool:
        return self.role is WorkerRole.LEADER and self.has_succeeded

    @property
    def has_completed(self) -> bool:
        """Tells whether it has succeeded after training that a new worker would do again."""
        return self.has_succeeded and self.status is not None and self.status.has_returned

    @property
    def parts_to_save(self) -> tuple[str, ...]:
        """Returns the parts of the state whose last commit it could save alone."""
        return self.status.parts_to_save if self.status and self.alive else ()

    @property
    def is_placed(self) -> bool:
        """It has not given up its last generation."""
        return self.generation > (self.status.left if self.status else 0)

    @property
    def is_parked(self) -> bool:
        """It waits for orders, so one to exit is heard."""
        waits = self.status is not None and self.status.phase in (
            WorkerPhase.WAITING,
            WorkerPhase.STOPPED,
            WorkerPhase.SAVED,
        )
        return waits or self.role is WorkerRole.HELPER

    @property
    def at_gate(self) -> bool:
        return self.status is not None and self.status.phase is WorkerPhase.INITIALIZING and not self.alone

    @property
    def is_in_function(self) -> bool:
        return self.status is not None and self.status.phase not in (
            WorkerPhase.INITIALIZING,
            WorkerPhase.OUTSIDE,
        )

    @property
    def is_healable(self) -> bool:
        return self.is_in_function and self.status is not None and self.status.recovers

    def is_kept(self, keep: Keep) -> bool:
        if keep is Keep.NONE or not self.alive:
            return False
        if self.role is WorkerRole.HELPER or (self.alone and not self.generation):
            return keep is Keep.ALL and (self.status is None or self.status.recovers)
        return self.status is not None and self.status.recovers


def summarize(
    workers: Collection[Worker], generation: int | None, *, concluded: bool, completed: bool
) -> WorkerSummary:
    """`generation` is the one that runs, if any."""
    living = [worker for worker in workers if worker.alive and not worker.dismissed]
    working = [worker for worker in workers if worker.generation == generation]
    current = [w.status for w in working if w.status and w.status.generation == generation and w.alive]
    all_current = bool(current) and len(current) == len(working)
    return WorkerSummary(
        declared=any(worker.role is WorkerRole.PEER for worker in living),
        holds_state=any(w.is_healable and w.generation and w.role is not WorkerRole.HELPER for w in living),
        ready=tuple(sorted(w.local_rank for w in living if w.is_healable and not w.is_placed)),
        awaited=() if generation else tuple(sorted(w.rank for w in living if w.is_placed)),
        stage=min(_STAGES.get(s.phase, LoopStage.OUTSIDE) for s in current)
        if all_current
        else LoopStage.OUTSIDE,
        finishes=min(status.finishes for status in current) if all_current else 0,
        failing=any(worker.has_raised for worker in workers if not worker.reported),
        progressed=any(status.progressed for status in current),
        announcement=next((w.status.announcement for w in living if w.status and w.status.announcement), ""),
        concluded=concluded,
        completed=completed,
    )
