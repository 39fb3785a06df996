"""A worker's part in having its last commit saved, however the job ends.

Under an agent, that is to leave settings for the node's saver, and to make no commit while that runs. A
worker that has no saver does the same work in a thread before it ends, whatever its main thread is doing.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator

from reconvene import log
from reconvene.ipc.worker_protocol import ExitAction, SaverSettings
from reconvene.recovery.checkpoint import saver
from reconvene.recovery.checkpoint.checkpoints import Checkpoints
from reconvene.recovery.checkpoint.last_commit import Destination, LastCommit, Waits
from reconvene.recovery.checkpoint.save_requests import SaveRequests
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.memory.headers import Version
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state_store import StateStore
from reconvene.worker import signal_guard, threads

LOOK_EVERY = 0.005
MAX_INTERRUPTIONS = 1000
# These are short, as all workers that live hear of a failure at once.
WAITS = Waits(grace=0.5, patience=5.0)


class LastSave:
    """Sees to the last commit of one State, if its elastic function does not return."""

    def __init__(self, runtime: Runtime, state: StateStore, checkpoints: Checkpoints) -> None:
        self.state = state
        self.has_saver = False
        """Whether the agent can have the commit saved, even without this worker."""
        self._runtime = runtime
        self._checkpoints = checkpoints
        self._source: tuple[NodeFiles, Destination] | None = None
        self._requests: SaveRequests | None = None
        self._tried = 0  # The last commit that this worker has tried to save itself.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Acts on the agent's order, on a signal that would kill this worker, and on an exception."""
        runtime, ownership = self._runtime, self._checkpoints.ownership
        # Without an agent, a worker that ends takes its run with it.
        ownership.is_finished = not runtime.agent
        with contextlib.ExitStack() as cleanup:
            if runtime.agent:
                cleanup.enter_context(runtime.agent.holding_commits_with(self._hold))
            cleanup.enter_context(signal_guard.guarded(self._on_signal))
            cleanup.callback(self._stop_listening)
            try:
                yield
            except CheckpointError:
                self._forget()
                raise
            except BaseException as error:
                _run_uninterrupted(functools.partial(self._before_exit, f"stops with {type(error).__name__}"))
                raise
        self._forget()
        ownership.finish()

    def prepare(self, node: NodeFiles, oldest: Version) -> None:
        """Notes where the State's commits are in this generation, and passes that on to the agent."""
        checkpoints, ownership, agent = self._checkpoints, self._checkpoints.ownership, self._runtime.agent
        assert ownership.tenure
        oldest = max(oldest, self.state.first_verified)
        destination = Destination(checkpoints.keep, ownership.owner, ownership.tenure, oldest)
        self._source = node, destination
        if agent:
            pickled = saver.settings(*ownership.access(), destination) if node.is_shared else None
            agent.leave_for_saver(SaverSettings(pickled or b"", checkpoints.timeout, self.state.is_resumable))
            self.has_saver = bool(pickled)
        elif self.state.world_size > 1:
            entry = f"{self._runtime.id}/{self.state.number}/{oldest.serial}"
            self._requests = SaveRequests(entry, functools.partial(self._save, "hears that another stops"))

    def make_way(self) -> None:
        """Saves now, as the script has caught the function's exception, and another State is to commit."""
        _run_uninterrupted(functools.partial(self._save, "moves on to another State"))
        self._forget()

    def _stop_listening(self) -> None:
        if self._requests:
            self._requests.close()

    def _forget(self) -> None:
        if self._runtime.agent:
            self._runtime.agent.leave_for_saver(SaverSettings())

    @contextlib.contextmanager
    def _hold(self, ends_job: bool) -> Iterator[None]:
        if ends_job:  # Or a renewal could follow the saver's release.
            self._checkpoints.ownership.stop_renewing()
        with self.state.lock:
            self._checkpoints.cancel()
            yield

    def _on_signal(self, signum: int) -> None:
        agent = self._runtime.agent
        if agent and agent.ask_to_exit() is ExitAction.STAY:
            return
        try:
            if not self.has_saver:
                with self.state.lock:
                    self._save("has been told to stop")
                    if not agent:
                        self._checkpoints.ownership.release()
                    signal_guard.die(signum)
        finally:
            signal_guard.die(signum)

    def _before_exit(self, how: str) -> None:
        if not self.has_saver:
            self._save(how)
        elif self.state.memory:
            self.state.memory.flush()

    def _save(self, how: str) -> None:
        checkpoints, state = self._checkpoints, self.state
        with state.lock:
            is_needless = state.commits in (self._tried, checkpoints.saved_commit)
            if is_needless or not (self._source and state.memory):
                return
            self._tried = state.commits
            if self._requests:
                self._requests.send()
            checkpoints.cancel()
            self._runtime.update_status(waits_for_storage=True)
            try:
                state.memory.flush()
                (node, destination), storage = self._source, checkpoints.ownership.storage()
                occasion = f"as rank {os.environ.get('RANK', 0)} {how}"
                LastCommit(storage, destination, node, checkpoints.reporter, occasion, waits=WAITS).save()
            except OSError as error:  # The job has its own cause of ending, which this must not replace.
                checkpoints.reporter.trouble(f"cannot save commit {state.commits}: {error.strerror}", "lost")
            finally:
                self._runtime.update_status(waits_for_storage=False)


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
                time.sleep(LOOK_EVERY)
            return
