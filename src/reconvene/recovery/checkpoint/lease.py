"""The lease that gives a folder one writer.

The lease is the file with the highest number in its directory, and that number is its epoch. A run takes it
by creating the next file exclusively, so of two that try at once, one fails. The owner renews it by writing
its own file again, and so never touches a successor's.

A run may take it once the owner has released it, has provably ended, or has not renewed it for `TERM`
seconds. The last can be wrong about an owner that is only paused. That costs no checkpoint: the owner looks
at the lease before it publishes or prunes, and whatever it writes after all carries the lower epoch.

Nothing here reads a clock or starts a thread, so the simulator runs this code, on a storage of its own.
"""

import errno
import re
from collections.abc import Collection
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from reconvene import log
from reconvene.recovery.checkpoint.storage import Storage

TERM = 15.0
RENEW_EVERY = 3.0
# A longer gap between two looks means that we, or the storage, were away. The owner is not to blame for it.
LONGEST_LOOK = 3.0
MAX_DISCARDED = 64

_NAME = re.compile(r"([0-9]+)\.json")


class Owner(Struct, frozen=True):
    """A run, as it describes itself to others."""

    run: str
    job: str  # It is the same for two runs of one job, such as those on both sides of a partition.
    description: str = ""
    generation: int = 0
    processes: tuple[str, ...] = ()  # When all have ended, so has the run. None is listed if there are many.
    slurm: tuple[str, int] | None = None  # Slurm's job id, and how often that job has been requeued.


class Tenure(Struct, frozen=True):
    """A run's hold on the lease."""

    epoch: int
    first_epoch: int  # The epoch in which this run first took the lease.
    discarded: tuple[int, ...] = ()
    """The epochs of runs from which an older run of the same job has taken the lease back."""


class Lease(Struct, frozen=True):
    """The contents of a lease's file."""

    owner: Owner
    tenure: Tenure
    renewals: int = 0
    released: bool = False


class LatestLease(NamedTuple):
    """The newest file in a lease's directory. `lease` is None while that is being written."""

    epoch: int
    lease: Lease | None

    def __str__(self) -> str:
        return self.lease.owner.description if self.lease else "a run that has only just taken it"


class LeaseLost(Exception):
    """Another run has taken the lease. The text describes that run."""


class LeaseFiles:
    """The lease in one directory, as one run sees it."""

    def __init__(self, storage: Storage, directory: str, owner: Owner) -> None:
        self.owner = owner
        self._storage = storage
        self._directory = directory

    def read(self) -> LatestLease | None:
        """Returns the current lease, or None if there has never been one."""
        if not (epoch := max(self._epochs(), default=0)):
            return None
        try:
            return LatestLease(epoch, msgspec.json.decode(self._storage.read(self._name(epoch)), type=Lease))
        except (msgspec.DecodeError, UnicodeDecodeError, FileNotFoundError) as error:
            log.swallowed(error)
            return LatestLease(epoch, None)

    def age(self, found: LatestLease) -> float:
        """Returns the seconds since the lease was last renewed."""
        with log.suppress(FileNotFoundError):
            return self._storage.age(self._name(found.epoch))
        return 0.0

    def create(self, tenure: Tenure) -> bool:
        """Takes the lease for a new epoch. Returns False if another run was quicker."""
        lease = Lease(self.owner, tenure)
        try:
            self._storage.write(self._name(tenure.epoch), msgspec.json.encode(lease), exclusive=True)
        except FileExistsError as error:
            log.swallowed(error)
            return False
        # The file may have been free only because a later owner had cleared it away.
        if self.read() != LatestLease(tenure.epoch, lease):
            return False
        for epoch in self._epochs():
            if epoch < tenure.epoch:
                self._storage.remove(self._name(epoch))
        return True

    def confirm(self, tenure: Tenure, *, reclaim: bool) -> Lease:
        """Returns our lease as it is now, or raises LeaseLost.

        With `reclaim`, we take it back from a younger run of our own job, which is going to stop when the two
        runs meet. Only a run whose workers are all training together may ask for that.
        """
        found = self.read()
        if found is None or (found.lease is None and found.epoch == tenure.epoch):
            return Lease(self.owner, tenure)
        if found.lease is None:
            raise OSError(errno.EAGAIN, "the lease is changing hands")
        theirs = found.lease
        if theirs.owner.run == self.owner.run:
            return theirs
        if not (reclaim and theirs.owner.job == self.owner.job and theirs.tenure.first_epoch > tenure.epoch):
            raise LeaseLost(str(found))
        discarded = (*tenure.discarded, *range(tenure.epoch + 1, found.epoch + 1))[-MAX_DISCARDED:]
        regained = Tenure(found.epoch + 1, tenure.first_epoch, discarded)
        if not self.create(regained):
            raise OSError(errno.EAGAIN, "the lease is changing hands")
        return Lease(self.owner, regained)

    def renew(self, tenure: Tenure, *, reclaim: bool = False, release: bool = False) -> Tenure:
        """Writes the lease again, to keep it or to release it. Raises LeaseLost if it is another run's."""
        lease = self.confirm(tenure, reclaim=reclaim)
        if lease.owner.generation <= self.owner.generation:  # Otherwise the job has gone on without us.
            lease = replace(lease, owner=self.owner, renewals=lease.renewals + 1, released=release)
            self._storage.write(self._name(lease.tenure.epoch), msgspec.json.encode(lease))
        return lease.tenure

    def _epochs(self) -> list[int]:
        matches = map(_NAME.fullmatch, self._storage.list(self._directory).sizes)
        return [int(match[1]) for match in matches if match]

    def _name(self, epoch: int) -> str:
        return f"{self._directory}/{epoch}.json"


class Contender:
    """A run that wants the lease, and watches its owner from one try to the next."""

    def __init__(self, files: LeaseFiles, *, term: float = TERM, lowest_epoch: int = 1) -> None:
        self._files = files
        self._term = term
        self._lowest_epoch = lowest_epoch
        self._idle = 0.0
        self._looked_at = 0.0
        self.rival: LatestLease | None = None  # The lease that kept the last try from succeeding.
        self.rival_is_alive = False  # Whether that lease has been renewed while we watched.

    def take(self, now: float, ended: Collection[str] = ()) -> Tenure | None:
        """Tries once to take the lease. `ended` has the rival's processes that are known to have ended."""
        found = self._files.read()
        lease = found.lease if found else None
        if lease and lease.owner.run == self._files.owner.run:
            with log.suppress(LeaseLost):
                return self._files.renew(lease.tenure)
            return None
        if found and not self._is_free(found, now, ended):
            return None
        epoch = max(found.epoch + 1 if found else 1, self._lowest_epoch)
        tenure = Tenure(epoch, epoch, lease.tenure.discarded if lease else ())
        return tenure if self._files.create(tenure) else None

    def _is_free(self, found: LatestLease, now: float, ended: Collection[str]) -> bool:
        earlier, self.rival = self.rival, found
        elapsed, self._looked_at = now - self._looked_at, now
        if found.lease and (found.lease.released or self._has_ended(found.lease.owner, ended)):
            return True
        if earlier is None:
            self._idle = self._files.age(found)
        elif found == earlier:
            self._idle += min(elapsed, LONGEST_LOOK)
        else:
            self._idle, self.rival_is_alive = 0.0, True
        return self._idle >= self._term

    def _has_ended(self, theirs: Owner, ended: Collection[str]) -> bool:
        ours = self._files.owner
        if ours.slurm and theirs.slurm and ours.slurm[0] == theirs.slurm[0] and ours.slurm > theirs.slurm:
            return True
        # An agent is in one run at a time, so one that is ours has left theirs.
        gone = {*ended, *ours.processes}
        return bool(theirs.processes) and gone.issuperset(theirs.processes)
