"""One node's workers, if their commits stay in the node's memory and their state may fix the job's size."""

from msgspec.structs import replace

from reconvene.membership import events as e
from reconvene.membership.model import HeldRecords, LoopStage, RequiredSize
from reconvene.recovery.memory.mirror_placement import Site, mirror_holders, ranks_held
from tests.simulation.recovering_workers import RecoveringWorkers

WHY = "state.loader differs by rank"


class CommittingWorkers(RecoveringWorkers):
    """They take the size that they ask for from `world.required_size`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._holds_commits = self._must_stay = self._needs_restart = self._is_leaving = False
        self._size = RequiredSize()
        self._began_as_rank_0 = self._has_returned = False
        self._held_records = HeldRecords()

    @property
    def training(self):
        return super().training and self._size.workers in (0, self.assignment.world_size)

    def terminate(self, outcome):
        self._is_leaving = True
        super().terminate(outcome)

    def ask_for_restart(self):
        self._needs_restart = bool(self._holders)
        self._report_summary()

    def obey(self, order):
        self._has_returned |= isinstance(order, e.Release)
        if order == e.Halt(e.Keep.NONE, ends_run=True):
            self._holds_commits, self._must_stay, self._size = False, False, RequiredSize()
            self._held_records = HeldRecords()
        super().obey(order)

    def _halt(self, keep):
        super()._halt(keep)
        self._needs_restart &= bool(self._holders)

    def _prepare(self, order):
        if order.job_state.replaces_rank_0 and order.hosts_store:
            self._living.pop(0, None)
            self._holders.discard(0)
        if order.for_replacements and 0 not in self._living:
            self._began_as_rank_0 = order.for_replacements.first_rank == 0
        super()._prepare(order)

    def _start(self, assignment):
        if not assignment.is_recovery:
            self._began_as_rank_0 = assignment.first_rank == 0
        elif assignment.first_rank == 0 and assignment.local_ranks:
            # Once the elastic function has returned, memory has no commit to start a new worker from.
            has_only_copy = self._has_returned and not self._holds_commits and self._holders == {0}
            is_rank_0 = self._began_as_rank_0 or has_only_copy
            assert is_rank_0 and assignment.local_ranks[0] == 0, "a worker was promoted to rank 0"
        if self._holds_commits and self.assignment.generation + 1 == assignment.generation:
            has_sat_out = any(
                not job_state.membership.unpack().includes(self.agent.id)
                for (run, _), job_state in self._world.referee.job_states.items()
                if run == assignment.run and job_state.generation == self.assignment.generation
            )
            assert has_sat_out or assignment.slots == self.assignment.slots, "commits have lost their slots"
        super()._start(assignment)
        if assignment.local_ranks:
            self._join(assignment)

    def _join(self, assignment):
        size = self._world.required_size
        self._size = RequiredSize(size, WHY, assignment.generation)
        self._holds_commits |= size in (0, assignment.world_size)
        self._must_stay = False
        sites = self._sites()
        ranks = ranks_held(sites, mirror_holders(sites), sites[assignment.first_rank])
        self._held_records = HeldRecords((assignment.generation, 1), ranks)

    def _sites(self):
        job_state = self.agent.acceptor.job_state
        nodes = (member.node for member in job_state.membership.unpack().by_rank())
        return [Site(node.id, node.host) for node in nodes for _ in range(job_state.workers_of(node))]

    def _reach(self, group, stage):
        if stage is LoopStage.STOPPED and self.group is group:
            self._must_stay = not self._is_leaving
        super()._reach(group, stage)

    def _summary(self):
        return replace(
            super()._summary(),
            first_is_sole_holder=self._holders == {0},
            first_began_as_rank_0=self._began_as_rank_0,
            minds_rank_0=bool(self._holders),
            holds_commits=self._holds_commits,
            held_records=self._held_records,
            must_stay=self._must_stay,
            needs_restart=self._needs_restart and bool(self._holders),
            required_size=self._size,
        )
