"""Writes a generation's checkpoints in a thread, repeats what fails, and reports how that goes.

Every rank's thread takes the same saves in the same order, and they agree before each try whether to make it.
So a rank that has had to skip a save, or has a newer one waiting, never leaves the others in a collective.
"""

import errno
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch.distributed as dist

from reconvene import log
from reconvene.console import say
from reconvene.ipc.worker_protocol import SaveStatus
from reconvene.recovery.checkpoint.catalog import Checkpoint
from reconvene.recovery.checkpoint.folder import Diverged, Folder, SaveContents
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.storage import pauses
from reconvene.recovery.runtime import Runtime
from reconvene.worker import threads

logger = log.get_logger(__name__)

CLOSE_DEADLINE = 2.0  # No wait of the thread outlasts an abort, unless its peer has stopped taking part.
REMINDER = 60.0  # Storage that keeps failing in one way is mentioned again after this long.


class Reporter:
    """Tells the user and the agent of a folder's last good save, and of the trouble since then."""

    def __init__(self, saves: SaveStatus, on_status: Callable[[SaveStatus], None] = lambda _: None) -> None:
        self.saves = saves
        self._on_status = on_status
        self._is_rank_0 = False
        self._quiet_until: dict[object, float] = {}

    def begin(self, runtime: Runtime, saves: SaveStatus) -> None:
        """Starts a generation with what its ranks have agreed on."""
        self._on_status = lambda status: runtime.update_status(saves=status)
        self._is_rank_0 = dist.get_rank() == 0
        self._set_status(saves)

    def saved(self, checkpoint: Checkpoint, at: float | None = None) -> None:
        """Notes a checkpoint that has been published, or resumed from."""
        commit, identity = checkpoint.commit, checkpoint.manifest.identity
        if self.saves.error and self._is_rank_0 and at is None:
            say(f"saved commit {commit} in {self.saves.folder}, so saving works again")
        logger.info("commit %d is safe in %s", commit, self.saves.folder)
        self._quiet_until.clear()
        self._set_status(
            replace(self.saves, commit=commit, at=at or time.time(), error="", identity=identity)
        )

    def trouble(self, text: str, kind: object, *, on_all_ranks: bool = False) -> None:
        """Reports a failure or a delay, unless its kind is recent. If all have met it, rank 0 speaks."""
        logger.debug("%s", text)
        now = time.monotonic()
        if now < self._quiet_until.get(kind, now):
            return
        self._quiet_until[kind] = now + REMINDER
        if self._is_rank_0 or not on_all_ranks:
            say(text)
        self._set_status(replace(self.saves, error=text))

    def _set_status(self, saves: SaveStatus) -> None:
        self.saves = saves
        self._on_status(saves)


@dataclass(eq=False)
class Save:
    """One commit on its way to the folder. The condition `changed` guards its fields."""

    changed: threading.Condition
    commit: int
    contents: SaveContents | None  # It is None if this rank has had to skip the save.
    is_in_use: bool  # Whether the writer needs its buffers now. Between two tries it does not.
    is_superseded: bool = False  # Whether a later save wants its buffers, so that it is not tried again.
    is_cancelled: bool = False
    is_required: bool = False  # Whether the job cannot go on without it, so that failing for long is fatal.
    is_slow: bool = False
    is_done: bool = False
    is_published: bool = False
    failure: OSError | None = None  # Why it has been given up, if it was required.

    def update(self, **fields: bool) -> None:
        """Sets these fields, and wakes the threads that wait for a change."""
        with self.changed:
            vars(self).update(fields)
            self.changed.notify_all()


@dataclass(eq=False)
class Writer:
    """The thread that writes the saves that it is given, one at a time, while training goes on."""

    ranks: Ranks
    changed: threading.Condition
    open_folder: Callable[..., Folder]
    on_diverged: Callable[[int], None]  # It hears of a commit whose save has to be made up for.
    reporter: Reporter
    timeout: float

    def __post_init__(self) -> None:
        self.error: Exception | None = None  # What has ended the thread: a lost peer, or a lost lease.
        self._saves: queue.SimpleQueue[Save | None] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threads.start_thread("reconvene-checkpoint", self._work)

    def add(self, save: Save) -> None:
        """Queues a save. Every rank must add one for the same commits."""
        self._saves.put(save)

    def close(self) -> None:
        """Gives up what is being written, without waiting for the storage."""
        with self.changed:
            self._is_closed = True
            self.changed.notify_all()
        self._saves.put(None)
        self._thread.join(CLOSE_DEADLINE)

    def _work(self) -> None:
        while (save := self._saves.get()) and not (self._is_closed or self.error):
            try:
                self._write_with_retries(save)
            except Exception as error:
                log.swallowed(error)
                self.error = error.with_traceback(None)  # Its frames would keep the group alive.
            save.update(is_in_use=False, is_done=True)

    def _write_with_retries(self, save: Save) -> None:
        if not all(self.ranks.gather(save.contents is not None)):
            return
        give_up: float | None = None
        for pause in pauses():
            began = time.monotonic()
            try:
                self._write(save)
                return
            except Diverged as error:
                log.swallowed(error)
                self.on_diverged(save.commit)
                return
            except OSError as error:
                log.swallowed(error)
                save.update(is_in_use=False)
                if error.errno == errno.ECANCELED:
                    return
                if save.is_required and give_up is None:
                    give_up = (began if error.errno == errno.ETIMEDOUT else time.monotonic()) + self.timeout
                if not self._tries_again(save, error, pause, give_up):
                    return

    def _write(self, save: Save) -> None:
        def is_cancelled() -> bool:
            return self._is_closed or save.is_cancelled or (save.is_superseded and save.is_slow)

        def on_slow(text: str) -> None:
            save.update(is_slow=True)
            self.reporter.trouble(f"saving commit {save.commit} in {self._where} is held up: {text}", "slow")

        assert save.contents
        folder = self.ranks.own(lambda: self.open_folder(is_cancelled=is_cancelled, on_trouble=on_slow))
        checkpoint = folder.write(save.contents, self.ranks)
        self.reporter.saved(checkpoint)
        save.update(is_in_use=False, is_published=True)
        if self.ranks.rank == 0:
            try:
                folder.prune(checkpoint)
            except OSError as error:
                log.swallowed(error)
                if error.errno != errno.ECANCELED:
                    text = f"cannot remove old checkpoints from {self._where}: {error.strerror}"
                    self.reporter.trouble(f"{text}; the next save tries again", "prune")

    def _tries_again(self, save: Save, error: OSError, pause: float, give_up: float | None) -> bool:
        """Reports a failure, waits, and agrees with the other ranks on whether to go on."""
        plan = "trying again"
        if give_up:
            plan = f"the state is kept, and tried again for up to {self.timeout:g} s"
        if give_up is None or time.monotonic() < give_up:
            text = f"cannot save commit {save.commit} in {self._where}: {error.strerror}; {plan}"
            self.reporter.trouble(text, (error.errno, bool(give_up)), on_all_ranks=True)

        def is_dropped() -> bool:
            return self._is_closed or save.is_cancelled or save.is_superseded

        with self.changed:
            is_late = give_up is not None and time.monotonic() >= give_up
            if give_up is not None:
                self.changed.wait_for(is_dropped, max(0.0, min(pause, give_up - time.monotonic())))
            else:
                self.changed.wait_for(lambda: is_dropped() or save.is_required, pause)
            save.is_in_use = not (is_late or is_dropped())
        votes = self.ranks.gather((save.is_in_use, is_late))
        if any(late for _, late in votes):
            save.failure = error
        return all(goes_on for goes_on, _ in votes)

    @property
    def _where(self) -> str:
        return self.reporter.saves.folder
