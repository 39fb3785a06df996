"""A checkpoint folder on a host of its own, and the workers that use the production lease on it."""

import contextlib
import posixpath
from typing import NamedTuple

import msgspec

from reconvene.recovery.checkpoint.lease import Contender, Lease, LeaseFiles, LeaseLost, Owner
from reconvene.recovery.checkpoint.storage import DirectoryListing

# Shorter than the real ones, so that the faults outlast them.
TERM = 4.0
TURN = 0.8


class Published(NamedTuple):
    epoch: int
    generation: int
    at: float
    run: str


class Folder:
    def __init__(self, world):
        self._world = world
        self.files = {}
        """By name: the contents, and when they were written."""
        self.published = []
        self.tenures = {}
        """By run. Its workers pass this on when they are healed."""

    @property
    def host(self):
        return self._world.network.host("storage")

    @property
    def lease(self):
        """The current one, and when it was last written."""
        leases = [(msgspec.json.decode(data, type=Lease), at) for data, at in self.files.values()]
        return max(leases, key=lambda each: each[0].tenure.epoch, default=(None, 0.0))

    @property
    def latest(self):
        lease, _ = self.lease
        return max(self.published, key=lambda c: (c.epoch not in lease.tenure.discarded, c), default=None)

    def check_taking(self, new):
        old, renewed_at = self.lease
        if old is None:
            return
        assert new.tenure.epoch > old.tenure.epoch
        living = {agent.name for agent in self._world.agents if agent.alive} - {*new.owner.processes}
        is_senior = new.tenure.first_epoch < old.tenure.first_epoch
        assert is_senior or living.isdisjoint(old.owner.processes) or self._world.now >= renewed_at + TERM, (
            f"the lease was taken from a run that renews it: {old}"
        )


class Files:
    """The folder as one host reaches it."""

    def __init__(self, world, host):
        self._world = world
        self._folder = world.folder
        self._host = host

    @property
    def _files(self):
        if not self._world.network.joins(self._host, self._folder.host):
            raise OSError("no answer")
        return self._folder.files

    def list(self, directory):
        return DirectoryListing({posixpath.basename(name): 1 for name in self._files}, [])

    def read(self, name):
        return self._files[name][0]

    def write(self, name, data, *, exclusive=False):
        if exclusive and name in self._files:
            raise FileExistsError
        if exclusive:
            self._folder.check_taking(msgspec.json.decode(data, type=Lease))
        self._files[name] = (data, self._world.now)

    def remove(self, name):
        del self._files[name]

    def age(self, name):
        return self._world.now - self._files[name][1]


class Saver:
    """Rank 0 of one generation. It takes the lease, renews it, and saves at every turn."""

    def __init__(self, world, agent):
        self._world = world
        self._agent = agent
        self._group = agent.workers.group
        self._run, self._generation = agent.acceptor.run, agent.workers.assignment.generation
        names = tuple(
            entry.node.id.partition("-")[2].partition(".")[0] for entry in agent.acceptor.voters.values()
        )
        owner = Owner(self._run, "job", agent.name, self._generation, names)
        self._files = LeaseFiles(Files(world, agent.host), "lease", owner)
        self._applicant = Contender(self._files, term=TERM)
        self._turn()

    def _turn(self):
        if self._agent.workers.group is self._group:
            with contextlib.suppress(OSError):
                if self._run in self._world.folder.tenures:
                    self._renew()
                else:
                    self._apply()
            self._world.timeline.after(TURN, self._agent.when_awake, self._turn)

    def _apply(self):
        ended = [
            agent.name for agent in self._world.agents if not agent.alive and agent.host is self._agent.host
        ]
        if tenure := self._applicant.take(self._world.now, ended):
            self._world.folder.tenures[self._run] = tenure

    def _renew(self):
        folder, is_training = self._world.folder, self._agent.workers.training
        try:
            tenure = self._files.renew(folder.tenures[self._run], reclaim=is_training)
        except LeaseLost:
            if is_training:  # The real job fails here. This one is started again by its user.
                del folder.tenures[self._run]
                self._applicant = Contender(self._files, term=TERM)
            return
        folder.tenures[self._run] = tenure
        if is_training:
            assert folder.lease[0].owner.run == self._run, "the folder has two writers"
            # A stall between the look at the lease and the manifest is what the epochs are for.
            self._world.timeline.after(TURN / 2, self._agent.when_awake, self._publish, tenure.epoch)

    def _publish(self, epoch):
        folder = self._world.folder
        before = folder.latest
        folder.published.append(Published(epoch, self._generation, self._world.now, self._run))
        if (
            before
            and before.run == folder.lease[0].owner.run
            and before.epoch == folder.lease[0].tenure.epoch
        ):
            assert folder.latest.run == before.run, "a displaced run has outranked the lease's owner"
