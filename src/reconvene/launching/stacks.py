"""Ranks' stacks as `faulthandler` writes them, which needs no GIL, with their source lines put back.

The agent reads stacks with py-spy (`diagnosis.stack_dump`), since its workers may be any program and have to
live on. A rank runs our code and is about to end, so it can write its own. That also shows where a rank has
crashed, has all of its threads, and works where `ptrace` is forbidden. The source lines come from the caller,
which also has those of a notebook's cells.
"""

import itertools
import os
import re
import signal
import textwrap
import traceback
import types
from typing import BinaryIO

from reconvene.launching import faults
from reconvene.worker import client

# Nothing else uses this signal, and it ends the process after the dump.
SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)
MAX_DUMP = 1024 * 1024

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = tuple(os.path.join(_PACKAGE, name, "") for name in ("launching", "testing"))
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def from_the_users_frame(entry: types.TracebackType | None) -> types.TracebackType | None:
    """Returns a traceback without the frames of ours at its start."""
    while entry and entry.tb_frame.f_code.co_filename.startswith(_OURS):
        entry = entry.tb_next
    return entry


def read(file: BinaryIO) -> str:
    """Returns the stacks in a dump: the main thread's first, and each with its most recent call last."""
    dump = os.pread(file.fileno(), MAX_DUMP, 0).decode(errors="replace")
    threads = [_frames(text) for text in reversed(_THREAD.split(dump)[1:])]
    text = "".join(traceback.format_list(threads[0])) if threads else ""
    for frames in threads[1:]:
        if frames and not any(frame.filename == client.__file__ for frame in frames):
            stack = "".join(traceback.format_list(frames))
            text += f"  and in another thread:\n{textwrap.indent(stack, '  ')}"
    return text.rstrip()


def _frames(text: str) -> list[traceback.FrameSummary]:
    frames = (
        traceback.FrameSummary(_unescape(file), int(line), _unescape(name))
        for file, line, name in reversed(_FRAME.findall(text))
    )
    before_a_fault = itertools.takewhile(lambda frame: frame.filename != faults.__file__, frames)
    return [frame for frame in before_a_fault if not frame.filename.startswith(_OURS)]


def _unescape(text: str) -> str:
    return re.sub(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", lambda code: chr(int(code[1][1:], 16)), text)
