"""Writes to this process's own standard streams."""

import os
import sys

from reconvene import log

STDIN, STDOUT, STDERR = 0, 1, 2


def say(text: str) -> None:
    """Prints a line in one write, whatever the script has done to `sys.stderr`."""
    with log.suppress(OSError):  # A closed terminal or a full disk must not stop a save.
        os.write(STDERR, f"reconvene: {text}\n".encode(errors="backslashreplace"))


def flush() -> None:
    """Flushes Python's standard streams, whatever the script has done to them."""
    for stream in (sys.stdout, sys.stderr):
        with log.suppress(AttributeError, OSError, ValueError):
            stream.flush()
