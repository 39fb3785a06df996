"""A file in memory in which a worker leaves heartbeats and tracebacks, for its agent to read.

The worker's side takes no thread and no lock, and uses only the standard library. Each part has its own
place in the file, and one writer.
"""

import faulthandler
import functools
import json
import os
import re
import struct
import sys
import time
import traceback
from typing import Any, NamedTuple

from reconvene import log
from reconvene._compat import cpython, linux
from reconvene.constants import Profile

STATUS_FILE_VARIABLE = "RECONVENE_SLATE"

HEARTBEATS, HEARTBEATS_AT = struct.Struct("Qdd"), 0
# The generation, the number of the script's State, and that State's last commit.
COMMIT, COMMIT_AT = struct.Struct("QQQ"), 40
ENDED_AT, PROFILE_AT, TRACE_AT, HANDLED_AT, CRASH_AT = 32, 64, 4096, 20 * 1024, 36 * 1024
MAX_PROFILE, MAX_TRACE, MAX_CRASH = TRACE_AT - PROFILE_AT, 16 * 1024, 8 * 1024


class Heartbeats(NamedTuple):
    """How many beats there were, and the monotonic times of a generation's first and of the latest."""

    beats: int
    first: float
    last: float


class StatusFile:
    """A worker's own status file, to write to."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._identity = os.fstat(descriptor)
        self._pid = os.getpid()
        self._beats = 0
        self._first = 0.0
        self._records_failures = False

    def beat(self, *, is_first: bool = False) -> None:
        """Counts a heartbeat, which may be the first of a generation."""
        now, self._beats = time.monotonic(), self._beats + 1
        if is_first or not self._first:
            self._first = now
        self.write(HEARTBEATS_AT, HEARTBEATS.pack(self._beats, self._first, now))

    def record_failures(self) -> None:
        """Has the exception or crash that ends the script written here, as a terminal would swallow it."""
        if self._records_failures:
            return
        self._records_failures = True
        if not faulthandler.is_enabled():
            os.lseek(self._descriptor, CRASH_AT, os.SEEK_SET)
            faulthandler.enable(self._descriptor, all_threads=False)
        # Before Python waits for threads, and before the script's exit handlers.
        with log.suppress(RuntimeError):  # Python is on its way out already.
            cpython.before_threads_are_joined(self._record_the_end)

    def write_traceback(self, offset: int, error: BaseException | None) -> None:
        """Writes the end of an exception's traceback at this place, or for None erases it."""
        with log.suppress(Exception):
            text = "" if error is None else "".join(traceback.format_exception(error))
            self.write(offset, text.encode(errors="backslashreplace")[-MAX_TRACE:].ljust(MAX_TRACE, b"\0"))

    def write(self, offset: int, data: bytes) -> None:
        """Writes at this place, unless the script has closed the file, and perhaps reused its number."""
        with log.suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._identity):
                os.pwrite(self._descriptor, data, offset)

    def _record_the_end(self) -> None:
        if os.getpid() != self._pid:
            return
        # Running more code would make Python forget to end an interrupted script by SIGINT.
        if isinstance(error := getattr(sys, "last_value", None), Exception):
            self.write_traceback(TRACE_AT, error)
        self.write(ENDED_AT, b"\1")


def own() -> StatusFile | None:
    """Returns this worker's status file, or None without an agent, or where its files cannot be opened."""
    return _open(os.environ.get(STATUS_FILE_VARIABLE, ""))


def record_handled_exception() -> None:
    """Records the exception, if any, with which a script enters one of torch's clean-up calls.

    In `finally`, `destroy_process_group` fails the peers and `barrier` hangs them, before Python shows why.
    """
    if isinstance(error := sys.exception(), Exception) and (file := own()):
        file.write_traceback(HANDLED_AT, error)


def clear_handled_exception() -> None:
    """Takes back what `record_handled_exception` has written, once the call has returned."""
    if isinstance(sys.exception(), Exception) and (file := own()):
        file.write_traceback(HANDLED_AT, None)


@functools.cache
def _open(variable: str) -> StatusFile | None:
    with log.suppress(OSError):
        return StatusFile(linux.open_held(variable, os.O_WRONLY))
    return None


class StatusReader:
    """Makes one worker's status file, and reads it. It stays blank if the file cannot be made."""

    def __init__(self) -> None:
        self.variable = ""
        self._descriptor: int | None = None
        with log.suppress(OSError):
            name = f"reconvene-{os.urandom(8).hex()}"
            self._descriptor = linux.memory_file(name)
            self.variable = linux.held_path(self._descriptor, name)

    @property
    def heartbeats(self) -> Heartbeats:
        """The worker's heartbeats so far."""
        return Heartbeats(*self._unpack(HEARTBEATS, HEARTBEATS_AT))

    @property
    def commit(self) -> tuple[int, int, int]:
        """The generation, the number of the State and the last commit, or zeros."""
        return self._unpack(COMMIT, COMMIT_AT)

    @property
    def has_ended(self) -> bool:
        """Whether the script has ended, and Python is on its way out."""
        return self._read(ENDED_AT, 1) == b"\1"

    @property
    def profile(self) -> Profile:
        """Where the worker has lately spent its time, or nothing if that is unwritten or half written."""
        with log.suppress(ValueError, RecursionError):
            found = json.loads(self._text(PROFILE_AT, MAX_PROFILE) or "{}")
            if isinstance(found, dict) and all(type(percent) is int for percent in found.values()):
                return found
        return {}

    @property
    def trace(self) -> str:
        """The traceback of the exception that has ended the script."""
        return self._text(TRACE_AT, MAX_TRACE)

    @property
    def handled_exception(self) -> str:
        """The exception that the worker was handling when it left its peers, or began to wait for them."""
        return self._text(HANDLED_AT, MAX_TRACE)

    @property
    def crash(self) -> str:
        """What `faulthandler` wrote, if that has a frame, without its list of modules."""
        dump = self._text(CRASH_AT, MAX_CRASH).partition("\nExtension modules")[0]
        return re.sub(r"\n+", "\n", dump).strip() if '  File "' in dump else ""

    def close(self) -> None:
        """Closes the file, which then reads as blank."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _unpack(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        return layout.unpack(self._read(offset, layout.size).ljust(layout.size, b"\0"))

    def _text(self, offset: int, size: int) -> str:
        return self._read(offset, size).rstrip(b"\0").decode(errors="replace").rstrip()

    def _read(self, offset: int, size: int) -> bytes:
        return b"" if self._descriptor is None else os.pread(self._descriptor, size, offset)
