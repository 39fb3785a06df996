"""Our threads in a worker."""

import signal
import threading
from collections.abc import Callable

from reconvene._compat import cpython

_BLOCKED = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS}


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """It takes no signals, as a handler must run in the thread that the signal wakes: the user's."""

    def run() -> None:
        cpython.block_signals(_BLOCKED)
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
