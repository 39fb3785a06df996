"""Saves the last commit of a worker that is about to end, whatever its peers and its main thread are doing.

It needs no collective, since peers may be dead or blocked. The workers take turns through a second lease in
the folder, and each writes only what none before it has. So a replicated state is usually written once.
"""

import contextlib
import errno
import functools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from reconvene import log
from reconvene._compat import linux
from reconvene.console import say
from reconvene.ipc.worker_protocol import ExitAction
from reconvene.recovery import gpus
from reconvene.recovery.checkpoint import catalog, lease, ownership
from reconvene.recovery.checkpoint.checkpoints import Checkpoints
from reconvene.recovery.checkpoint.folder import Folder, SaveContents
from reconvene.recovery.checkpoint.lease import Contender, LeaseFiles, LeaseLost, Tenure
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.storage import FULL, pauses
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.partitions import SHARED, PartitionedState, Snapshot
from reconvene.recovery.runtime import Runtime
from reconvene.worker import signal_guard, threads

TURNS = f"{ownership.DIRECTORY}/last-save"
TURN_TERM = 10.0
# Workers that wait for their turn look less often in a larger job, which shares one storage.
LOOK_EVERY = 0.05
LOOKS_PER_SECOND = 100
MAX_INTERRUPTIONS = 1000


class LastSave:
    """Saves one State if this worker is about to end while the elastic function runs."""

    def __init__(self, runtime: Runtime, state: PartitionedState, checkpoints: Checkpoints) -> None:
        self._runtime = runtime
        self._state = state
        self._checkpoints = checkpoints
        self._tried: int | None = None  # The last commit that this worker has tried to save alone.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Saves on the agent's order, on a signal that would kill this worker, and on an exception."""
        runtime, ownership = self._runtime, self._checkpoints.ownership
        # Without an agent, a worker that ends takes its run with it.
        ownership.is_finished = not runtime.agent
        with contextlib.ExitStack() as cleanup:
            if runtime.agent:
                cleanup.enter_context(runtime.agent.saving_with(self._on_order, self._checkpoints.timeout))
            if runtime.agent or not self._state.sharded:
                cleanup.enter_context(signal_guard.guarded(self._on_signal))
            try:
                yield
            except CheckpointError:
                raise
            except BaseException as error:
                _run_uninterrupted(functools.partial(self._on_exception, type(error).__name__))
                raise
        ownership.is_finished = True

    @contextlib.contextmanager
    def _on_order(self, ends_job: bool) -> Iterator[None]:
        with self._state.lock:  # It is held until the agent has sent its signal, so no commit comes after.
            self._save("before the workers stop")
            if ends_job:
                self._checkpoints.ownership.release()
            yield

    def _on_exception(self, name: str) -> None:
        if self._unsaved() and self._exit_action(0) is ExitAction.SAVE:
            self._save(f"as rank {os.environ.get('RANK', 0)} stops with {name}")

    def _on_signal(self, signum: int) -> None:
        if (action := self._exit_action(signum)) is ExitAction.SAVE:
            with self._state.lock:
                try:
                    self._save(f"as rank {os.environ.get('RANK', 0)} has been told to stop")
                    if not self._runtime.agent:
                        self._checkpoints.ownership.release()
                finally:
                    signal_guard.die(signum)
        elif action is ExitAction.EXIT:
            signal_guard.die(signum)

    def _exit_action(self, signum: int) -> ExitAction:
        return self._runtime.agent.ask_to_exit(signum) if self._runtime.agent else ExitAction.SAVE

    def _unsaved(self) -> int | None:
        """Returns the last commit, if it is in memory and not known to be in the folder."""
        for last in self._state.main.snapshots[-1:]:  # A slice, as a commit may be emptying the list.
            if last.commit > self._checkpoints.saved_commit and self._checkpoints.ownership.is_held:
                return last.commit
        return None

    def _save(self, occasion: str) -> None:
        checkpoints, reporter = self._checkpoints, self._checkpoints.reporter
        with self._state.lock:
            if (commit := self._unsaved()) in (None, self._tried):
                return
            self._tried = commit
            checkpoints.cancel()
            failure = f"cannot save commit {commit} in {reporter.saves.folder}"
            give_up = time.monotonic() + checkpoints.timeout
            self._runtime.update_status(waits_for_storage=True)
            try:
                for pause in pauses():
                    try:
                        self._take_turn(occasion, give_up)
                        break
                    except OSError as error:
                        if time.monotonic() + pause >= give_up:
                            raise
                        plan = f"trying again for up to {checkpoints.timeout:g} s"
                        reporter.trouble(f"{failure}: {error.strerror}; {plan}", ("last", error.errno))
                    time.sleep(pause)
            except Exception as error:  # The job has its own cause of ending, which this must not replace.
                reason = getattr(error, "strerror", None) or error
                reporter.trouble(f"{failure}: {reason}; it is lost", "lost")
            finally:
                self._runtime.update_status(waits_for_storage=False)

    def _take_turn(self, occasion: str, give_up: float) -> None:
        """Waits until the folder lacks nothing of ours, or until it is our turn to write what it lacks."""
        checkpoints = self._checkpoints

        def on_slow(text: str) -> None:
            checkpoints.reporter.trouble(f"saving the last commit is held up: {text}", "slow")

        seconds_left = max(1, round(give_up - time.monotonic()))
        folder = checkpoints.folder(reclaim=False, on_trouble=on_slow, timeout=seconds_left)
        me = (linux.process_identity(os.getpid()),)
        owner = replace(checkpoints.ownership.owner, run=secrets.token_hex(8), processes=me, slurm=None)
        turns = LeaseFiles(folder.storage, TURNS, owner)
        contender = Contender(turns, term=TURN_TERM)
        pause = max(LOOK_EVERY, int(os.environ.get("WORLD_SIZE", 1)) / LOOKS_PER_SECOND)
        while self._missing(folder):
            rival = contender.rival and contender.rival.lease
            ended = [name for name in rival.owner.processes if linux.has_ended(name)] if rival else []
            try:
                turn = contender.take(time.monotonic(), ended)
            except OSError as error:
                if error.errno not in FULL or not folder.make_room(self._runtime.generation):
                    raise
                log.swallowed(error)
                continue
            if turn:
                with _renewed(turns, turn):
                    self._write(folder, occasion)
                return
            if time.monotonic() > give_up:
                raise OSError(errno.ETIMEDOUT, "the worker whose turn it is has not finished")
            time.sleep(pause)

    def _write(self, folder: Folder, occasion: str) -> None:
        checkpoints = self._checkpoints
        for (generation, commit), snapshots in self._missing(folder).items():
            what = f"commit {commit}" if SHARED in snapshots else f"{', '.join(snapshots)} of commit {commit}"
            say(f"saving {what} in {folder.storage}, {occasion}")
            with gpus.side_streams(self._state.copy_events):
                values = {
                    (part, name): value._replace(tensors=[tensor.cpu() for tensor in value.tensors])
                    for part, snapshot in snapshots.items()
                    for name, value in snapshot.flat.items()
                }
            contents = SaveContents(generation, commit, values, list(snapshots), checkpoints.continues)
            checkpoint = folder.write(contents, Ranks())
            if SHARED in snapshots:
                checkpoints.published(checkpoint)
            if self._state.depth == 1:  # With process sets, the other workers' parts are still to come.
                with log.suppress(OSError):  # The commit is safe, and the next run prunes.
                    folder.prune(checkpoint)

    def _missing(self, folder: Folder) -> dict[tuple[int, int], dict[str, Snapshot]]:
        """Returns the parts that the folder lacks, by generation and commit.

        With process sets a worker holds two commits, and saves both: its peers may be one behind or ahead.
        """
        tenure = self._checkpoints.ownership.confirm(folder.storage, reclaim=False)
        found = catalog.read(folder.storage, tenure.discarded)
        latest = next(iter(found.candidates()), None)
        missing: dict[tuple[int, int], dict[str, Snapshot]] = {}
        for name, part in self._state.parts.items():
            for snapshot in part.snapshots:
                era = (tenure.epoch, snapshot.generation)
                is_outdated = latest is not None and (
                    latest.era > era
                    or (latest.era == era and latest.commit >= snapshot.commit + self._state.depth)
                )
                if not is_outdated and name not in found.parts_at(era, snapshot.commit):
                    missing.setdefault((snapshot.generation, snapshot.commit), {})[name] = snapshot
        return dict(sorted(missing.items()))


def _run_uninterrupted(work: Callable[[], None]) -> None:
    """Runs the work in another thread and waits for it, so that only Ctrl-C can cut it short.

    A signal's handler raises in the main thread, as a DataLoader's does when its workers die. The work has
    its own deadlines, and may be started twice.
    """
    thread = None
    for _ in range(MAX_INTERRUPTIONS):
        with log.suppress(Exception):
            thread = thread or threads.start_thread("reconvene-last-save", work)
            while thread.is_alive():  # A `join` that a handler has interrupted returns at once ever after.
                time.sleep(LOOK_EVERY / 10)
            return


@contextlib.contextmanager
def _renewed(turns: LeaseFiles, turn: Tenure) -> Iterator[None]:
    """Keeps this worker's turn for the length of the block."""
    is_over, writing = threading.Event(), threading.Lock()

    def renew() -> None:
        while not is_over.wait(lease.RENEW_EVERY):
            with writing, log.suppress(OSError, LeaseLost):
                if not is_over.is_set():
                    turns.renew(turn)

    threads.start_thread("reconvene-lease", renew)
    try:
        yield
    finally:
        is_over.set()
        with writing, log.suppress(OSError, LeaseLost):  # A turn that is not released runs out.
            turns.renew(turn, release=True)
