"""Reads an event log of any format, also one that a crash has cut."""

import codecs
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene.diagnosis import events, member_changes
from reconvene.diagnosis.event_log import MAX_SIZE
from reconvene.diagnosis.events import VERSION, AnyEvent, Log
from reconvene.errors import UsageError

MAX_READ = 8 * MAX_SIZE
PIECE = 1024 * 1024
GLANCE = 128 * 1024  # So much of each end tells whose log it is, and when it ends.
LAST_LINES = 20  # A few saves and notes may follow the end.

_decode = msgspec.json.Decoder(AnyEvent).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Versioned(msgspec.Struct):
    """The one field that the header of every format has."""

    version: int


class StoredLog(NamedTuple):
    """A log's events, as the present format has them."""

    header: Log
    events: list[AnyEvent]
    unreadable: int = 0
    """How many of its lines could not be read."""


class LogFile(NamedTuple):
    """What a log's two ends say."""

    path: Path
    header: Log
    ended: float
    """The time of its last event, in seconds since 1970."""
    size: int
    end: events.End | None


def read(path: Path) -> StoredLog:
    """Reads a whole log. Raises UsageError."""
    try:
        with path.open("rb") as file:
            data = b"".join(itertools.islice(iter(lambda: file.read(PIECE), b""), MAX_READ // PIECE + 1))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_READ:
        raise UsageError(f"{path} is over {MAX_READ // 2**20} MiB, which no event log is")
    lines = _lines(data)
    header, found = _header(path, lines), [_event(line) for line in lines[1:]]
    logged = list(member_changes.in_full(filter(None, found)))
    if header.version < 2:
        logged = list(_from_format_1(header, logged))
        if header.dropped:  # It has no sums of what is gone, so its period begins with what is left.
            first = next((event.at for event in logged if isinstance(event, events.Generation)), 0.0)
            header, logged = replace(header, began=header.began + first), events.shifted(logged, -first)
    return StoredLog(header, logged, found.count(None))


def glance(path: Path) -> LogFile:
    """Reads only the two ends of a log, as a folder may hold gigabytes of them. Raises UsageError."""
    try:
        with path.open("rb") as file:
            header = _header(path, _lines(file.read(GLANCE)))
            file.seek(max(0, (size := file.seek(0, os.SEEK_END)) - GLANCE))
            last = [header, *filter(None, map(_event, _lines(file.read(GLANCE))[-LAST_LINES:]))]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    end = next((event for event in last if isinstance(event, events.End)), None)
    return LogFile(path, header, header.began + max(event.at for event in last), size, end)


def _lines(data: bytes) -> list[bytes]:
    return [line for line in data.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]


def _header(path: Path, lines: list[bytes]) -> Log:
    if lines and (version := _version(lines[0])) > VERSION:
        raise UsageError(f"{path} has format {version}, and this reconvene reads up to {VERSION}")
    if not (lines and isinstance(header := _event(lines[0]), Log)):
        raise UsageError(f"{path} is not an event log: its first line is no header in UTF-8")
    return header


def _version(line: bytes) -> int:
    """Returns a header's version, or 0. That of a later format may have no other field that we know."""
    with log.suppress(*_UNREADABLE):
        return msgspec.json.decode(line, type=_Versioned).version
    return 0


def _event(line: bytes) -> AnyEvent | None:
    with log.suppress(*_UNREADABLE):
        event: AnyEvent = _decode(line)
        return event
    return None


def _from_format_1(header: Log, logged: list[AnyEvent]) -> Iterator[AnyEvent]:
    """Adds the progress that format 1 implies: from `working` on, until an event says since when it idles."""
    is_working = is_stalled = is_paused = False
    for event in logged:
        match event:
            case events.Generation(nodes=nodes):
                if not (
                    is_paused or any((each.host, each.pid) == (header.host, header.pid) for each in nodes)
                ):
                    event = replace(event, is_late=True)
                is_working = is_stalled = is_paused = False
            case events.Working():
                is_working = True
            case events.Pause(at, idle=idle) | events.Stall(at, idle=idle) | events.End(at, idle=idle):
                if is_working and not is_stalled:
                    yield events.Alive(at, idle)
                is_stalled = isinstance(event, events.Stall)
                is_working, is_paused = is_working and is_stalled, not is_stalled
            case events.StallEnded():
                is_stalled = False
        if isinstance(event, events.End) and event.reason and not event.status:
            event = replace(event, job="goes_on")  # Only a node that left early gave a reason for success.
        yield event
    if is_working and not is_stalled:
        yield events.Alive(max(event.at for event in logged), 0.0)
