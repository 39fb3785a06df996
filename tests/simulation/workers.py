"""One node's workers, as membership sees them: they load, start, fail with their peers, and end."""

from dataclasses import dataclass, field

from reconvene.membership import events as e
from reconvene.membership.model import Failure, NodeStall, StoreAddress
from reconvene.membership.stack_groups import RankActivity, StackGroup
from tests.simulation.hangs import Watch
from tests.simulation.steps import Steps


@dataclass(eq=False)
class Group:
    """The workers of one generation."""

    size: int
    assignments: dict = field(default_factory=dict)
    broken: bool = False
    done: bool = False
    succeeded: int = 0
    steps: Steps | None = None
    """Only jobs with hangs or mirrors have these."""
    hung: set = field(default_factory=set)
    """The workers of the nodes on which a rank hangs."""
    waiting: list = field(default_factory=list)
    """What agents' workers will do once no rank hangs."""
    has_hung: bool = False
    culprits: set = field(default_factory=set)
    """Every rank that has hung."""
    alone: "Workers | None" = None
    """Those that make progress while all others wait."""


class Workers:
    """The workers of an unmodified script."""

    def __init__(self, world, agent, count, load_time):
        self._world = world
        self._timeline = world.timeline
        self._random = world.random
        self.agent = agent
        self.count = count
        self.group = None
        self.assignment = None
        self.history = []
        self.stop_time = 0.2
        self.succeeded_at = None
        self.stuck = set()
        """The local ranks that hang."""
        self.watch = Watch(world, self)
        self._ticket = 0
        self._exited = False
        self._ready_at = world.timeline.now + load_time
        self._report(load_time, e.Loaded())

    @property
    def training(self):
        group = self.group
        return group is not None and not group.broken and len(group.assignments) == group.size

    def is_at_work_in(self, group):
        return (
            group is not None
            and self.group is group
            and bool(self.assignment.local_ranks)
            and not self._exited
        )

    def obey(self, order):
        match order:
            case e.Halt():
                self.stop()
            case e.PrepareWorkers():
                self._prepare(order)
            case e.Start(assignment):
                self._start(assignment)
            case e.Inspect(request) if self._world.hangs:
                self.watch.inspect(request)
            case e.Inspect(request):
                self._report(0.1, e.Inspected(request, self._stacks()))
            case e.Finish():
                self.stop()
                self._report(max(self._ready_at - self._timeline.now, 0) if self.history else 0, e.Stopped())

    def stall(self, is_stalled=True):
        if self.group:
            self._report(
                0, e.Stalled(self.assignment.generation, 0.0, NodeStall(60.0) if is_stalled else None)
            )

    def come_free(self):
        self.stuck = set()

    def terminate(self, outcome):
        self.agent.step(e.Leave(outcome))

    def stop(self):
        if self.group:
            self._break_group()
            self.group = None
            self._ready_at = self._timeline.now + self._random.uniform(0.5, 1) * self.stop_time

    def fail(self, exit_code, *, consequence=False):
        if self.group and not self._exited:
            self._exited = True
            self._report_failure(exit_code, self.assignment.restarts, consequence=consequence)
            self._report(0, e.WorkersExited(self.assignment.generation))
            self._break_group()

    def wind_up(self):
        """The last collective is over. Each node's workers take their time to exit."""
        if self.training and not self.group.done and not self._is_held_up(self.group, self.wind_up):
            self.group.done = True
            for workers in self.group.assignments:
                self._timeline.after(self._random.expovariate(2), workers.succeed, self.group)

    def succeed(self, group):
        if self in group.hung:
            self._is_held_up(group, self.succeed, group)
        elif self.group is group and not self._exited:
            self._exited = group.done = True
            group.succeeded += 1
            self.succeeded_at = self._timeline.now
            self._report(0, e.WorkersExited(self.assignment.generation))

    def _is_held_up(self, group, *action):
        """If a rank hangs, this happens only once that has come free."""
        if group.hung:
            group.waiting.append((self.agent, *action))
        return bool(group.hung)

    def _prepare(self, order):
        self._ticket = order.ticket
        store = StoreAddress(self._random.randrange(1024, 65536), True) if order.hosts_store else None
        delay = max(self._ready_at - self._timeline.now, order.delay if order.for_replacements else 0, 0.001)
        self._report(delay, e.Prepared(order.ticket, store))

    def _stacks(self):
        if not self.group:
            return ()
        return (
            StackGroup((self.assignment.first_rank,), RankActivity.BUSY, "train", self.agent.host.name, 0, 1),
        )

    def _start(self, assignment):
        assert self.group is None and self._timeline.now >= self._ready_at, "started before it was prepared"
        key = (self.agent.acceptor.run, assignment.generation)
        self.group = self._world.groups.setdefault(key, Group(assignment.node_count))
        self.assignment = self.group.assignments[self] = assignment
        self.history.append((self._timeline.now, assignment))
        self._exited, self.succeeded_at = False, None
        self.stuck = set()
        self.watch.begin()
        if (self._world.hangs or self._world.mirror_lag is not None) and not self.group.steps:
            self.group.steps = Steps(self._world, self.group)
        self._world.referee.started(self.agent, self.group)
        if self._world.stalls:
            self._timeline.after(1, self.stall)
        if self._world.work_is_done:
            self.wind_up()

    def _break_group(self):
        group = self.group
        if not group.done:
            group.broken = True
            for workers in group.assignments:
                if workers is not self and self._random.random() < self._world.busy:
                    self._timeline.after(
                        self._random.expovariate(20), workers._lose_peer, group, self.agent.host
                    )

    def _lose_peer(self, group, host):
        if self.group is group and host.up and self._world.network.passes(host, self.agent.host):
            self.fail(1, consequence=True)

    def _report_failure(self, exit_code, attempt, *, consequence=False, alive=False):
        rank = self.assignment.first_rank if self.assignment else 0
        failure = Failure(rank, 0, self.agent.host.name, 1, exit_code, "", "", consequence, attempt, alive)
        self._world.bugs += not consequence
        self._report(0, e.WorkerFailed(self._ticket, failure))

    def _report(self, delay, report):
        self._timeline.after(delay, self.agent.when_awake, self.agent.step, report)
