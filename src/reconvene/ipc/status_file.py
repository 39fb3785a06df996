"""A file in memory on which a worker leaves signs of life and its last words, for its agent to read.

The worker's side takes no thread and no lock, and uses only the standard library. Each part has its own
place in the file, and one writer.
"""

import faulthandler
import functools
import os
import struct
import sys
import time

from reconvene import log
from reconvene._compat import cpython

STATUS_FILE_VARIABLE = "RECONVENE_SLATE"

# How many beats there were, and the monotonic times of a generation's first and of the latest.
PULSE = struct.Struct("Qdd")
# The generation, the number of the script's State, and that State's last commit.
COMMIT, COMMIT_AT = struct.Struct("QQQ"), 40
ENDED_AT, PROFILE_AT, TRACE_AT, PENDING_AT, CRASH_AT = 32, 64, 4096, 20 * 1024, 36 * 1024
MAX_PROFILE, MAX_TRACE = TRACE_AT - PROFILE_AT, 16 * 1024


class StatusFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._identity = os.fstat(descriptor)
        self._pid = os.getpid()
        self._beats = 0
        self._first = 0.0
        self._is_equipped = False

    def beat(self, *, is_first: bool = False) -> None:
        now, self._beats = time.monotonic(), self._beats + 1
        self._first = now if is_first or not self._first else self._first
        self.write(0, PULSE.pack(self._beats, self._first, now))

    def equip(self) -> None:
        """To keep what the script dies of, which a terminal would swallow."""
        if self._is_equipped:
            return
        self._is_equipped = True
        if not faulthandler.is_enabled():
            os.lseek(self._descriptor, CRASH_AT, os.SEEK_SET)
            faulthandler.enable(self._descriptor, all_threads=False)
        # Before Python waits for threads, and before the script's exit handlers.
        with log.suppress(RuntimeError):  # Python is on its way out already.
            cpython.before_threads_are_joined(self._note_the_end)

    def note(self, offset: int, error: BaseException | None) -> None:
        with log.suppress(Exception):
            import traceback

            text = "" if error is None else "".join(traceback.format_exception(error))
            self.write(offset, text.encode(errors="backslashreplace")[-MAX_TRACE:].ljust(MAX_TRACE, b"\0"))

    def write(self, offset: int, data: bytes) -> None:
        with log.suppress(OSError):  # The script may have closed it, and even reused its number.
            if os.path.samestat(os.fstat(self._descriptor), self._identity):
                os.pwrite(self._descriptor, data, offset)

    def _note_the_end(self) -> None:
        if os.getpid() != self._pid:
            return
        # Running more code would make Python forget to end an interrupted script by SIGINT.
        if isinstance(error := getattr(sys, "last_value", None), Exception):
            self.note(TRACE_AT, error)
        self.write(ENDED_AT, b"\1")


def own() -> StatusFile | None:
    """None without an agent, or where its files cannot be opened."""
    return _opened(os.environ.get(STATUS_FILE_VARIABLE, ""))


@functools.cache
def _opened(variable: str) -> StatusFile | None:
    path, _, name = variable.partition(" ")
    with log.suppress(OSError):
        if name and name in os.readlink(path):  # In another namespace, that is some other process's file.
            return StatusFile(os.open(path, os.O_WRONLY))
    return None
