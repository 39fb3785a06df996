"""A process's own standard streams."""

import contextlib
import os
import sys

STDOUT, STDERR = 1, 2


def say(text: str) -> None:
    """In one write, and whatever the script has done to `sys.stderr`."""
    os.write(STDERR, f"reconvene: {text}\n".encode(errors="backslashreplace"))


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
