"""The thread that writes a generation's checkpoints while training goes on, and repeats what fails.

Every rank's thread takes the same saves in the same order, and they agree before each try whether to make it.
So a rank that has had to skip a save, or has a newer one waiting, never leaves the others in a collective.
"""

import errno
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from reconvene.recovery.checkpoint.catalog import Checkpoint
from reconvene.recovery.checkpoint.folder import Contents, Folder
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.reporting import Reporter
from reconvene.recovery.checkpoint.storage import pauses
from reconvene.worker import threads

# The thread is in no wait that outlasts a cut, unless its peer has stopped taking part.
CLOSE_DEADLINE = 2.0


@dataclass(eq=False)
class Save:
    """One commit on its way to the folder. The writer's condition guards its fields."""

    commit: int
    contents: Contents | None
    """None if this rank has had to skip it."""
    is_in_use: bool
    """Whether the writer needs its buffers now. Between two tries it does not."""
    is_superseded: bool = False
    is_cancelled: bool = False
    is_required: bool = False
    """Whether the job cannot go on without it, so that failing for too long is an error."""
    is_slow: bool = False
    is_done: bool = False
    is_published: bool = False
    failure: OSError | None = None
    """Why it has been given up, if it was required."""


class Writer:
    """Writes the saves that it is given, one at a time."""

    def __init__(
        self,
        ranks: Ranks,
        changed: threading.Condition,
        open_folder: Callable[..., Folder],
        on_published: Callable[[Checkpoint], None],
        reporter: Reporter,
        timeout: float,
    ) -> None:
        self.ranks = ranks
        self.error: Exception | None = None
        """What has ended the thread: a lost peer, or a folder that has become another run's."""
        self._changed = changed
        self._open_folder = open_folder
        self._on_published = on_published
        self._reporter = reporter
        self._timeout = timeout
        self._saves: queue.SimpleQueue[Save | None] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threads.start_thread("reconvene-checkpoint", self._work)

    def add(self, save: Save) -> None:
        """Queues a save. Every rank must add one for the same commits."""
        self._saves.put(save)

    def close(self) -> None:
        """Gives up what is being written, without waiting for the storage."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._saves.put(None)
        self._thread.join(CLOSE_DEADLINE)

    def _work(self) -> None:
        while (save := self._saves.get()) and not (self._is_closed or self.error):
            try:
                self._carry_out(save)
            except Exception as error:
                self.error = error.with_traceback(None)  # Its frames would keep the group alive.
            self._update(save, is_in_use=False, is_done=True)

    def _carry_out(self, save: Save) -> None:
        if not all(self.ranks.gather(save.contents is not None)):
            return
        give_up: float | None = None
        for pause in pauses():
            began = time.monotonic()
            try:
                self._write(save)
                return
            except OSError as error:
                self._update(save, is_in_use=False)
                if error.errno == errno.ECANCELED:
                    return
                if save.is_required and give_up is None:
                    give_up = (began if error.errno == errno.ETIMEDOUT else time.monotonic()) + self._timeout
                if not self._tries_again(save, error, pause, give_up):
                    return

    def _write(self, save: Save) -> None:
        def is_cancelled() -> bool:
            return self._is_closed or save.is_cancelled or (save.is_superseded and save.is_slow)

        def on_slow(text: str) -> None:
            self._update(save, is_slow=True)
            self._reporter.trouble(f"saving commit {save.commit} in {self._where} is held up: {text}", "slow")

        assert save.contents
        waiting = {"is_cancelled": is_cancelled, "on_trouble": on_slow}
        folders: list[Folder] = []
        self.ranks.each(lambda: folders.append(self._open_folder(**waiting)))
        checkpoint = folders[0].write(save.contents, self.ranks)
        self._on_published(checkpoint)
        self._update(save, is_in_use=False, is_published=True)
        if self.ranks.rank == 0:
            try:
                folders[0].prune(checkpoint)
            except OSError as error:
                if error.errno != errno.ECANCELED:
                    text = f"cannot remove old checkpoints from {self._where}: {error.strerror}"
                    self._reporter.trouble(f"{text}; the next save tries again", "prune")

    def _tries_again(self, save: Save, error: OSError, pause: float, give_up: float | None) -> bool:
        """Reports a failure, waits, and agrees with the other ranks on whether to go on."""
        plan = (
            f"the state is kept, and tried again for up to {self._timeout:g} s" if give_up else "trying again"
        )
        if give_up is None or time.monotonic() < give_up:
            text = f"cannot save commit {save.commit} in {self._where}: {error.strerror}; {plan}"
            self._reporter.trouble(text, (error.errno, bool(give_up)), on_all_ranks=True)

        def is_dropped() -> bool:
            return self._is_closed or save.is_cancelled or save.is_superseded

        with self._changed:
            is_late = give_up is not None and time.monotonic() >= give_up
            if give_up is not None:
                self._changed.wait_for(is_dropped, max(0.0, min(pause, give_up - time.monotonic())))
            else:
                self._changed.wait_for(lambda: is_dropped() or save.is_required, pause)
            save.is_in_use = not (is_late or is_dropped())
        votes = self.ranks.gather((save.is_in_use, is_late))
        if any(late for _, late in votes):
            save.failure = error
        return all(goes_on for goes_on, _ in votes)

    @property
    def _where(self) -> str:
        return self._reporter.saves.folder

    def _update(self, save: Save, **fields: bool) -> None:
        with self._changed:
            vars(save).update(fields)
            self._changed.notify_all()
