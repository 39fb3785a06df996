"""The production directory, served by an agent on its host or by `reconvene serve`."""

from reconvene.membership import events as e
from reconvene.membership.directory import Directory, Redirect, TryLater
from reconvene.net.connections import CONNECT_DEADLINE


class Endpoint:
    def __init__(self, world, host, *, standalone):
        self._timeline = world.timeline
        self._network = world.network
        self.host = host
        self.standalone = standalone
        self._server = None
        self._directory = None
        self._connections = {}
        if standalone:
            self.restart()

    @property
    def served(self):
        return self._directory is not None

    def stop(self):
        self._directory = None

    def restart(self):
        self._directory = Directory(self._timeline.now)

    def find_server(self):
        if not self.standalone and not (self._server and self._server.alive):
            self._server = next(iter(self.host.listeners.values()), None)
            self.restart() if self._server else self.stop()

    def ask(self, agent, claim):
        _, connection = self._connections.setdefault(agent, (claim.job, object()))
        self._timeline.after(
            self._network.delay(agent.host, self.host), self._answer, agent, connection, claim
        )

    def hang_up(self, agent):
        job, connection = self._connections.pop(agent, (None, None))
        if connection and self._directory is not None and self._network.passes(agent.host, self.host):
            self._directory.withdraw(job, connection)

    def _answer(self, agent, connection, claim):
        delay = self._network.delay(self.host, agent.host)
        if not self._network.joins(agent.host, self.host) or (self._server and self._server.stalled):
            answer, delay = TryLater("no answer"), CONNECT_DEADLINE
            self._connections.pop(agent, None)
        elif self._directory is None or self._connections.get(agent) != (claim.job, connection):
            answer = TryLater("connection refused")
        else:
            address = None if agent.host is self.host else agent.host.address
            answer = self._directory.answer(self._timeline.now, claim, connection, address)
            if isinstance(answer, Redirect):
                answer = Redirect(answer.address or self.host.address, answer.port)
        self._timeline.after(delay, agent.when_awake, agent.step, e.Answered(answer))
