"""Restores the terminal, which a worker that is killed at a debugger's prompt leaves without echo."""

import contextlib
import os
import termios
from collections.abc import Iterator

from reconvene import log
from reconvene.console import STDOUT


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    """Puts the terminal's settings back after the block, if this process is in the foreground."""
    settings = termios.tcgetattr(STDOUT) if _in_foreground() else None
    try:
        yield
    finally:
        if settings and _in_foreground():
            with log.suppress(termios.error):
                termios.tcsetattr(STDOUT, termios.TCSANOW, settings)


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(STDOUT) == os.getpgrp()
    except OSError as error:
        log.swallowed(error)
        return False
