"""Workers that hang, an agent's watch over them, and what must hold of a job that stands still."""

from typing import NamedTuple

from reconvene.agent import stacks
from reconvene.membership import events as e
from reconvene.membership.followers import STACKS_DEADLINE
from reconvene.membership.model import NO_RANK, FailureKind, NodeStall
from reconvene.membership.policy import backoff
from reconvene.membership.stack_groups import RankActivity, StackGroup, fold
from tests.simulation.steps import TICK

GROUP_TIMEOUT = 12.0
LOOKS = 3 * TICK  # What the looks of the watches add to a time, or take from it.


class HangLimits(NamedTuple):
    """They are far shorter than the real ones, so that the faults outlast them."""

    stall: float
    timeout: float | None  # --hang-timeout


class Watch:
    """One agent's `StallWatch` and its reading of stacks. Like that, it measures time by its own looks."""

    def __init__(self, world, workers):
        self._world = world
        self._workers = workers
        self._agent = workers.agent
        self.idle = 0.0
        self._has_progressed = self._is_due = False
        self._reported = (0.0, None)

    def begin(self):
        self.idle, self._has_progressed, self._reported = 0.0, False, (0.0, None)

    def tick(self, *, has_progressed):
        self._has_progressed |= has_progressed
        if not self._is_due:
            self._is_due = True
            self._agent.when_awake(self._look)

    def inspect(self, request):
        """Most stacks come at once. Others cannot be read in time, come after the deadline, or never come."""
        world, fate = self._world, "answered"
        if world.random.random() < world.hangs.unreliable_stacks:
            fate = world.random.choice(["unreadable", "late", "lost"])
        world.count(f"stacks {fate}")
        delays = {"unreadable": stacks.DEADLINE, "late": STACKS_DEADLINE + 1, "lost": None}
        if delay := delays.get(fate, world.random.uniform(0.05, 1)):
            answer = e.Inspected(request, self._stacks(is_readable=fate != "unreadable"))
            world.timeline.after(delay, self._agent.when_awake, self._agent.step, answer)

    def _look(self):
        self.idle = 0.0 if self._has_progressed else self.idle + TICK
        self._has_progressed = self._is_due = False
        stall, timeout = self._world.hangs.limits
        news = (
            timeout if timeout and self.idle >= timeout else 0.0,
            NodeStall(stall) if self.idle >= stall else None,
        )
        if news != self._reported and self._workers.group:
            self._reported = news
            self._agent.step(e.Stalled(self._workers.assignment.generation, *news))

    def _stacks(self, *, is_readable):
        workers, groups = self._workers, []
        group, assignment = workers.group, workers.assignment
        for local_rank in assignment.local_ranks if group else sorted(workers.stuck):
            rank = assignment.rank_of(local_rank)
            if not is_readable:
                place = RankActivity.UNSEEN, "it could not be read"
            elif local_rank in workers.stuck:
                place = RankActivity.BUSY, "clean"
            elif not workers.is_at_work_in(group):
                place = RankActivity.EXITED, ""
            else:
                place = RankActivity.WAITING, "backward"
            groups.append(StackGroup((rank,), *place, self._agent.host.name, local_rank, 1))
        return tuple(fold(groups))


class Hangs:
    """Makes workers hang, and judges what the nodes say and decide about that."""

    def __init__(self, world, limits, unreliable_stacks=0.0):
        self._world = world
        self.limits = limits
        self.unreliable_stacks = unreliable_stacks
        self._declared = set()

    @property
    def hung_groups(self):
        """Those that would move, if it were not for the hang."""
        groups = self._world.groups.values()
        return [group for group in groups if group.hung and not group.broken and not group.done]

    def hang(self, workers, extent, seconds=None):
        """Has one "rank" of these workers hang, their "node" or "all", for good or for so long."""
        world, group = self._world, workers.group
        if not workers.is_at_work_in(group) or group.hung:
            return
        world.timeline.note(workers.agent.name, f"HANG {extent} for {seconds} s")
        world.count(f"hang of {extent}")
        group.alone, group.has_hung = None, True
        for each in group.assignments if extent == "all" else [workers]:
            if each.is_at_work_in(group):
                local_ranks = each.assignment.local_ranks
                each.stuck = {world.random.choice(local_ranks)} if extent == "rank" else set(local_ranks)
                group.hung.add(each)
                group.culprits |= set(map(each.assignment.rank_of, each.stuck))
        if seconds is not None:
            world.timeline.after(seconds, self.release, group)

    def release(self, group):
        if group.hung and not group.broken:
            self._world.count("hang that ends by itself")
        hung, group.hung = group.hung, set()
        for workers in group.assignments:
            if workers in hung and workers.assignment is group.assignments[workers]:
                workers.come_free()
        waiting, group.waiting = group.waiting, []
        for agent, *action in waiting:
            agent.when_awake(*action)

    def work_alone(self, workers, seconds):
        """One node makes progress while all others wait, as in an evaluation with `rc.heartbeat`."""
        group = workers.group
        if workers.is_at_work_in(group) and group.steps.is_moving and not group.hung:
            self._world.timeline.note(workers.agent.name, f"WORKS ALONE for {seconds} s")
            self._world.count("node that works alone")
            group.alone = workers
            self._world.timeline.after(seconds, setattr, group, "alone", None)

    def said_stall(self, agent):
        world, job_state = self._world, agent.acceptor.job_state
        steps = world.groups[job_state.run, job_state.generation].steps
        assert steps.stood_still(self.limits.stall - LOOKS, 0), "a job that makes progress has stalled"
        world.count("stall said")

    def proposed(self, proposer, before, job_state, asked_at):
        """Judges a new proposal, for which the nodes' promises were asked at that time."""
        world, cause = self._world, job_state.outcome.cause if job_state.outcome else job_state.cause
        if job_state.restarts > before.restarts:
            assert not cause.killed_for, "the end of a worker that held a recovery up was charged"
        if not (before.store and cause and cause.kind is FailureKind.HANG):
            return
        key, timeout = (before.run, before.generation), self.limits.timeout
        group = world.groups[key]
        assert timeout and group.steps.stood_still(timeout - LOOKS, asked_at - LOOKS), (
            "a job that makes progress was declared hung"
        )
        if not group.has_hung and (ended_at := group.steps.outage_ended_at):
            assert world.now - ended_at >= 0.9 * timeout, "a node's outage was taken for a hang"
        if cause.rank != NO_RANK and len(group.assignments) > 1 and not group.done:
            assert cause.rank in group.culprits, "a rank that only waited was blamed for a hang"
            world.count("hung rank named")
        is_free = job_state.outcome or backoff.was_blacklisted(before, cause.host, proposer.acceptor.age)
        assert is_free or job_state.restarts == before.restarts + 1, "a hang was not charged once"
        if key not in self._declared:
            self._declared.add(key)
            world.bugs += 1
            world.count("hang declared")
            if proposer.id != next(iter(proposer.acceptor.voters)):
                world.count("hang declared after a takeover")
