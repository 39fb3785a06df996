"""Has the last commit in this node's memory saved, when no worker is going to go on from it."""

import asyncio
import contextlib
import enum
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence

from reconvene import log
from reconvene.agent.commit_files import CommitFileHolder
from reconvene.agent.history import History
from reconvene.agent.spawner import Spawner
from reconvene.agent.worker import Worker
from reconvene.agent.worker_server import receive_frame
from reconvene.errors import LauncherError
from reconvene.ipc import framing
from reconvene.ipc import worker_protocol as to_worker
from reconvene.ipc.worker_protocol import ExitAction, SaveLastCommit, SaverSettings, SaveStatus

POLL = 0.005
WORTH_SAYING = 2.0  # A longer wait gets a line on the console.
# A saver gets this much more than its own timeout, to load torch and to say why it has failed.
MARGIN = 60.0
# A scheduler that signals every process reaches the agent within this time.
SIGNAL_SPREAD = 0.5


class LastSaveKind(enum.Enum):
    """What becomes of the job when a node saves its last commit."""

    JOB_ENDS = enum.auto()
    """The saver then releases the folder's lease."""
    JOB_GOES_ON = enum.auto()
    ONLY_HELPS = enum.auto()
    """It leaves a job that seems to go on, but if the others end too they need its share."""


class LastSaves:
    """Runs a saver with the settings that this node's workers have left, and waits for it."""

    def __init__(
        self, spawner: Spawner, files: CommitFileHolder, history: History, say: Callable[[str], None]
    ) -> None:
        self._spawner = spawner
        self._files = files
        self._history = history
        self._say = say
        self._one_at_a_time = asyncio.Lock()
        self.settings: SaverSettings | None = None
        """It is None unless the node's memory may hold a commit that belongs in a folder."""
        self.underway = 0
        """How many saves have been ordered, and are not over."""
        self.are_skipped = False
        """Whether the user, or --shutdown-timeout, leaves no time for them."""
        self.node_is_stopping = asyncio.Event()

    def order(
        self, workers: Sequence[Worker], kind: LastSaveKind = LastSaveKind.JOB_GOES_ON
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Orders a save. The block is entered when it is done, and the workers commit only after its end."""
        if self.are_skipped or not self.settings:
            return contextlib.nullcontext()
        ends_job, only_helps = kind is LastSaveKind.JOB_ENDS, kind is LastSaveKind.ONLY_HELPS
        for worker in workers:
            worker.connection.send(to_worker.HoldCommits(ends_job))
        self.underway += 1
        return self._saved(workers, SaveLastCommit(self.settings, self._files.paths(), ends_job, only_helps))

    async def wait(self) -> None:
        """Waits for the saves that are under way, which have their deadlines."""
        while self.underway:
            await asyncio.sleep(POLL)

    @contextlib.asynccontextmanager
    async def _saved(self, workers: Sequence[Worker], order: SaveLastCommit) -> AsyncIterator[None]:
        try:
            async with self._one_at_a_time:
                try:
                    await self._run_saver(order)
                except (LauncherError, OSError) as error:  # The job has its own cause of ending.
                    self._say(f"cannot save the last commit: {error}")
            yield
        finally:
            self.underway -= 1
            for worker in workers:
                worker.connection.send(to_worker.ResumeCommits())

    async def _run_saver(self, order: SaveLastCommit) -> None:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(writer.transport.abort)
            with theirs:
                saver = await self._spawner.start_saver(theirs)
            cleanup.callback(saver.signal, signal.SIGKILL)
            writer.write(framing.frame(order))
            listening = asyncio.create_task(self._listen(reader))
            cleanup.callback(listening.cancel)
            await self._wait_for(lambda: listening.done() and saver.exit_code.done(), order)
            if saver.exit_code.done() and (code := saver.exit_code.result()):
                self._say(f"the process that was saving the last commit has ended with code {code}")

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with log.suppress(EOFError, OSError, ValueError):
            while True:
                self._history.note_saves(framing.decode(await receive_frame(reader), SaveStatus), None)

    async def _wait_for(self, is_done: Callable[[], bool], order: SaveLastCommit) -> None:
        began, has_said, longest = time.monotonic(), order.only_helps, order.settings.timeout + MARGIN
        while not (is_done() or self.are_skipped):
            waited = time.monotonic() - began
            if waited > longest:
                self._say(f"gave up after {longest:g} s waiting to save the last commit")
                break
            if waited > WORTH_SAYING and not has_said and self._history.has_unsaved_commit:
                has_said = True
                self._say(f"waiting up to {longest:g} s to save the last commit; a second Ctrl-C skips that")
            await asyncio.sleep(POLL)

    async def answer_exit_request(self, worker: Worker) -> None:
        """Answers a worker that has caught a signal which would have killed it."""
        worker.was_signalled = True
        if not worker.is_dismissed:
            with log.suppress(TimeoutError):
                async with asyncio.timeout(SIGNAL_SPREAD):
                    await self.node_is_stopping.wait()
        stays = self.node_is_stopping.is_set() and not worker.is_dismissed
        worker.connection.send(to_worker.ExitAnswer(ExitAction.STAY if stays else ExitAction.EXIT))
