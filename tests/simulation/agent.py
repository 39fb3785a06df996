"""A simulated agent process: a production Peer, with its own clock and sockets."""

import itertools
import math
import re

from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.discovery import Registration
from reconvene.membership.model import Node, Outcome
from reconvene.membership.peer import Peer
from reconvene.reasons import Code

TICK = e.Tick()
TERMINATED = Outcome(143, Code.STOPPED_BY_SIGNAL(signal="SIGTERM", node="its node"))
MAX_DRIFT = 0.03


class Agent:
    def __init__(self, world, host, *, workers=1, rank=None, command="train", load_time=0.1):
        random = world.random
        self._world = world
        self._timeline = world.timeline
        self.host = host
        self.name = f"{host.name}{len(world.agents)}"
        self.rank = rank
        self.born = world.timeline.now
        self.alive = True
        self.outcome = None
        self.said = []
        self.stall_said_in = None
        self.announcements = []
        self.stacks = {}
        self.sockets = {}
        self.accepted_links = itertools.count(-1, -1)
        self.trap = None
        """It is called with each message before it is sent."""
        self._round = self._proposal = self._asked_at = None
        self._backlog = None
        self._alarm = math.inf
        self._offset, self._rate = random.uniform(0, 1e5), 1 + random.uniform(-MAX_DRIFT, MAX_DRIFT)
        # Few ports, so that a new agent often gets a dead one's.
        self._port = random.choice(
            [port for port in range(1, len(host.listeners) + 3) if port not in host.listeners]
        )
        host.listeners[self._port] = self
        id = f"{random.getrandbits(16):04x}-{self.name}"
        node = Node(id, host.name, len(world.agents), workers, command=command, rank=rank, port=self._port)
        self.peer = Peer(
            node, world.policy, world.timeouts, Registration("endpoint", b"job", False), self._now()
        )
        self.workers = world.kind_of_workers(world, self, workers, load_time)
        self._timeline.after(0, self.when_awake, self.step, TICK)

    def __repr__(self):
        return self.name

    @property
    def context(self):
        return self.peer._context

    @property
    def acceptor(self):
        return self.context.acceptor

    @property
    def id(self):
        return self.context.node.id

    @property
    def has_quorum(self):
        return self.alive and self.peer.view().has_quorum

    @property
    def stalled(self):
        return self._backlog is not None

    def when_awake(self, action, *arguments):
        if self._backlog is not None:
            self._backlog.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def stall(self, seconds):
        if not self.stalled:
            self._backlog = []
            self._timeline.after(seconds, self.resume)

    def resume(self):
        backlog, self._backlog = self._backlog or [], None
        for action, arguments in backlog:
            self.when_awake(action, *arguments)

    def terminate(self):
        self.when_awake(self.workers.terminate, TERMINATED)

    def kill(self):
        if self.alive:
            self.alive = False
            del self.host.listeners[self._port]
            for socket in list(self.sockets.values()):
                self._world.network.close(socket)
            self.workers.stop()
            if self.host.up:
                self._world.endpoint.hang_up(self)
            self._world.endpoint.find_server()

    def step(self, event):
        peer, job_state = self.peer, self.peer.job_state
        effects = peer.step(self._now(), event)
        if self._timeline.trace:
            self._trace(event, effects)
        if (latest := peer.job_state) is not job_state and latest:
            self._world.referee.learned(self, latest)
        if event is TICK:
            self._show_proposal()
        for effect in effects:
            if self.trap and type(effect) is e.Send:
                self.trap(effect.message)
            if not self.alive:
                return
            self._apply(effect)
        if peer.done:
            self.kill()
        elif (alarm := (peer.wake_at - self._offset) / self._rate + 1e-7) < self._alarm:
            self._alarm = alarm
            self._timeline.at(max(alarm, self._timeline.now), self.when_awake, self._ring, alarm)

    def _show_proposal(self):
        """Has the referee judge each proposal of the policy, with what the coordinator then knew."""
        coordinator = getattr(self.peer._role, "coordinator", None)
        if not (coordinator and (round := coordinator._round)):
            return
        if round is not self._round:
            self._round, self._asked_at = round, self._timeline.now
        if round.proposal and round.proposal is not self._proposal:
            self._proposal = round.proposal
            if not round.inherited():
                job_state = round.proposal.job_state
                self._world.referee.proposed(self, coordinator.followers, job_state, self._asked_at)

    def _now(self):
        return self._offset + self._timeline.now * self._rate

    def _ring(self, alarm):
        if alarm == self._alarm:
            self._alarm = math.inf
            self.step(TICK)

    def _apply(self, effect):
        world = self._world
        match effect:
            case e.Send():
                if socket := self.sockets.get(effect.link):
                    world.messages += 1
                    world.network.send(socket, effect.message)
            case e.Close(link):
                if socket := self.sockets.get(link):
                    world.network.close(socket)
            case e.Dial(link, address, port):
                world.network.dial(self, link, address, port)
            case e.AskDirectory(claim):
                world.endpoint.ask(self, claim)
            case e.AskEtcd(txn):
                world.endpoint.transact(self, txn)
            case e.Withdraw():
                world.endpoint.hang_up(self)
            case e.Say(reason):
                self.said.append(reason)
                if reason.has(Code.STALLED):
                    generation = (self.acceptor.run, self.acceptor.job_state.generation)
                    assert generation != self.stall_said_in, "one stall was said twice"
                    self.stall_said_in = generation
                    if world.hangs:
                        world.hangs.said_stall(self)
                elif reason.code is Code.GOES_ON:
                    self.stall_said_in = None
            case e.Announce(announcement):
                self.announcements.append(announcement)
            case e.StacksCollected(request, groups):
                self.stacks[request] = groups
            case e.Finish(outcome):
                world.referee.finished(self, outcome)
                self.outcome = outcome
                self.workers.obey(effect)
            case e.Halt(ends_run=True):
                self.stall_said_in = None
                self.workers.obey(effect)
            case _:
                self.workers.obey(effect)

    def _trace(self, event, effects):
        for arrow, item in (("<-", event), *(("   ->", effect) for effect in effects)):
            if item is not TICK and not isinstance(
                getattr(item, "message", None), m.Heartbeat | m.HeartbeatAck
            ):
                socket = self.sockets.get(getattr(item, "link", None))
                other = f" [{socket.other.owner}]" if socket and socket.other else ""
                text = re.sub(
                    r"""policy=JobPolicy\(.*?node_counts=.*?\)\), |membership=Packed.*?shares_home=\w+\), """,
                    "",
                    repr(item),
                )
                self._timeline.note(self.name, f"{arrow}{other} {text}")
