"""A file in memory in which a worker leaves heartbeats, collectives and tracebacks, for its agent to read.

The worker's side takes no thread and no lock, and uses only the standard library. Each part has its own
place in the file, and one writer.
"""

import faulthandler
import functools
import itertools
import json
import mmap
import os
import re
import struct
import sys
import time
from typing import Any, NamedTuple

from reconvene import log
from reconvene._compat import cpython, linux, tracebacks
from reconvene.console import STDERR, STDOUT
from reconvene.constants import DESTRUCTION, Profile
from reconvene.ipc import caught_exceptions, terminal_copy
from reconvene.text import traceback_within

STATUS_FILE_VARIABLE = "RECONVENE_SLATE"

HEARTBEATS, HEARTBEATS_AT = struct.Struct("Qdd"), 0
# The generation, the number of the script's State, and that State's last commit.
COMMIT, COMMIT_AT = struct.Struct("QQQ"), 40
WORK, WORK_AT = struct.Struct("QdddqqQddd"), 64
ENDED_AT, PROFILE_AT = 32, 192
NO_STEP = -1
TRACE_AT, HANDLED_AT, CAUGHT_AT = 4 * 1024, 20 * 1024, 36 * 1024
# Before each of those three tracebacks: the worker's progress then, the time, and whether an exit followed.
OCCASION = struct.Struct("Qd?")
MAX_PROFILE, MAX_TRACE, MAX_CRASH = TRACE_AT - PROFILE_AT, 16 * 1024 - OCCASION.size, 8 * 1024
# The rest is written often, and so through a mapping.
TAIL_AT, MAX_TAIL = {STDOUT: 52 * 1024, STDERR: 60 * 1024}, 8 * 1024
# A ring. Each entry has its serial number at both ends, so that one which is half written shows.
COLLECTIVE, COLLECTIVES_AT, MAX_COLLECTIVES = struct.Struct("Qq360sQ"), 68 * 1024, 128
CRASH_AT = COLLECTIVES_AT + MAX_COLLECTIVES * COLLECTIVE.size  # It is last, as faulthandler has no limit.

# After more collectives and heartbeats than a clean-up makes, the script has got over an exception.
CLEAN_UP_STEPS = 4
# The same holds so many seconds after an exception that was only logged.
CLEAN_UP_TIME = 60.0


class Heartbeats(NamedTuple):
    """How many beats there were, and the monotonic times of a generation's first and of the latest."""

    beats: int
    first: float
    last: float


class WorkDone(NamedTuple):
    """A worker's progress in one generation. `membership.progress.RankProgress` explains the fields."""

    beats: int = 0
    first: float = 0.0
    last: float = 0.0
    stepped: float = 0.0
    first_step: int = NO_STEP
    step: int = NO_STEP
    training: int = 0
    saving: float = 0.0
    saving_after: float = 0.0
    save_began: float = 0.0


class Caught(NamedTuple):
    """An exception that the script has caught, and has not got over."""

    traceback: str = ""
    led_to_exit: bool = False
    """Whether its handler has called `sys.exit`, and has not only logged it."""


class StatusFile:
    """A worker's own status file, to write to."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._identity = os.fstat(descriptor)
        self._pid = os.getpid()
        self._beats = 0
        self._first = 0.0
        self._records_failures = False
        self._mapping: mmap.mmap | None = None
        self._serials = itertools.count(1)
        self._serial = 0

    def beat(self, *, is_first: bool = False) -> None:
        """Counts a heartbeat, which may be the first of a generation."""
        now, self._beats = time.monotonic(), self._beats + 1
        if is_first or not self._first:
            self._first = now
        self.write(HEARTBEATS_AT, HEARTBEATS.pack(self._beats, self._first, now))

    def note_work(self, work: WorkDone) -> None:
        """Writes the progress, unless this is a fork, whose count of it has stood still."""
        if os.getpid() == self._pid:
            self.write(WORK_AT, WORK.pack(*work))

    def record_failures(self) -> None:
        """Has what ends the script written here: an exception, even a caught one, a crash, its last lines."""
        if self._records_failures:
            return
        self._records_failures = True
        if not faulthandler.is_enabled():
            os.lseek(self._descriptor, CRASH_AT, os.SEEK_SET)
            faulthandler.enable(self._descriptor, all_threads=False)
        caught_exceptions.watch(
            on_exit=lambda error: self.write_traceback(CAUGHT_AT, error, is_final=True),
            on_shown=lambda error: self.write_traceback(CAUGHT_AT, error),
        )
        if (os.isatty(STDOUT) or os.isatty(STDERR)) and self._map():
            terminal_copy.watch(self._note_output)
        # Before Python waits for threads, and before the script's exit handlers.
        with log.suppress(RuntimeError):  # Python is on its way out already.
            cpython.before_threads_are_joined(self._record_the_end)

    def write_traceback(self, offset: int, error: BaseException | None, *, is_final: bool = False) -> None:
        """Writes an exception's traceback at this place, or for None erases it, unless this is a fork."""
        if os.getpid() != self._pid:
            return
        with log.suppress(Exception):
            text = "" if error is None else traceback_within(MAX_TRACE, tracebacks.formatted(error))
            occasion = OCCASION.pack(self._serial + self._beats, time.monotonic(), is_final)
            self.write(offset, occasion + text.encode().ljust(MAX_TRACE, b"\0"))

    def forget_collectives(self) -> bool:
        """Erases what belongs to the script's former groups. Tells whether this process can note new ones."""
        if os.getpid() != self._pid or not (mapping := self._map()):
            return False
        mapping[COLLECTIVES_AT:CRASH_AT] = bytes(CRASH_AT - COLLECTIVES_AT)
        for offset in (HANDLED_AT, CAUGHT_AT):
            self.write_traceback(offset, None)
        return True

    def note_collective(self, number: int, text: bytes) -> None:
        """Adds a collective in the place of the oldest, once `forget_collectives` has allowed that."""
        assert self._mapping
        self._serial = serial = next(self._serials)
        offset = COLLECTIVES_AT + serial % MAX_COLLECTIVES * COLLECTIVE.size
        COLLECTIVE.pack_into(self._mapping, offset, serial, number, text, serial)

    def write(self, offset: int, data: bytes) -> None:
        """Writes at this place, unless the script has closed the file, and perhaps reused its number."""
        with log.suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._identity):
                os.pwrite(self._descriptor, data, offset)

    def _map(self) -> mmap.mmap | None:
        with log.suppress(OSError):
            if self._mapping is None and os.path.samestat(os.fstat(self._descriptor), self._identity):
                # A page that the kernel could not provide later would be a SIGBUS.
                blank = bytes(CRASH_AT - TAIL_AT[STDOUT])
                if os.pwrite(self._descriptor, blank, TAIL_AT[STDOUT]) == len(blank):
                    self._mapping = mmap.mmap(self._descriptor, CRASH_AT)
        return self._mapping

    def _note_output(self, descriptor: int, data: bytes) -> None:
        assert self._mapping
        place = slice(TAIL_AT[descriptor], TAIL_AT[descriptor] + MAX_TAIL)
        self._mapping[place] = (self._mapping[place] + data[-MAX_TAIL:])[-MAX_TAIL:]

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
    if (error := caught_exceptions.handled()) and (file := own()):
        file.write_traceback(HANDLED_AT, error)


def record_unabsorbed_exception() -> None:
    """Does the same, unless the script is going to get over the exception, as after a miss in a cache."""
    if (error := caught_exceptions.handled()) and not caught_exceptions.is_being_absorbed(error):
        record_handled_exception()


def clear_handled_exception() -> None:
    """Takes back what `record_handled_exception` has written, once the call has returned."""
    if caught_exceptions.handled() and (file := own()):
        file.write_traceback(HANDLED_AT, None)


@functools.cache
def _open(variable: str) -> StatusFile | None:
    with log.suppress(OSError):
        return StatusFile(linux.open_held(variable, os.O_RDWR))
    return None


class StatusReader:
    """Makes one worker's status file, and reads it. It stays blank if the file cannot be made."""

    def __init__(self, variable: str | None = None) -> None:
        """Makes a new file, or opens the one that another reader's `variable` names."""
        self.variable = variable or ""
        self._descriptor: int | None = None
        with log.suppress(OSError):
            if variable is not None:
                self._descriptor = linux.open_held(variable, os.O_RDONLY)
                return
            name = f"reconvene-{os.urandom(8).hex()}"
            self._descriptor = linux.memory_file(name)
            self.variable = linux.held_path(self._descriptor, name)

    @property
    def heartbeats(self) -> Heartbeats:
        """The worker's heartbeats so far."""
        return Heartbeats(*self._unpack(HEARTBEATS, HEARTBEATS_AT))

    @property
    def work(self) -> WorkDone:
        """The worker's progress in the last generation that it has trained in."""
        return WorkDone(*self._unpack(WORK, WORK_AT))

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
        return self._text(TRACE_AT + OCCASION.size, MAX_TRACE)

    @property
    def handled_exception(self) -> str:
        """The exception that the worker was handling when it left its peers, or began to wait for them."""
        return self._unless_got_over(HANDLED_AT)

    @property
    def caught(self) -> Caught:
        """The last exception that the script has logged or exited for, unless it has since gone on."""
        _, noted_at, led_to_exit = self._unpack(OCCASION, CAUGHT_AT)
        is_recent = led_to_exit or time.monotonic() - noted_at < CLEAN_UP_TIME
        return Caught(self._unless_got_over(CAUGHT_AT), led_to_exit) if is_recent else Caught()

    @property
    def parting_exception(self) -> str:
        """The traceback with which the worker is on its way out, even if it has caught that exception."""
        caught = self.caught
        is_leaving = self.has_ended or f"\t{DESTRUCTION}\t" in self.last_collective
        if caught.led_to_exit and caught.traceback:
            return self.trace or caught.traceback
        return self.trace or self.handled_exception or (caught.traceback if is_leaving else "")

    @property
    def collectives(self) -> list[tuple[int, str]]:
        """The number and the tab-separated fields of the worker's latest collectives, the oldest first."""
        return [(number, text.rstrip(b"\0").decode(errors="ignore")) for _, number, text, _ in self._ring()]

    @property
    def last_collective(self) -> str:
        """The tab-separated fields of the worker's latest collective, or nothing if it has made none."""
        return "".join(text for _, text in self.collectives[-1:])

    def terminal_output(self, descriptor: int) -> bytes:
        """Returns the end of what Python has written to this stream, if that is a terminal."""
        return self._read(TAIL_AT[descriptor], MAX_TAIL).lstrip(b"\0")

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

    def _ring(self) -> list[tuple[Any, ...]]:
        size = CRASH_AT - COLLECTIVES_AT
        entries = COLLECTIVE.iter_unpack(self._read(COLLECTIVES_AT, size).ljust(size, b"\0"))
        return sorted(entry for entry in entries if entry[0] and entry[0] == entry[-1])

    def _unless_got_over(self, offset: int) -> str:
        progress = max((entry[0] for entry in self._ring()), default=0) + self.heartbeats.beats
        has_gone_on = progress - self._unpack(OCCASION, offset)[0] > CLEAN_UP_STEPS
        return "" if has_gone_on else self._text(offset + OCCASION.size, MAX_TRACE)

    def _unpack(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        return layout.unpack(self._read(offset, layout.size).ljust(layout.size, b"\0"))

    def _text(self, offset: int, size: int) -> str:
        return self._read(offset, size).rstrip(b"\0").decode(errors="replace").rstrip()

    def _read(self, offset: int, size: int) -> bytes:
        return b"" if self._descriptor is None else os.pread(self._descriptor, size, offset)
