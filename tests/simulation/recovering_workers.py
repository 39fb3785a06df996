"""One node's workers, if they commit their state and outlive a generation."""

from reconvene.agent.stall_watch import RECOVERY_GRACE
from reconvene.membership import events as e
from reconvene.membership.model import EXCUSED, DrainRequest, Failure, LoopStage, WorkerSummary
from tests.simulation.folder import Saver
from tests.simulation.hangs import GROUP_TIMEOUT
from tests.simulation.workers import Workers

GRACE = 10.0


class RecoveringWorkers(Workers):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._living = {}
        """By local rank: new, ready, or placed."""
        self._holders = set()
        self._stage = LoopStage.OUTSIDE
        self._attempt = 0

    @property
    def training(self):
        return super().training and self._stage < LoopStage.STOPPED

    def obey(self, order):
        match order:
            case e.Halt(keep):
                self._halt(keep)
            case e.Advance(stage):
                self._soon(0.3, self._reach, self.group, stage)
            case e.Release():
                self._stage = LoopStage.OUTSIDE
                self._holders.clear()
                self.group.done = True
                self._soon(0.5, self.succeed, self.group)
            case _:
                super().obey(order)
        self._report_summary()

    def terminate(self, outcome):
        if self._holders:
            self.agent.step(e.Drain(DrainRequest(outcome)))
        self._report(GRACE if self._holders else 0, e.Leave(outcome))

    def come_free(self):
        stuck, self.stuck = self.stuck, set()
        for rank in sorted(stuck):
            if (token := self._living.get(rank, "ready"))[0] == "awaited":
                self._soon(0.01, self._get_ready, rank, token)

    def fail(self, exit_code, *, consequence=False):
        if consequence and self.assignment.local_ranks:
            self._report_failure(1, self._attempt, consequence=True, alive=True)
        elif self._living and not consequence and not self._exited:
            victim = self._random.choice(sorted(self._living))
            was_placed = self._living.pop(victim) == "placed"
            self._holders.discard(victim)
            self.stuck.discard(victim)
            self._report_summary()
            self._report_failure(exit_code, self._attempt)
            if self.group and was_placed:
                self._break_group()

    def wind_up(self):
        if self.training:
            for workers in self.group.assignments:
                workers._soon(0.3, workers._reach, self.group, LoopStage.FINISHED)

    def succeed(self, group):
        if self.group is group and self.assignment.local_ranks and not group.broken:
            whole = all(local_rank in self._living for local_rank in self.assignment.local_ranks)
            if whole and self in group.hung:
                self._is_held_up(group, self.succeed, group)
            elif whole:
                self._living = {rank: phase for rank, phase in self._living.items() if phase != "placed"}
                super().succeed(group)

    def _halt(self, keep):
        self.stop()
        self._stage, self._exited = LoopStage.OUTSIDE, False
        if keep is e.Keep.NONE:
            self._holders.clear()
        kept = self._living if keep is e.Keep.ALL else self._holders
        self._living = {rank: phase for rank, phase in self._living.items() if rank in kept}
        self.stuck &= self._living.keys()
        for rank in [rank for rank, phase in self._living.items() if phase == "placed"]:
            self._living[rank] = token = ("awaited", self._random.random())
            if rank in self.stuck:
                left = (self._world.hangs.limits.timeout or GROUP_TIMEOUT) - self.watch.idle
                self._timeline.after(
                    max(left, RECOVERY_GRACE), self.agent.when_awake, self._kill, rank, token
                )
            else:
                self._soon(self._random.choice([0.01, 0.01, 2]), self._get_ready, rank, token)

    def _kill(self, rank, token):
        """As the agent does with a worker that holds a recovery up."""
        if self._living.get(rank) == token:
            self._world.count("hung worker killed in a recovery")
            del self._living[rank]
            self._holders.discard(rank)
            self.stuck.discard(rank)
            self._report_summary()
            place = self.assignment.rank_of(rank), rank, self.agent.host.name
            failure = Failure(*place, 1, -9, attempt=EXCUSED, killed_for="without progress")
            self._report(0, e.WorkerFailed(self._ticket, failure))

    def _prepare(self, order):
        self._halt(e.Keep.ALL if order.for_replacements else e.Keep.SURVIVORS)
        for rank in range(self.count) if order.for_replacements else ():
            if rank not in self._living:
                self._attempt = order.restarts
                self._living[rank] = token = ("new", self._random.random())
                self._soon(self._random.choice([0.05, 3]), self._get_ready, rank, token)
        super()._prepare(order)

    def _start(self, assignment):
        if assignment.is_recovery:
            assert all(self._living.get(rank, "ready") == "ready" for rank in assignment.local_ranks), (
                "not ready"
            )
        else:
            assert not self._holders, "workers that hold state were thrown away"
        for rank in assignment.local_ranks:
            if rank in self._living or not assignment.is_recovery:
                self._living[rank] = "placed"
                self._holders.add(rank)
        self._stage, self._attempt = LoopStage.INSIDE, assignment.restarts
        super()._start(assignment)
        if assignment.first_rank == 0 and assignment.local_ranks:
            Saver(self._world, self.agent)

    def _get_ready(self, rank, token):
        if self._living.get(rank) == token:
            self._living[rank] = "ready"
            self._report_summary()

    def _reach(self, group, stage):
        is_running = self.group is group and group and not group.broken and self._stage
        if is_running and not self._is_held_up(group, self._reach, group, stage):
            self._stage = max(self._stage, stage)
            self._report_summary()

    def _report_summary(self):
        self._report(0, e.SummaryChanged(self._summary()))

    def _summary(self):
        return WorkerSummary(
            has_called_init=bool(self._living),
            holds_state=bool(self._holders),
            ready=tuple(sorted(rank for rank, phase in self._living.items() if phase == "ready")),
            awaited=tuple(rank for rank, phase in self._living.items() if phase[0] == "awaited"),
            stage=self._stage,
            finishes=int(self._stage is LoopStage.FINISHED),
        )

    def _soon(self, longest, action, *arguments):
        self._timeline.after(self._random.uniform(0, longest), self.agent.when_awake, action, *arguments)
