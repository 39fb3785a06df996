"""What must hold at every moment, whatever the faults."""

from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.reasons import Code
from tests.simulation.agent import TERMINATED


class Referee:
    def __init__(self, world):
        self._world = world
        self.job_states = {}
        self.latest = {}
        """By run."""

    def learned(self, agent, job_state):
        first = self.job_states.setdefault((job_state.run, job_state.number), job_state)
        assert first == job_state, (
            f"the run has forked at job state {job_state.number}:\n{first}\n{job_state}"
        )
        latest = self.latest.setdefault(job_state.run, job_state)
        if job_state.number > latest.number:
            assert not latest.outcome, "a job state follows the outcome"
            assert job_state.generation >= latest.generation and job_state.restarts >= latest.restarts
            self.latest[job_state.run] = job_state
        assert job_state.restarts <= self._world.bugs, f"a restart was counted for no bug: {job_state.reason}"

    def proposed(self, agent, followers, job_state, asked_at):
        world, before = self._world, agent.acceptor.job_state
        if world.hangs:
            world.hangs.proposed(agent, before, job_state, asked_at)
        if lineage := world.lineages.get(job_state.run):
            lineage.proposed(followers, before, job_state)
        if job_state.generation > before.generation:
            self._check_size(followers, job_state)

    def _check_size(self, followers, job_state):
        """A generation has the size that the state needs, once any of its nodes has heard of that."""
        world, by_node = self._world, job_state.local_ranks_by_node()
        known = [each.state.summary.required_size for each in followers.present.values()]
        if size := max(known, key=lambda each: (each.generation, each.workers)).workers:
            assert sum(map(len, by_node)) == size, "a generation has a size that its state does not allow"
            world.count("generation at a required size")
        if world.policy.node_counts and len(by_node) < min(len(followers.present), world.policy.max_nodes):
            world.count("generation cut to an allowed size")

    def started(self, agent, group):
        policy, assignments = self._world.policy, group.assignments.values()
        assert policy.min_nodes <= group.size <= policy.max_nodes
        if policy.node_counts:
            sizes = {count * agent.workers.count for count in policy.node_counts}
            assert agent.workers.assignment.world_size in sizes, "a size that --world-sizes does not allow"
        views = {(a.world_size, a.node_count, a.restarts, a.store, a.store_address) for a in assignments}
        assert len(views) == 1, f"nodes disagree on a generation: {views}"
        ranks, node_ranks = [], [assignment.node_rank for assignment in assignments]
        for workers, assignment in group.assignments.items():
            ranks += range(assignment.first_rank, assignment.first_rank + len(assignment.local_ranks))
            assert len(assignment.slots) == workers.count
        slots = [slot for assignment in assignments for slot in assignment.slots]
        assert len(set(slots)) == len(slots), f"bad slots: {slots}"
        for given, size in ((ranks, agent.workers.assignment.world_size), (node_ranks, group.size)):
            assert len(set(given)) == len(given) and set(given) <= set(range(size)), f"bad ranks: {given}"
            assert len(assignments) < group.size or len(given) == size, f"a gap in the ranks: {given}"
        assert agent.rank in (None, agent.workers.assignment.node_rank)

    def finished(self, agent, outcome):
        world = self._world
        job_state = agent.acceptor.job_state or self.latest.get(agent.context.former_run)
        assert agent.outcome is None, "a second outcome"
        if outcome.status == 0 and outcome.reason.code is Code.LEFT_EXIT_BARRIER:
            assert agent.workers.succeeded_at + world.timeouts.exit_barrier * 0.9 <= world.now, "left early"
        elif outcome.status == 0:
            group = world.groups[job_state.run, job_state.generation]
            working = sum(bool(assignment.local_ranks) for assignment in group.assignments.values())
            assert job_state.outcome == outcome and group.succeeded == working, "a success that never was"
        elif outcome.cause:
            assert job_state.outcome == outcome
            assert world.bugs, f"the job failed for no bug: {outcome.reason}"
            assert world.bugs > job_state.restarts or outcome.status in world.policy.fatal_exit_codes
        elif outcome.reason.code in (Code.ALREADY_SUCCEEDED, Code.ENDED_WITHOUT_NODE):
            assert any(each.outcome for each in self.latest.values()), "late for a job that has not ended"
        elif outcome.reason.code is Code.IMPOSSIBLE_SIZE:
            assert job_state.outcome == outcome and world.required_size
        elif outcome.status in (NEVER_FORMED, NODE_LOST):
            assert outcome.reason.code is Code.NODE_REPLACED or world.now > 0.9 * world.timeouts.join, (
                f"gave up early: {outcome.reason}"
            )
        else:
            assert outcome == TERMINATED, f"{agent} ended with {outcome}"
