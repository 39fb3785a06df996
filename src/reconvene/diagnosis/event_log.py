"""Writes event logs within a size limit, and finds them."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene.diagnosis import member_changes
from reconvene.diagnosis.account import Account
from reconvene.diagnosis.events import AnyEvent, Log, Summary

MAX_SIZE = 8 * 1024 * 1024
MAX_KEPT = 100
MARKS = 128  # A full log can be cut at so many places.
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


class _Mark(NamedTuple):
    """A place to cut a log at. To sum the events only then would take seconds in a large job."""

    events: int
    size: int
    digest: list[AnyEvent]


class EventLog:
    """A job's events, in memory and after `write_to` on disk. A thread writes, as a file system may hang."""

    def __init__(self, header: Log, on_error: Callable[[str], None]) -> None:
        self.header = header
        self.account = Account()
        self.rewrites = 0
        """How often earlier events have changed."""
        self.path: Path | None = None
        self._began = time.monotonic()
        self._events: list[AnyEvent] = []
        self._size = 0
        self._marks = [_Mark(0, 0, [])]
        self._shortener = member_changes.Shortener()
        self._on_error = on_error
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="reconvene-events", daemon=True)
        self._reports_error = False

    @property
    def events(self) -> list[AnyEvent]:
        """Returns the events as they are written, in which a generation may list only its new nodes."""
        return self._events.copy()

    def latest(self, size: int) -> tuple[int, list[AnyEvent]]:
        """Returns how many events are left out, and their digest with up to so many bytes of the rest."""
        mark = self._mark_before(size)
        return self.header.dropped + mark.events, [*mark.digest, *self._events[mark.events :]]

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
        if self._size > MAX_SIZE:
            self._make_room()
        elif path := self.path:
            self._jobs.put(lambda: _put(path, line, os.O_APPEND))

    def replace(self, header: Log, events: Iterable[AnyEvent], *, earlier: float = 0.0) -> None:
        """Replaces all that the log holds, with events that count from so many seconds before its start."""
        self.header, self._began = replace(header, began=header.began - earlier), self._began - earlier
        self.account, self._shortener = Account(), member_changes.Shortener()
        self._events, self._size, self._marks = [], 0, [_Mark(0, 0, [])]
        self.rewrites += 1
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
        self._size += len(line := _lines([short]))
        if self._size >= self._marks[-1].size + MAX_SIZE // MARKS:
            self._marks.append(_Mark(len(self._events), self._size, self.account.digest()))
        return line

    def _mark_before(self, size: int) -> _Mark:
        return next((each for each in self._marks if each.size >= self._size - size), self._marks[-1])

    def _make_room(self) -> None:
        """Replaces the older half of the log by its digest."""
        cut = self._mark_before(MAX_SIZE // 2)
        dropped, self._events = self.latest(MAX_SIZE // 2)
        fewer, smaller = cut.events - len(cut.digest), cut.size - len(_lines(cut.digest))
        later = (each for each in self._marks if each.events > cut.events)
        self._marks = [
            _Mark(0, 0, []),
            *(_Mark(events - fewer, size - smaller, rest) for events, size, rest in later),
        ]
        self.header, self._size = replace(self.header, dropped=dropped), self._size - smaller
        self.rewrites += 1
        if isinstance(summary := cut.digest[0], Summary):
            self.account.forget(summary)
        self._rewrite()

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
                    text = f"cannot write to {self.path}: {error.strerror}; the job continues without it"
                    self._on_error(text)
                self._reports_error = False


def _lines(events: Sequence[AnyEvent]) -> bytes:
    return msgspec.json.Encoder().encode_lines(events)


def _put(path: Path, data: bytes, flags: int) -> Path:
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "wb") as file:
        file.write(data)
    return path
