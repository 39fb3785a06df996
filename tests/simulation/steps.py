"""The training of one generation, tick by tick: whether it moves, and since when it has stood still."""

import itertools

from tests.simulation.network import LONGEST_RETRANSMISSION

TICK = 0.2


class Steps:
    """It moves while every worker has started, none hangs, and all of their hosts reach each other."""

    def __init__(self, world, group):
        self._world = world
        self._group = group
        self.is_moving = False
        self.progressed_at = world.now
        """When any worker has last made progress."""
        self.standstills = []
        """When each earlier time without progress began and ended."""
        self.outage_ended_at = None
        """When a member was last cut off from all others, and had been for long enough to count as silent."""
        self.threads = []
        """Generators that go on at each tick in which the training moves."""
        self._linked_at = self._in_touch_at = world.now
        world.timeline.after(TICK * world.random.random(), self._tick)

    def stood_still(self, seconds, until):
        """Whether no worker made progress for so long, in a stretch that lasted at least until then."""
        stretches = (*self.standstills, (self.progressed_at, self._world.now))
        return any(end - start >= seconds and end >= until for start, end in stretches)

    def _tick(self):
        world, group = self._world, self._group
        running = [workers for workers in group.assignments if workers.is_at_work_in(group)]
        if not running and (group.broken or len(group.assignments) == group.size):
            return
        is_able = not group.broken and len(group.assignments) == group.size and self._is_linked()
        self.is_moving = is_able and not group.hung and not group.alone
        if self.is_moving and not group.done:
            for thread in self.threads:
                next(thread, None)
        if group.done:
            progressing = [workers for workers in running if workers not in group.hung]
        else:
            progressing = running if self.is_moving else [each for each in running if each is group.alone]
        if progressing:
            if world.now - self.progressed_at > 2 * TICK:
                self.standstills.append((self.progressed_at, world.now))
            self.progressed_at = world.now
        if world.hangs:
            for workers in running:
                workers.watch.tick(has_progressed=workers in progressing)
        world.timeline.after(TICK, self._tick)

    def _is_linked(self):
        world, network = self._world, self._world.network
        if network.is_whole:
            self._in_touch_at = world.now
            return world.now >= self._linked_at
        agents = [workers.agent for workers in self._group.assignments]
        hosts = list(dict.fromkeys(agent.host for agent in agents))
        if not all(network.joins(*pair) for pair in itertools.combinations(hosts, 2)):
            # The workers' connections back off for longer in a long outage, while the agents call anew.
            timeout = world.hangs and world.hangs.limits.timeout
            backoff = min(world.now - self.progressed_at, 0.8 * timeout) if timeout else 0
            self._linked_at = (
                world.now + TICK + world.random.uniform(0.5, 1) * max(backoff, LONGEST_RETRANSMISSION)
            )

        def is_cut_off(host):
            others = (other for other in hosts if other is not host)
            return not any(network.passes(host, other) or network.passes(other, host) for other in others)

        # An agent that was itself stalled cannot tell how long another was away.
        if len(hosts) < 2 or not any(map(is_cut_off, hosts)) or any(agent.stalled for agent in agents):
            self._in_touch_at = world.now
        elif world.now - self._in_touch_at > 1.1 * world.policy.heartbeat_timeout:
            self.outage_ended_at = world.now
        return world.now >= self._linked_at
