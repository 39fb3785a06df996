"""One node's workers, if each has a part of the state that no other has, and that a mirror has to protect."""

import dataclasses

from msgspec.structs import replace

from reconvene.agent.history import History
from reconvene.ipc.worker_protocol import StableCommit, WorkerPhase, WorkerStatus
from reconvene.membership import events as e
from reconvene.membership.model import DrainRequest, LoopStage
from tests.simulation.committing_workers import WHY, CommittingWorkers
from tests.simulation.memory import NodeMemory
from tests.simulation.mirrored_training import MirroredTraining
from tests.simulation.recovering_workers import GRACE


class MirroringWorkers(CommittingWorkers):
    """With a sharded model they all start again after each generation, and at any size.

    With `world.has_rigid_state` their values differ by rank, so they live on, but need their size.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.memory = NodeMemory()
        self.is_told_to_stop = False
        self._has_entered = self._has_ever_entered = False
        self._history = History(print)
        self._status = WorkerStatus()

    @property
    def training(self):
        return super().training and all(each._has_healed for each in self.group.assignments)

    @property
    def has_trained(self):
        return self._has_ever_entered and bool(self._holders)

    @property
    def is_leaving(self):
        return self._is_leaving

    @property
    def required_size(self):
        return self._history.required_size

    @property
    def _has_healed(self):
        return self._has_entered or not self.assignment.local_ranks

    def obey(self, order):
        match order:
            case e.Halt(ends_run=True):
                self._history.leave_run()
                self.memory = NodeMemory()  # Production keeps the records, and passes over them by their run.
            case e.Advance(LoopStage.STOPPED):
                self.is_told_to_stop = True
                return
            case e.Release():
                self._world.lineage_of(self.assignment.run).end()
                self.memory = NodeMemory()
                self._tell(holds_commits=False, required_size=0, size_reason="")
        super().obey(order)

    def terminate(self, outcome):
        if self._history.must_stay and not self._holders:
            self._is_leaving = True
            self.agent.step(e.Drain(DrainRequest(outcome)))
            self._report(GRACE, e.Leave(outcome))
        else:
            super().terminate(outcome)

    def enter(self):
        self._has_entered = self._has_ever_entered = True
        self.require_size(self.assignment.world_size if self._world.has_rigid_state else 0)
        self._tell(holds_commits=True, must_stay=False)
        if self._world.work_is_done:
            self.wind_up()

    def require_size(self, size):
        self._tell(required_size=size, size_reason=WHY if size else "")

    def note_stable(self, stage, ranks, to_come=()):
        stable = StableCommit(
            self.assignment.generation, stage, ranks, is_per_rank=True, ranks_to_come=to_come
        )
        if stable != self._status.stable_commit:
            self._tell(stable_commit=stable)

    def stop_at_commit(self, *, was_leaving):
        self._tell(must_stay=not was_leaving, phase=WorkerPhase.STOPPED)
        self._reach(self.group, LoopStage.STOPPED)

    def _halt(self, keep):
        super()._halt(keep if self._world.has_rigid_state else e.Keep.NONE)
        self._has_entered = self.is_told_to_stop = False
        if not self._holders:
            self._status, self._has_ever_entered = WorkerStatus(), False

    def _join(self, assignment):
        self._history.enter(assignment.run)
        self._tell(generation=assignment.generation, phase=WorkerPhase.INSIDE)
        if assignment.first_rank == 0:
            MirroredTraining(self._world, self.group, self._world.lineage_of(assignment.run))

    def _tell(self, **changes):
        earlier, self._status = self._status, dataclasses.replace(self._status, **changes)
        self._history.update(earlier, self._status)
        self._holds_commits = self._history.holds_commits
        self._report_summary()

    def _summary(self):
        history = self._history
        summary = replace(
            super()._summary(),
            holds_commits=history.holds_commits,
            held_records=history.held_records,
            must_stay=history.must_stay,
            required_size=history.required_size,
        )
        if self._world.has_rigid_state:
            return summary
        return replace(summary, holds_state=False, first_is_sole_holder=False, minds_rank_0=False)
