"""Writes event logs within a size limit, and finds them."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene.diagnosis import member_changes
from reconvene.diagnosis.account import Account
from reconvene.diagnosis.events import AnyEvent, Log

MAX_SIZE = 8 * 1024 * 1024
MAX_KEPT = 100
NAME = "events.jsonl"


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
        self.account = Account()
        self.size = 0
        """The bytes that the events take in the file."""
        self.rewrites = 0
        """How often earlier events have changed."""
        self.path: Path | None = None
        self._began = time.monotonic()
        self._events: list[AnyEvent] = []
        self._shortener = member_changes.Shortener()
        self._on_error = on_error
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="reconvene-events", daemon=True)
        self._reports_error = False

    @property
    def events(self) -> list[AnyEvent]:
        """Returns the events as they are written, in which a generation may list only its new nodes."""
        return self._events.copy()

    def at(self, moment: float | None = None) -> float:
        """Returns the log's time for a moment on the monotonic clock, by default for now."""
        return round(max(0.0, (moment or time.monotonic()) - self._began), 3)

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
        line = self._take(event)
        if self.size > MAX_SIZE:
            self._make_room()
        elif path := self.path:
            self._jobs.put(lambda: _put(path, line, os.O_APPEND))

    def replace(self, header: Log, events: Iterable[AnyEvent], *, earlier: float = 0.0) -> None:
        """Replaces all that the log holds, with events that count from so many seconds before its start."""
        self.header, self._began = replace(header, began=header.began - earlier), self._began - earlier
        self.account, self._shortener = Account(), member_changes.Shortener()
        self._events, self.size, self.rewrites = [], 0, self.rewrites + 1
        for event in events:
            self._take(event)
        self._rewrite()

    def close(self, deadline: float) -> None:
        """Waits up to so many seconds for the writing to end."""
        if self.path:
            self._jobs.put(None)
            self._writer.join(deadline)

    def _take(self, event: AnyEvent) -> bytes:
        self.account.add(event)
        self._events.append(short := self._shortener.shorten(event))
        self.size += len(line := _lines([short]))
        return line

    def _make_room(self) -> None:
        """Replaces the older half of the log by its sums."""
        older, size, dropped = Account(), 0, 0
        events = member_changes.in_full(self._events)
        for short, event in zip(self._events, events, strict=False):
            older.add(event)
            size, dropped = size + len(_lines([short])), dropped + 1
            if size > self.size - MAX_SIZE // 2:
                break
        self.replace(replace(self.header, dropped=self.header.dropped + dropped), [*older.digest(), *events])

    def _rewrite(self) -> None:
        if path := self.path:
            data, draft = _lines([self.header, *self._events]), path.with_suffix(".draft")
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


def _lines(events: Sequence[AnyEvent]) -> bytes:
    return msgspec.json.Encoder().encode_lines(events)


def _put(path: Path, data: bytes, flags: int) -> Path:
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "wb") as file:
        file.write(data)
    return path
