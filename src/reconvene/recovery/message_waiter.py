"""Waits for Gloo's sends and receives in a thread that can be left behind.

Gloo loses an operation whose peer dies in the middle of the message. During a long transfer that is the usual
case, and every healthy worker that waited for such an operation itself would have to be killed.
"""

import inspect
import queue
import threading
from collections.abc import Callable, Iterable

import torch.distributed as dist

from reconvene import log
from reconvene.worker import threads

CHECK_EVERY = 0.01


class MessageWaiter:
    """Waits for one operation at a time. Its thread starts with the first."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._works: queue.SimpleQueue[dist.Work | None] = queue.SimpleQueue()
        self._ended = threading.Semaphore(0)
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None

    def wait(self, work: dist.Work) -> None:
        """Waits within the group's timeout, or until `check` raises. After an error it can only be closed."""
        self._hand_over(work)
        while not self._ended.acquire(timeout=CHECK_EVERY):
            self._check()
        if self._error:
            raise self._error

    def close(self, unfinished: Iterable[dist.Work]) -> None:
        """Lets these operations end unwatched. Dropping one would stop Gloo's reading, and block a peer."""
        for work in unfinished:
            self._hand_over(work)
        self._works.put(None)

    def _hand_over(self, work: dist.Work) -> None:
        self._thread = self._thread or threads.start_thread("reconvene-transfer", self._work)
        self._works.put(work)

    def _work(self) -> None:
        # With the frame that `waits` adds, a thread that is left behind would make its worker seem stuck.
        wait = inspect.unwrap(dist.Work.wait)
        while (work := self._works.get()) is not None:  # `close` follows in any case.
            try:
                wait(work)
            except Exception as error:
                log.swallowed(error)
                self._error = error.with_traceback(None)
            del work
            self._ended.release()
