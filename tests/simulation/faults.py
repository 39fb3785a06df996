"""Seeded faults. Each strikes a random agent, and half the time the coordinator."""

from reconvene.membership import messages as m

FATAL = 42


class Faults:
    def __init__(self, world, *, rebirth):
        self._world = world
        self._random = world.random
        self._network = world.network
        self._rebirth = rebirth
        self.active = True
        self._may_grow = rebirth and world.policy.min_nodes < world.policy.max_nodes
        kinds = [
            *(self.crash, self.power_cut, self.terminate, self.crash_many, self.stall, self.lag),
            *(self.isolate, self.split, self.one_way, self.partial, self.ambush, self.ambush, self.bug),
            *(self.reset, self.restart_directory, self.reject, self.refuse_calls),
            *([self.arrive] if self._may_grow else []),
        ]
        # A few kinds in each scenario reach deeper than all kinds in all.
        self._kinds = self._random.sample(kinds, self._random.randint(1, 5))
        if world.hangs:
            self._kinds += [self.hang] * len(self._kinds) + [self.work_alone, self.outage]
        if world.mirror_lag is not None:
            more = [
                self.crash,
                self.terminate,
                self.terminate_many,
                self.flaky,
                self.isolate,
                self.aftershock,
            ]
            self._kinds += self._random.sample(more + [self.arrive] * 2 * self._may_grow, 2)

    def strike(self):
        if self.active and (living := self._world.living):
            leaders = [agent for agent in living if agent.has_quorum]
            victim = self._random.choice(leaders if leaders and self._random.random() < 0.5 else living)
            kind = self._random.choice(self._kinds)
            self._world.timeline.note(victim.name, f"FAULT {kind.__name__}")
            kind(victim)

    def stop(self):
        self.active = False
        self._world.timeline.note("", "FAULTS STOP")
        self._network.heal()
        for agent in self._world.agents:
            agent.trap = None
            agent.resume()

    def crash(self, agent):
        agent.kill()
        self._replace(agent)

    def crash_many(self, agent):
        for other in self._some(self._world.living):
            self._later(self._random.choice([0, 0, self._random.random()]), self.crash, other)

    def power_cut(self, agent):
        victims = list(agent.host.listeners.values())
        self._world.power_off(agent.host)
        self._later(self._duration(), self._world.power_on, agent.host)
        for victim in victims:
            self._replace(victim)

    def terminate(self, agent):
        agent.terminate()
        self._replace(agent)

    def terminate_many(self, agent):
        for other in self._some(self._world.living)[:3]:
            self._later(self._random.choice([0, 0, self._random.random()]), self.terminate, other)

    def hang(self, agent):
        extent = self._random.choice(["rank", "rank", "node", "all"])
        self._world.hangs.hang(agent.workers, extent, self._random.choice([None, self._duration()]))
        if self._random.random() < 0.5:  # Another fault comes at about the time when the stacks are taken.
            limit = self._random.choice([each for each in self._world.hangs.limits if each])
            self._later(limit + self._random.uniform(-0.5, 1), self.strike)

    def work_alone(self, agent):
        self._world.hangs.work_alone(agent.workers, self._random.uniform(3, 12))

    def outage(self, agent):
        """It lasts for longer than a hang may."""
        paths = self._network.split([agent.host])
        self._later(max(filter(None, self._world.hangs.limits)) + 1, self._network.unblock, paths)

    def aftershock(self, agent):
        """A node dies soon after a change, when the new generation may have mirrored nothing yet."""
        self._random.choice([self.bug, self.terminate, *[self.arrive] * 3 * self._may_grow])(agent)
        self._later(
            self._random.uniform(0.5, 4), self.crash, self._random.choice(self._world.living or [agent])
        )

    def flaky(self, agent):
        """Its workers fail again and again, which gets its host a cool-down."""
        for delay in (0, self._random.uniform(0.5, 4), self._random.uniform(4, 8)):
            self._later(delay, agent.when_awake, agent.workers.fail, 1)

    def stall(self, agent):
        agent.stall(self._duration())

    def lag(self, agent):
        agent.host.lag = self._random.choice([0.05, 0.3, 1.0, 2.5])
        self._later(self._duration(), setattr, agent.host, "lag", 0.0)

    def isolate(self, agent):
        self._heal_later(self._network.split([agent.host]))

    def split(self, agent):
        self._heal_later(self._network.split([agent.host, *self._some(self._hosts())]))

    def one_way(self, agent):
        direction = self._random.choice([1, -1])
        self._heal_later(
            self._network.block((agent.host, host)[::direction] for host in self._some(self._hosts()))
        )

    def partial(self, agent):
        others = self._some(self._hosts())
        self._heal_later(self._network.block(p for h in others for p in ((agent.host, h), (h, agent.host))))

    def reset(self, agent):
        """As a firewall does when it forgets its connections."""
        for socket in self._some(list(agent.sockets.values())):
            if socket.other:
                self._network.reset(socket)

    def reject(self, agent):
        """As a firewall does that begins to `reject with tcp reset`."""
        agent.host.rejects = True
        self._later(self._duration(), setattr, agent.host, "rejects", False)

    def refuse_calls(self, agent):
        """The same, for new connections alone."""
        for host in (agent.host, *self._some(self._hosts())):
            host.refuses_calls = True
            self._later(self._duration(), setattr, host, "refuses_calls", False)
        self.reset(agent)

    def ambush(self, agent):
        """Strikes in the middle of a decision, when only some have been told."""
        kind = self._random.choice([m.Prepare, m.Accept, m.Accept, m.Learn, m.Learn, m.Accepted])
        spared = iter(range(self._random.randrange(4)))
        fault = self._random.choice([self.crash, self.power_cut, self.isolate, self.split, self.one_way])

        def trap(message):
            if isinstance(message, kind) and next(spared, None) is None:
                agent.trap = None
                self._world.timeline.note(agent.name, f"AMBUSH {fault.__name__}")
                fault(agent)

        agent.trap = trap
        self._random.choice([self.bug, self.terminate, self.crash, self.isolate])(
            self._random.choice(self._world.living)
        )

    def bug(self, agent):
        agent.workers.fail(self._random.choice([1, 1, 1, -9, -9, -11, FATAL]))

    def restart_directory(self, agent):
        endpoint = self._world.endpoint
        if endpoint.standalone:
            endpoint.stop()
            self._later(self._duration(), lambda: endpoint.host.up and endpoint.restart())

    def arrive(self, agent):
        self._world.start(self._random.choice("ABCDEFGH"), load_time=self._random.uniform(0, 3))

    def _replace(self, agent):
        def start():
            if agent.alive:
                self._later(0.5, start)
            elif agent.rank is None or all(other.rank != agent.rank for other in self._world.living):
                workers = agent.workers.count if self._world.has_rigid_state else 1
                load_time = self._random.uniform(0, 2)
                self._world.start(agent.host.name, workers=workers, rank=agent.rank, load_time=load_time)

        if self._rebirth and self._random.random() < 0.7:
            self._later(self._duration(), start)

    def _heal_later(self, paths):
        self._world.timeline.note("", f"blocked {sorted(f'{a.name}>{b.name}' for a, b in paths)}")
        self._later(self._duration(), self._network.unblock, paths)

    def _later(self, delay, action, *arguments):
        self._world.timeline.after(delay, lambda: self.active and action(*arguments))

    def _duration(self):
        """Short, about as long as the silence that evicts, or long."""
        low, high = self._random.choice([(0, 1), (2.2, 4), (2.2, 4), (4, 12)])
        return self._random.uniform(low, high)

    def _hosts(self):
        return list(self._network.hosts.values())

    def _some(self, items):
        return self._random.sample(items, self._random.randint(min(1, len(items)), len(items)))
