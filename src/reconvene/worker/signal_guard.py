"""Catches the signals that would kill a worker at once, so that its state can be saved first.

Python runs a handler only when the main thread returns from C, which a blocked collective never does. So the
signals go to a thread of ours, through the pipe that Python writes to as soon as one arrives.
"""

import contextlib
import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator

from reconvene import log
from reconvene.worker import threads

GUARDED = (signal.SIGTERM, signal.SIGHUP)
# Marks a signal for which our handler was called, if only by a handler of the script's.
_FROM_HANDLER = 0x80


class _Guard:
    """The process's one pipe, and the thread that reads it."""

    def __init__(self) -> None:
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        self._has_wakeup = False
        self._on_signal: Callable[[int], None] = die
        threads.start_thread("reconvene-signals", self._listen)
        os.register_at_fork(after_in_child=self._remove_in_child)

    def install(self, on_signal: Callable[[int], None]) -> None:
        """Takes the signals that have no handler, and the wakeup pipe unless the script has it."""
        self._on_signal = on_signal
        for signum in GUARDED:
            if signal.getsignal(signum) is signal.SIG_DFL:
                signal.signal(signum, self._handle)
                signal.siginterrupt(signum, False)
        if (theirs := signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
        self._has_wakeup = theirs == -1

    def remove(self) -> None:
        """Undoes `install`, but leaves in place whatever the script has installed meanwhile."""
        for signum in GUARDED:
            if signal.getsignal(signum) == self._handle:
                signal.signal(signum, signal.SIG_DFL)
        if self._has_wakeup and (theirs := signal.set_wakeup_fd(-1)) != self._write_end:
            signal.set_wakeup_fd(theirs)
        self._has_wakeup, self._on_signal = False, die

    def _remove_in_child(self) -> None:
        self.remove()
        _guard.cache_clear()

    def _handle(self, signum: int, _: object) -> None:
        """Passes the signal on as well, in case the script has the wakeup pipe."""
        with log.suppress(BlockingIOError):
            os.write(self._write_end, bytes([signum | _FROM_HANDLER]))

    def _listen(self) -> None:
        while True:
            (byte,) = os.read(self._read_end, 1)
            signum = byte & ~_FROM_HANDLER
            ours = (self._handle, signal.SIG_DFL)  # The guard may have been removed since the signal came.
            if signum in GUARDED and (byte & _FROM_HANDLER or signal.getsignal(signum) in ours):
                self._on_signal(signum)


_guard = functools.cache(_Guard)


@contextlib.contextmanager
def guarded(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Calls `on_signal` in another thread, for those of the signals that the script does not handle."""
    if threading.current_thread() is not threading.main_thread():  # Python lets no other set a handler.
        yield
        return
    guard = _guard()
    guard.install(on_signal)
    try:
        yield
    finally:
        guard.remove()


def die(signum: int) -> None:
    """Ends this process by the signal, as if it had never been caught. Any thread may call it."""
    ctypes.CDLL(None).signal(signum, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
    signal.raise_signal(signum)
    os._exit(128 + signum)  # The first process of a container is immune to its own signals.
