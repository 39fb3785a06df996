"""etcd as the membership core sees it: two keys, a lease on one, and swaps whose answers get lost."""

from msgspec.structs import replace

from reconvene.membership import events as e
from reconvene.membership.arbiter import Books, Unavailable

DEADLINE = 2.0


class Arbiter:
    standalone = True

    def __init__(self, world, host):
        self._world = world
        self._timeline = world.timeline
        self._network = world.network
        self.host = host
        self.served = True
        self.books = Books(revisions=(0, 0))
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

    def petition(self, agent, swap):
        self._timeline.after(self._network.delay(agent.host, self.host), self._arrive, agent, swap)

    def _arrive(self, agent, swap):
        answer, delay = Unavailable("no answer"), DEADLINE
        if self.served and self._network.passes(agent.host, self.host):
            self._swap(agent, swap)
            if self._network.passes(self.host, agent.host):
                answer, delay = self.books, self._network.delay(self.host, agent.host)
        self._timeline.after(delay, agent.when_awake, agent.step, e.Ruled(answer))

    def _swap(self, agent, swap):
        now = self._timeline.now
        if now > self._lapses_at:
            self.books = Books(None, self.books.record, (0, self.books.revisions[1]))
        if swap.seen.revisions == self.books.revisions:
            self._revision += 1
            office = swap.office and replace(swap.office, address=agent.host.address)
            record = swap.record and replace(swap.record, address=agent.host.address)
            revisions = zip((office, record), self.books.revisions, strict=True)
            self.books = Books(
                office or self.books.office,
                record or self.books.record,
                tuple(self._revision if written else old for written, old in revisions),
            )
            if swap.record:
                self._world.referee.learned(agent, swap.record.job_state)
        if swap.renews and self.books.office and self.books.office.id == (swap.office or swap.seen.office).id:
            self._lapses_at = now + self._world.policy.heartbeat_timeout + 0.5
