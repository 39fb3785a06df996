"""Splits the bytes of a worker's stdout or stderr into lines, for the console and files. None is decoded."""

import os
import select
import time
from collections.abc import Callable
from dataclasses import dataclass

from reconvene import log

# An unfinished line waits for its end, so that ranks do not mix within a line. A prompt or a
# progress bar shows once its writer pauses.
PAUSE = 0.1
MAX_HOLD = 2.0
MAX_LINE = 16 * 1024 * 1024
TAIL = 8 * 1024
# The tail has so much of each end of a long line.
LINE_END = 1024


class Sink:
    """A console or a file to write to. An error is reported once, and later writes are still tried."""

    def __init__(self, descriptor: int, name: str, on_error: Callable[["Sink", OSError], None]) -> None:
        self.name = name
        self.mid_line: object = None
        """Whoever has left the last line unfinished."""
        self._descriptor = descriptor
        self._on_error = on_error
        self._has_failed = False

    def write(self, data: bytes | bytearray) -> None:
        """Writes all of the data, for as long as that takes."""
        rest = memoryview(data)
        try:
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError as error:
                    log.swallowed(error)
                    writable = select.poll()
                    writable.register(self._descriptor, select.POLLOUT)
                    writable.poll()
        except OSError as error:
            self._failed(error)

    def write_lines(self, writer: object, data: bytes) -> None:
        """Writes the data, on a new line if another writer has left one unfinished."""
        if self.mid_line not in (None, writer):
            self.write(b"\n")
        self.write(data)
        self.mid_line = None if data.endswith((b"\n", b"\r")) else writer

    def close(self) -> None:
        """Closes the file."""
        try:
            os.close(self._descriptor)
        except OSError as error:  # NFS reports a full disk only now.
            self._failed(error)

    def _failed(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._on_error(self, error)


@dataclass(frozen=True)
class Filter:
    """A file that gets a copy of each line with one of these texts."""

    texts: tuple[bytes, ...]
    file: Sink


def _tail_of(data: bytes) -> bytes:
    """Returns the end of some output. A long line loses its middle, so that it does not displace the rest."""
    while len(data) > TAIL:
        start, end = data.rfind(b"\n", 0, -TAIL) + 1, data.find(b"\n", -TAIL)
        end = len(data) if end < 0 else end
        if end - start <= 2 * LINE_END:
            break
        data = data[max(start - TAIL, 0) : start + LINE_END - 3] + b"..." + data[end - LINE_END :]
    return data[-TAIL:]


class Stream:
    """One stream of one worker, on its way to a file, the console or both."""

    def __init__(
        self,
        *,
        file: Sink | None = None,
        console: Sink | None = None,
        prefix: bytes = b"",
        matching: Filter | None = None,
    ) -> None:
        self.tail = b""
        self.due: float | None = None
        """When to release the unfinished line."""
        self._file = file
        self._console = console
        self._prefix = prefix
        self._filter = matching
        self._held = bytearray()
        self._held_since = 0.0
        self._shown = bytearray()
        """The part of the current line that is on the console already."""

    def feed(self, data: bytes) -> None:
        """Takes the worker's next bytes. The console gets whole lines, and the rest when it is `due`."""
        self.tail = _tail_of(self.tail + data)
        if self._file:
            self._file.write(data)
        if not self._console:
            return
        if cut := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
            self._held += data[:cut]
            self.release()
        now = time.monotonic()
        if not self._held:
            self._held_since = now
        self._held += data[cut:]
        if len(self._held) >= MAX_LINE:
            self.release()
        self.due = min(now + PAUSE, self._held_since + MAX_HOLD) if self._held else None

    def release(self) -> None:
        """Writes to the console what was held back."""
        data, self.due = bytes(self._held), None
        self._held.clear()
        if not data or not self._console:
            return
        continues = self._console.mid_line is self
        # If another writer has ended our line for us, our own line end would make an empty one.
        visible = data.removeprefix(b"\n") if self._shown and not continues else data
        if self._prefix:
            visible = b"".join(
                line if line == b"\r" or (continues and index == 0) else self._prefix + line
                for index, line in enumerate(visible.splitlines(keepends=True))
            )
        if visible:
            self._console.write_lines(self, visible)
        self._track_lines(data)

    def end(self) -> None:
        """Writes the last line, although it is unfinished."""
        self.release()
        if self._shown:
            self._track_lines(b"\n")

    def _track_lines(self, data: bytes) -> None:
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if cut and self._filter:
            for line in (self._shown + data[:cut]).splitlines():
                if any(text in line for text in self._filter.texts):
                    self._filter.file.write(self._prefix + line + b"\n")
        if cut:
            self._shown.clear()
        self._shown += data[cut:]
        del self._shown[:-MAX_LINE]
