"""Finds the job's folder, takes its lease for the job's workers, and keeps that lease renewed."""

import errno
import functools
import getpass
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist

from reconvene import log
from reconvene._compat import cpython, linux
from reconvene.console import say
from reconvene.recovery.checkpoint import catalog, lease
from reconvene.recovery.checkpoint.lease import Contender, LeaseFiles, LeaseLost, Owner, Tenure
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.runtime import Runtime
from reconvene.text import encodable
from reconvene.worker import threads

logger = log.get_logger(__name__)

DIRECTORY = ".lease"
LOOK_EVERY = 0.25
RELEASE_TIMEOUT = 5.0
INHERIT_TIMEOUT = 2.0  # A restart waits no longer than this for storage that does not answer.
VISIBLE_WITHIN = 5.0  # A network file system may take this long to show one host what another has written.
MAX_LISTED_PROCESSES = 64


class Bequest(NamedTuple):
    """A run's hold on a folder, which the agents keep for the workers that follow a restart."""

    run: str
    url: str
    tenure: Tenure


class FolderSummary(NamedTuple):
    """What one rank knows of the job's folder when a generation begins."""

    url: str
    tenure: Tenure | None
    process: str  # The identity of its agent's process, or without an agent of its own.
    earlier_url: str  # The job's folder from before all workers started again, if it is to go on there.
    bequest: Bequest | None


class Ownership:
    """One worker's share in its run's hold on a folder."""

    def __init__(self, storage: Storage, options: Mapping[str, Any] | None) -> None:
        self._storage = storage
        self._options = options
        self.url = storage.url  # The job's folder, which the script may not name in this process.
        self.tenure: Tenure | None = None
        self._earlier_tenure: Tenure | None = None  # That of this run's workers before a restart.
        self._state: weakref.ref[PartitionedState] | None = None
        self._is_renewer = self._is_first = False
        self._has_returned = False  # The elastic function has, and has not been entered again.
        self._renewer: threading.Thread | None = None
        self._writing = threading.Lock()
        self._released = threading.Event()
        self.owner = Owner("", "")
        self.is_finished = False
        """Whether the job has nothing more to save, so that this process may release the lease as it ends."""
        self.loss: CheckpointError | None = None  # It is set once a renewal finds the lease to be lost.

    @property
    def is_held(self) -> bool:
        """Tells whether the run has taken the lease, though it may have lost it since."""
        return self.tenure is not None

    def summary(self, runtime: Runtime, *, is_first_state: bool) -> FolderSummary:
        """Returns what this rank tells all others, for `join`."""
        earlier = ""
        # After a finished function, another folder may be the next trial of a sweep.
        if runtime.orders and is_first_state and not runtime.orders.assignment.folder_is_finished:
            earlier = runtime.orders.assignment.folder
        process = runtime.orders.assignment.agent if runtime.orders else linux.process_identity(os.getpid())
        kept = runtime.orders.assignment.tenure if runtime.orders else ""
        bequest = msgspec.json.decode(kept, type=Bequest) if kept else None
        return FolderSummary(self.url, self.tenure, process, earlier, bequest)

    def bequest(self) -> str:
        """Returns the run's hold on the folder, as the agent keeps it."""
        assert self.tenure
        return msgspec.json.encode(Bequest(self.owner.run, self.url, self.tenure)).decode()

    def join(self, runtime: Runtime, summaries: Sequence[FolderSummary]) -> None:
        """Agrees on the folder with the other ranks. It touches no storage, which may be away."""
        processes = tuple(sorted({each.process for each in summaries}))
        is_provable = all(processes) and len(processes) <= MAX_LISTED_PROCESSES
        self.owner = _describe(runtime, processes if is_provable else ())
        self._is_first, self._has_returned = dist.get_rank() == 0, False
        size = dist.get_world_size()
        self._is_renewer = dist.get_rank() in (0, size // 2, size - 1)  # Three outlast the loss of a node.
        if holders := [each for each in summaries if each.tenure]:
            if self.tenure is None:
                self.url, self.tenure = holders[0].url, holders[0].tenure
        else:
            self.url = next((each.earlier_url for each in summaries if each.earlier_url), summaries[0].url)
            bequests = filter(None, (each.bequest for each in summaries))
            ours = [each.tenure for each in bequests if (each.run, each.url) == (runtime.id, self.url)]
            self._earlier_tenure = max(ours, key=lambda tenure: tenure.epoch, default=None)

    def inherit(self, ranks: Ranks, is_cancelled: Callable[[], bool]) -> bool:
        """Takes over the lease that the run had before a restart. Returns False if it has none, or lost it.

        If the storage is away, the run goes on as it would without a restart. That is safe, as it looks at
        the lease before it reads or changes a checkpoint.
        """
        if not (tenure := self._earlier_tenure):
            return False
        storage = functools.partial(self.storage, timeout=INHERIT_TIMEOUT, is_cancelled=is_cancelled)

        def renew(earlier: Tenure) -> Tenure | None:
            with log.suppress(LeaseLost):
                return self._files(storage()).renew(earlier)
            return None

        try:
            if tenure := ranks.first(functools.partial(renew, tenure)):
                ranks.each(lambda: self._check_shared(storage()))
        except OSError as error:
            if error.errno == errno.ECANCELED:
                raise
            log.swallowed(error)
        self.tenure = tenure
        return self.is_held

    def take(self, ranks: Ranks, **waiting: Any) -> None:
        """Takes the lease, on all ranks together. Raises CheckpointError if the folder is another run's."""
        acquisition = _Acquisition(lambda: self.storage(**waiting), self.owner)
        while True:
            tenure, processes = ranks.first(acquisition.try_once)
            if tenure:
                break
            # Each rank can tell only for its own machine.
            ended = ranks.gather({name for name in processes if linux.has_ended(name)})
            acquisition.ended = set().union(*ended)
        ranks.each(lambda: self._check_shared(self.storage(**waiting)))
        self.tenure = tenure
        logger.info("took the lease on %s, in epoch %d", self._storage, tenure.epoch)

    def storage(self, **waiting: Any) -> Storage:
        """Returns the job's folder, with these settings for waiting.

        The script may name another one in this process. That is used only if it is the same folder by
        another path, which its lease shows.
        """
        if self._storage.url != (url := self.url):
            if self._has_our_lease(replace(self._storage, **waiting)):
                self.url = self._storage.url
            else:
                of_job = replace(Storage.open(url, self._options), timeout=self._storage.timeout)
                say(f"rank {os.environ['RANK']} uses the job's directory {of_job}, and not {self._storage}")
                self._storage = of_job
        return replace(self._storage, **waiting)

    def access(self) -> tuple[Storage, Mapping[str, Any] | None]:
        """Returns the job's folder as far as it is known without asking the storage, and its options."""
        is_own = self._storage.url == self.url
        return self._storage if is_own else Storage.open(self.url, self._options), self._options

    def confirm(self, storage: Storage, *, reclaim: bool) -> Tenure:
        """Returns the run's tenure, or raises CheckpointError if it has lost the folder."""
        assert self.tenure
        try:
            self.tenure = self._files(storage).confirm(self.tenure, reclaim=reclaim).tenure
        except LeaseLost as rival:
            raise _taken(storage, rival) from None
        return self.tenure

    def keep_renewed(self, state: PartitionedState) -> None:
        """Renews the lease for as long as the state exists, whose commits show whether training goes on."""
        self._state = weakref.ref(state)
        if self._is_renewer and not self._renewer:
            self._renewer = threads.start_thread("reconvene-lease", self._renew)
            # Ordinary exit handlers run too late to start a thread, or for a driver to look a name up.
            cpython.before_threads_are_joined(functools.partial(self._at_exit, os.getpid()))

    def finish(self) -> None:
        """Leaves the lease to rank 0 once training is over, as the script may now remove the folder."""
        self.is_finished = self._has_returned = True
        self._is_renewer &= self._is_first

    def stop_renewing(self) -> None:
        """Leaves the lease to another process of the run."""
        self._released.set()

    def release(self) -> None:
        """Lets the next run have the folder at once. If this fails, the lease runs out by itself."""
        if not (self._is_renewer and self.tenure) or self._released.is_set():
            return
        self._released.set()
        logger.info("releasing the lease on %s", self._storage)
        if self._writing.acquire(timeout=RELEASE_TIMEOUT):
            with log.suppress(OSError, LeaseLost):
                files = self._files(self.storage(timeout=RELEASE_TIMEOUT))
                if files.read():  # A folder that the script has removed is not made again.
                    files.renew(self.tenure, release=True)

    def _at_exit(self, pid: int) -> None:
        if self.is_finished and os.getpid() == pid:
            self.release()

    def _commits(self) -> int | None:
        state = self._state() if self._state else None
        return state.commits if state else None

    def _renew(self) -> None:
        earlier = self._commits()
        while not self._released.wait(lease.RENEW_EVERY):
            if (commits := self._commits()) is None:
                self.release()
                return
            is_training, earlier = commits != earlier, commits
            try:
                with self._writing:
                    if self._is_renewer and self.tenure:
                        files = self._files(self.storage())
                        if not self._has_returned or files.read():
                            self.tenure = files.renew(self.tenure, reclaim=is_training)
            except LeaseLost as rival:
                log.swallowed(rival)
                if is_training:
                    self.loss = _taken(self._storage, rival)
            except OSError as error:  # The next save reports this, and the next renewal tries again.
                log.swallowed(error)

    def _check_shared(self, storage: Storage) -> None:
        give_up = time.monotonic() + VISIBLE_WITHIN
        while not self._has_our_lease(storage):
            if time.monotonic() > give_up:
                raise CheckpointError(
                    f"rank {dist.get_rank()} on {socket.gethostname()} does not see what rank 0 has "
                    f"written to {storage}; all nodes must share that directory"
                )
            storage.sleep(LOOK_EVERY)

    def _has_our_lease(self, storage: Storage) -> bool:
        found = self._files(storage).read()
        return bool(found and found.lease and found.lease.owner.run == self.owner.run)

    def _files(self, storage: Storage) -> LeaseFiles:
        return LeaseFiles(storage, DIRECTORY, self.owner)


class _Acquisition:
    """Rank 0's tries to take the lease, with what it tells the user while another run has it."""

    def __init__(self, open_storage: Callable[[], Storage], owner: Owner) -> None:
        self._open_storage = open_storage
        self._owner = owner
        self._contender: Contender | None = None
        self._began = time.monotonic()
        self._refusals = 0
        self.ended: set[str] = set()  # Those of the other run's processes that have ended.

    def try_once(self) -> tuple[Tenure | None, Sequence[str]]:
        """Returns the tenure, or else the other run's processes. Raises CheckpointError if that run lives."""
        storage = self._open_storage()
        if self._contender is None:
            used = max((each.manifest.epoch for each in catalog.read(storage).checkpoints), default=0)
            self._contender = Contender(LeaseFiles(storage, DIRECTORY, self._owner), lowest_epoch=used + 1)
        tenure = self._contender.take(time.monotonic(), self.ended)
        if tenure or not (rival := self._contender.rival):
            return tenure, ()
        # Another run of this job stops by itself when the two meet, so that one is worth waiting for.
        is_same_job = rival.lease is not None and rival.lease.owner.job == self._owner.job
        is_overdue = time.monotonic() > self._began + storage.timeout
        if self._contender.rival_is_alive and (is_overdue or not is_same_job):
            raise CheckpointError(
                f"{storage} is in use by {rival}; stop that job, or give this one another directory"
            )
        self._refusals += 1
        if self._refusals == 2:  # At the first, no one has looked for its processes yet.
            patience = storage.timeout if is_same_job else lease.TERM
            say(f"waiting up to {patience:g} s for the lease on {storage}, which is held by {rival}")
        if self._refusals >= 2:
            storage.sleep(LOOK_EVERY)
        return None, rival.lease.owner.processes if rival.lease else ()


def _taken(storage: Storage, rival: LeaseLost) -> CheckpointError:
    return CheckpointError(f"{storage} has been taken over by {rival}, as this job did not renew its lease")


def _describe(runtime: Runtime, processes: tuple[str, ...]) -> Owner:
    job = os.environ.get("TORCHELASTIC_RUN_ID", runtime.id) if runtime.agent else runtime.id
    pid = runtime.orders.assignment.agent_pid if runtime.orders else os.getpid()
    try:
        user = getpass.getuser()
    except (KeyError, OSError) as error:  # A container's user often has no name.
        log.swallowed(error)
        user = str(os.getuid())
    script = os.path.basename(sys.argv[0]) or "python"
    description = f"{user}'s {script} on {socket.gethostname()} (pid {pid}, job {job})"
    slurm = None
    if slurm_job := os.environ.get("SLURM_JOB_ID"):
        cluster = os.environ.get("SLURM_CLUSTER_NAME", "")
        slurm = (f"{cluster}/{slurm_job}", int(os.environ.get("SLURM_RESTART_COUNT", 0)))
    return Owner(runtime.id, encodable(job), encodable(description), runtime.generation, processes, slurm)
