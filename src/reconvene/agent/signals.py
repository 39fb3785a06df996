"""Installs the handlers for the signals that an agent or an ssh driver gets."""

import asyncio
import functools
import signal
import time
from collections.abc import Callable, Collection

FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
# Wrappers such as make pass on the Ctrl-C that we also got from the terminal. That is not a second one.
ECHO = 0.2


def handle_signals(
    terminal: Collection[signal.Signals],
    *,
    stop: Callable[[int], None],
    hurry: Callable[[], None],
    forward: Callable[[int], None],
    checkpoint: Callable[[int], None],
    checkpoint_signal: signal.Signals | None,
) -> None:
    """Calls `stop` for the terminal signals, `hurry` at a second Ctrl-C, and `forward` for USR1 and USR2."""
    loop = asyncio.get_running_loop()
    first_interrupt: float | None = None

    def on_terminal(signum: int) -> None:
        nonlocal first_interrupt
        if signum == signal.SIGINT:
            first_interrupt = first_interrupt or time.monotonic()
            if time.monotonic() - first_interrupt > ECHO:
                hurry()
        stop(signum)

    for signum in FORWARDED:
        loop.add_signal_handler(signum, functools.partial(forward, signum))
    for signum in terminal:
        under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) is signal.SIG_IGN
        if not under_nohup:
            loop.add_signal_handler(signum, functools.partial(on_terminal, signum))
    if checkpoint_signal:
        loop.add_signal_handler(checkpoint_signal, checkpoint, checkpoint_signal)
