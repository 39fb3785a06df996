"""etcd as the membership core sees it: two keys, a lease on one, and transactions whose answers get lost."""

from msgspec.structs import replace

from reconvene.membership import events as e
from reconvene.membership.messages import EtcdState, EtcdUnavailable

DEADLINE = 2.0


class Etcd:
    standalone = True

    def __init__(self, world, host):
        self._world = world
        self._timeline = world.timeline
        self._network = world.network
        self.host = host
        self.served = True
        self.keys = EtcdState(revisions=(0, 0))
        self._revision = 0
        self._lapses_at = 0.0

    def stop(self):
        self.served = False

    def restart(self):
        self.served = True
        self._lapses_at = self._timeline.now + self._world.policy.heartbeat_timeout

    def find_server(self):
        pass

    def hang_up(self, agent):
        pass

    def transact(self, agent, txn):
        self._timeline.after(self._network.delay(agent.host, self.host), self._arrive, agent, txn)

    def _arrive(self, agent, txn):
        answer, delay = EtcdUnavailable("no answer"), DEADLINE
        if self.served and self._network.passes(agent.host, self.host):
            self._apply(agent, txn)
            if self._network.passes(self.host, agent.host):
                answer, delay = self.keys, self._network.delay(self.host, agent.host)
        self._timeline.after(delay, agent.when_awake, agent.step, e.Answered(answer))

    def _apply(self, agent, txn):
        now = self._timeline.now
        if now > self._lapses_at:
            self.keys = EtcdState(None, self.keys.state, (0, self.keys.revisions[1]))
        if txn.seen.revisions == self.keys.revisions:
            self._revision += 1
            leader = txn.leader and replace(txn.leader, address=agent.host.address)
            state = txn.state and replace(txn.state, address=agent.host.address)
            revisions = zip((leader, state), self.keys.revisions, strict=True)
            self.keys = EtcdState(
                leader or self.keys.leader,
                state or self.keys.state,
                tuple(self._revision if written else old for written, old in revisions),
            )
            if txn.state:
                self._world.referee.learned(agent, txn.state.job_state)
        if txn.renews and self.keys.leader and self.keys.leader.id == (txn.leader or txn.seen.leader).id:
            self._lapses_at = now + self._world.policy.heartbeat_timeout + 0.5
