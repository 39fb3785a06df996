"""Our threads in a worker."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable

_BLOCKED = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS}


def start_deaf(name: str, work: Callable[[], None]) -> threading.Thread:
    """It takes no signals, as a handler must run in the thread that the signal wakes: the user's."""

    def run() -> None:
        # The public function makes an enum of each signal, which takes longer than most storage calls.
        _signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
