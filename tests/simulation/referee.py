"""What must hold at every moment, whatever the faults."""

from reconvene.errors import NEVER_FORMED, NODE_LOST
from tests.simulation.agent import GOODBYE


class Referee:
    def __init__(self, world):
        self._world = world
        self.decrees = {}
        self.latest = {}
        """By run."""

    def learned(self, agent, decree):
        first = self.decrees.setdefault((decree.run, decree.number), decree)
        assert first == decree, f"the run has forked at decree {decree.number}:\n{first}\n{decree}"
        latest = self.latest.setdefault(decree.run, decree)
        if decree.number > latest.number:
            assert not latest.outcome, "a decree follows the outcome"
            assert decree.generation >= latest.generation and decree.restarts >= latest.restarts
            self.latest[decree.run] = decree
        assert decree.restarts <= self._world.bugs, f"a restart was charged for no bug: {decree.reason}"

    def started(self, agent, group):
        terms, assignments = self._world.terms, group.assignments.values()
        assert terms.min_nodes <= group.size <= terms.max_nodes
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
        decree = agent.ledger.decree or self.latest.get(agent.peer.context.former_run)
        assert agent.outcome is None, "a second outcome"
        if outcome.status == 0 and "leaves after waiting" in outcome.reason:
            assert agent.workers.succeeded_at + world.timings.exit_barrier * 0.9 <= world.now, "left early"
        elif outcome.status == 0:
            group = world.groups[decree.run, decree.generation]
            working = sum(bool(assignment.local_ranks) for assignment in group.assignments.values())
            assert decree.outcome == outcome and group.succeeded == working, "a success that never was"
        elif outcome.cause:
            assert decree.outcome == outcome
            assert world.bugs, f"the job failed for no bug: {outcome.reason}"
            assert world.bugs > decree.restarts or outcome.status in world.terms.fatal_exit_codes
        elif "before this node came" in outcome.reason or "went on without this node" in outcome.reason:
            assert any(each.outcome for each in self.latest.values()), "late for a job that has not ended"
        elif outcome.status in (NEVER_FORMED, NODE_LOST):
            assert "has replaced" in outcome.reason or world.now > 0.9 * world.timings.join, (
                f"gave up early: {outcome.reason}"
            )
        else:
            assert outcome == GOODBYE, f"{agent} ended with {outcome}"
