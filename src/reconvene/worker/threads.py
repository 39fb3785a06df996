"""Starts reconvene's own threads in a worker."""

import signal
import threading
from collections.abc import Callable

from reconvene._compat import cpython

_BLOCKED = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS}


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Starts a daemon thread that takes no signals, as those must wake the thread that runs their handler."""

    def run() -> None:
        cpython.block_signals(_BLOCKED)
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
