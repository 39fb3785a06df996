"""Writes event logs within a size limit, finds them, and reads one that a crash has cut."""

import codecs
import itertools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene.diagnosis.events import VERSION, Alive, AnyEvent, Log, Saved
from reconvene.errors import UsageError

MAX_SIZE = 8 * 1024 * 1024
MAX_READ = 8 * MAX_SIZE
PIECE = 1024 * 1024
MAX_KEPT = 100
NAME = "events.jsonl"

_decode = msgspec.json.Decoder(AnyEvent).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Versioned(msgspec.Struct):
    """The one field that the header of every format has."""

    version: int


def state_directory() -> Path:
    """Returns the folder with this user's latest logs, or links to them."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "reconvene")


def recent_logs() -> list[Path]:
    """Returns the logs in that folder. The one that was last written to comes last."""
    times = {}
    for path in state_directory().glob("*.jsonl"):
        with log.suppress(OSError):
            times[path] = (path.stat() if path.exists() else path.lstat()).st_mtime
    return sorted(times, key=times.__getitem__)


class EventLog:
    """A job's events, in memory and after `write_to` on disk. A thread writes, as a file system may hang."""

    def __init__(self, header: Log, on_error: Callable[[str], None]) -> None:
        self.header = header
        self.events: list[AnyEvent] = []
        self.path: Path | None = None
        self._on_error = on_error
        self._size = 0
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="reconvene-events", daemon=True)
        self._reports_error = False

    def write_to(self, folder: str | None, name: str) -> None:
        """Begins to write in the user's folder, or without one under this name in the state directory."""
        self._reports_error = bool(folder)  # Many containers have no home to write to.
        self.path = Path(folder, NAME) if folder else state_directory() / name
        if not folder:
            self._jobs.put(lambda: state_directory().mkdir(0o700, parents=True, exist_ok=True))
        self._rewrite()
        self._jobs.put(lambda: self._link_and_prune(state_directory() / name))
        self._writer.start()

    def add(self, event: AnyEvent) -> None:
        """Appends an event."""
        self.events.append(event)
        self._size += len(line := _lines([event]))
        if self._size > MAX_SIZE:
            self._make_room()
        elif path := self.path:
            self._jobs.put(lambda: _put(path, line, os.O_APPEND))

    def close(self, deadline: float) -> None:
        """Waits up to so many seconds for the writing to end."""
        if self.path:
            self._jobs.put(None)
            self._writer.join(deadline)

    def _make_room(self) -> None:
        """Halves the log. It drops `Alive` events and all but the last save first, and then the oldest."""
        kept: list[AnyEvent] = []
        last_save = next((event for event in reversed(self.events) if isinstance(event, Saved)), None)
        older = (
            each for each in self.events[:-1] if each is last_save or not isinstance(each, Alive | Saved)
        )
        worth_keeping = [*older, self.events[-1]]
        self._size = 0
        for event in reversed(worth_keeping):
            if self._size > MAX_SIZE // 2:
                break
            self._size += len(_lines([event]))
            kept.append(event)
        self.header = replace(self.header, dropped=self.header.dropped + len(worth_keeping) - len(kept))
        self.events = kept[::-1]
        self._rewrite()

    def _rewrite(self) -> None:
        if path := self.path:
            data, draft = _lines([self.header, *self.events]), path.with_suffix(".draft")
            self._jobs.put(lambda: _put(draft, data, os.O_CREAT | os.O_TRUNC).replace(path))

    def _link_and_prune(self, place: Path) -> None:
        """Makes the log known in the state directory, and removes the oldest ones there."""
        with log.suppress(OSError):
            if self.path and place != self.path:
                place.parent.mkdir(0o700, parents=True, exist_ok=True)
                place.symlink_to(self.path)
            for old in recent_logs()[:-MAX_KEPT]:
                old.unlink(missing_ok=True)

    def _write(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except OSError as error:
                if self._reports_error:
                    text = f"cannot write to {self.path}: {error.strerror}; the job goes on without it"
                    self._on_error(text)
                self._reports_error = False


def read(path: Path) -> tuple[Log, list[AnyEvent], int]:
    """Returns a log's header, its events, and the number of unreadable lines. Raises UsageError."""
    try:
        with path.open("rb") as file:
            data = b"".join(itertools.islice(iter(lambda: file.read(PIECE), b""), MAX_READ // PIECE + 1))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_READ:
        raise UsageError(f"{path} is over {MAX_READ // 2**20} MiB, which no event log is")
    lines = [line for line in data.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]
    header, *events = [_event(line) for line in lines] or [None]
    if lines and (version := _version(lines[0])) > VERSION:
        raise UsageError(f"{path} has format {version}, and this reconvene reads up to {VERSION}")
    if not isinstance(header, Log):
        raise UsageError(f"{path} is not an event log: its first line is no header in UTF-8")
    return header, [event for event in events if event], events.count(None)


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


def _lines(events: Sequence[AnyEvent]) -> bytes:
    return msgspec.json.Encoder().encode_lines(events)


def _put(path: Path, data: bytes, flags: int) -> Path:
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "wb") as file:
        file.write(data)
    return path
