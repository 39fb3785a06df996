"""Turns a stop signal into an exception, at a moment when Dask can take one.

Raised as a lock is taken or given back, it leaves the lock held, and the event loop waits for that for ever.
Raised in a callback of the collector or of a fork, it is lost.
"""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from tornado.ioloop import IOLoop

from reconvene.errors import signal_status

PAUSE = 0.01
MAX_TRIES = 200
_IN_FORK_HOOKS = {"logging", "signal", "enum"}
_WITH_LOCKS = {"threading", "distributed", "tornado", "asyncio", "reconvene"}
_UNSAFE_PACKAGES = {*_IN_FORK_HOOKS, *_WITH_LOCKS, weakref.__name__, weakref.WeakSet.__module__}
_DEFAULTS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}


class _Handler:
    """A signal handler that raises its exception, or tries again shortly if the frame is unsafe for that."""

    def __init__(self, loop: IOLoop) -> None:
        self._loop = loop
        self.deferred = 0
        """The signal that is still to be raised."""
        self._tries = 0
        self._place: tuple[FrameType, int] | None = None

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _UNSAFE_PACKAGES:
            earlier, self._place = self._place, (frame, frame.f_lasti)
            # Twice in one place is a wait, which is safe to end.
            if self._place != earlier and self._tries < MAX_TRIES:
                self.deferred, self._tries = signum, self._tries + 1
                self._loop.add_callback(self._loop.call_later, PAUSE, self._try_again)
                return
        self.raise_for(signum)

    def raise_for(self, signum: int) -> NoReturn:
        """Raises the exception that stands for this signal."""
        self.deferred, self._tries, self._place = 0, 0, None
        raise KeyboardInterrupt if signum == signal.SIGINT else SystemExit(signal_status(signum))

    def _try_again(self) -> None:
        if (signum := self.deferred) and (main := threading.main_thread().ident):
            signal.pthread_kill(main, signum)


class _ForkHooks(threading.local):
    """Fork hooks that give a child the usual handlers back, as it has no loop to defer a signal to.

    Signals wait meanwhile, or Python would drop a SIGTERM that comes right after the fork.
    """

    def before(self) -> None:
        """Blocks the signals."""
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)

    def after(self) -> None:
        """Unblocks the signals."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def after_in_child(self) -> None:
        """Restores the usual handlers, and unblocks the signals."""
        for signum, usual in _DEFAULTS.items():
            if isinstance(signal.getsignal(signum), _Handler):
                signal.signal(signum, usual)
        self.after()


_forks = _ForkHooks()
os.register_at_fork(before=_forks.before, after_in_parent=_forks.after, after_in_child=_forks.after_in_child)


@contextlib.contextmanager
def stop_signals_as_exceptions(loop: IOLoop) -> Iterator[None]:
    """Has SIGTERM and SIGINT raise in the block, so that it ends in order. The script's own handlers stay."""
    handler = _Handler(loop)
    is_main = threading.current_thread() is threading.main_thread()
    ours = [signum for signum, usual in _DEFAULTS.items() if is_main and signal.getsignal(signum) is usual]
    for signum in ours:
        signal.signal(signum, handler)
    try:
        yield
    finally:
        deferred, handler.deferred = handler.deferred, 0
        for signum in ours:
            if signal.getsignal(signum) is handler:
                signal.signal(signum, _DEFAULTS[signum])
        if deferred:
            handler.raise_for(deferred)
