"""Our threads in a worker."""

import signal
import threading
from collections.abc import Callable


def start_deaf(name: str, work: Callable[[], None]) -> threading.Thread:
    """It takes no signals, as a handler must run in the thread that the signal wakes: the user's."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
