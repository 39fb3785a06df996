"""Copies what Python writes to a terminal, which the agent cannot read as it does a pipe.

The streams stay the same objects on the same descriptors, so colours, progress bars and prompts work.
"""

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from reconvene import log
from reconvene.console import STDERR, STDOUT


def watch(on_write: Callable[[int, bytes], None]) -> None:
    """Shows `on_write` the descriptor and the bytes of each write to a standard stream that is a terminal."""
    files = []
    for stream in (sys.__stdout__, sys.__stderr__):
        buffer = getattr(stream, "buffer", None)
        file = getattr(buffer, "raw", buffer)  # Under `python -u` there is no buffer in between.
        with log.suppress(ValueError):  # It is closed.
            if isinstance(file, io.FileIO) and file.fileno() in (STDOUT, STDERR) and os.isatty(file.fileno()):
                files.append(file)

    def copying(file: io.FileIO) -> Callable[[Any], int]:
        # Held here, as this may be called after Python has emptied the modules.
        real_write, descriptor, is_traced = file.write, file.fileno(), _tracing_test()

        def write(data: Any, /) -> int:
            written = real_write(data)
            if is_traced():  # A debugger has printed its prompt, and must not step from `print` into here.
                for each in files:
                    each.__dict__.pop("write", None)
            elif written and isinstance(data, bytes | bytearray | memoryview):
                on_write(descriptor, bytes(data)[:written])
            return written

        return write

    for file in files:
        file.__dict__["write"] = copying(file)


def _tracing_test() -> Callable[[], object]:
    """Returns a function that tells whether a debugger is at work."""
    gettrace, monitoring = sys.gettrace, getattr(sys, "monitoring", None)
    return lambda: gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))
