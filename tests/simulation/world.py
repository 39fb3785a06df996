"""One job's hosts, agents and network."""

import random
from collections import Counter

from reconvene.membership.model import Timeouts
from tests.simulation.agent import Agent
from tests.simulation.endpoint import Endpoint
from tests.simulation.etcd import Etcd
from tests.simulation.folder import Folder
from tests.simulation.lineage import Lineage
from tests.simulation.network import Network
from tests.simulation.referee import Referee
from tests.simulation.timeline import Timeline
from tests.simulation.workers import Workers

LOOK_EVERY = 0.25


class World:
    """The endpoint is host A. With `serve`, or as etcd, it is a host of its own."""

    def __init__(self, policy, timeouts=None, *, seed=0, serve=False, trace=None):
        self.policy = policy
        self.timeouts = timeouts or Timeouts()
        self.random = random.Random(seed)
        self.timeline = Timeline(trace)
        self.network = Network(self.timeline, self.random)
        if policy.uses_etcd:
            self.endpoint = Etcd(self, self.network.host("etcd"))
        else:
            self.endpoint = Endpoint(self, self.network.host("serve" if serve else "A"), standalone=serve)
        self.referee = Referee(self)
        self.folder = Folder(self)
        self.agents = []
        self.groups = {}
        self.busy = 1.0
        """How likely a worker is to fail when a peer goes away."""
        self.kind_of_workers = Workers
        self.required_size = 0
        self.has_rigid_state = False
        self.mirror_lag = None
        """How many ticks a transfer to a mirror may take, if the workers mirror their commits."""
        self.lineages = {}
        self.workers_per_node = None
        """If set, every node has so many."""
        self.hangs = None
        self.counts = Counter()
        """How often each thing has happened that the seeds are meant to reach."""
        self.work_is_done = False
        self.stalls = False
        """Whether every generation seems to stand still, which is only reported."""
        self.bugs = 0
        self.messages = 0

    @property
    def now(self):
        return self.timeline.now

    @property
    def living(self):
        return [agent for agent in self.agents if agent.alive and not agent.outcome]

    @property
    def training(self):
        return [agent for agent in self.living if agent.workers.training]

    def count(self, what):
        self.counts[what] += 1

    def lineage_of(self, run):
        return self.lineages.setdefault(run, Lineage(self))

    def can_have(self, workers, size):
        """Whether the job may run on nodes with so many workers each, if its state needs this size or 0."""
        policy = self.policy
        is_allowed = not policy.node_counts or len(workers) in policy.node_counts
        fits = size in (0, sum(workers)) or (policy.min_workers and size < sum(workers))
        return bool(is_allowed and fits and policy.min_nodes <= len(workers) <= policy.max_nodes)

    def start(self, host_name, **options):
        if self.workers_per_node:
            options["workers"] = self.workers_per_node
        host = self.network.host(host_name)
        self.power_on(host)
        self.agents.append(agent := Agent(self, host, **options))
        self.endpoint.find_server()
        self.timeline.note(agent.name, "STARTS")
        return agent

    def power_off(self, host):
        host.up = False
        for agent in list(host.listeners.values()):
            agent.kill()
        host.boots += 1
        if host is self.endpoint.host:
            self.endpoint.stop()

    def power_on(self, host):
        if not host.up:
            host.up = True
            self.network.retransmit()

    def finish_work(self):
        self.work_is_done = True
        for agent in self.living:
            agent.workers.wind_up()

    def run(self, seconds):
        self.timeline.run(seconds)

    def until(self, condition, seconds, what):
        give_up = self.now + seconds
        while not condition():
            assert self.now < give_up, f"no convergence: waited {seconds:g} s for {what}\n{self}"
            self.run(LOOK_EVERY)

    def __str__(self):
        return "\n".join(
            f"{agent}: {type(agent.peer._role).__name__} "
            f"of {agent.acceptor.run!r} at {agent.acceptor.number}, "
            f"{'training' if agent.workers.training else 'idle'}; {list(map(str, agent.said[-1:]))}"
            for agent in self.living
        )
