"""What happens to the bytes of one worker's stdout or stderr. They are never decoded."""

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


class Sink:
    """A console or a file. An error is reported once, and later writes are still tried."""

    def __init__(self, descriptor: int, name: str, complain: Callable[["Sink", OSError], None]) -> None:
        self.name = name
        self.mid_line: object = None
        """Whoever has left the last line unfinished."""
        self._descriptor = descriptor
        self._complain = complain
        self._complained = False

    def write(self, data: bytes | bytearray) -> None:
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
        if self.mid_line not in (None, writer):
            self.write(b"\n")
        self.write(data)
        self.mid_line = None if data.endswith((b"\n", b"\r")) else writer

    def close(self) -> None:
        try:
            os.close(self._descriptor)
        except OSError as error:  # NFS reports a full disk only now.
            self._failed(error)

    def _failed(self, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            self._complain(self, error)


@dataclass(frozen=True)
class Filter:
    needles: tuple[bytes, ...]
    file: Sink


class Stream:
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
        self.tail = (self.tail + data[-TAIL:])[-TAIL:]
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
        self.release()
        if self._shown:
            self._track_lines(b"\n")

    def _track_lines(self, data: bytes) -> None:
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if cut and self._filter:
            for line in (self._shown + data[:cut]).splitlines():
                if any(needle in line for needle in self._filter.needles):
                    self._filter.file.write(self._prefix + line + b"\n")
        if cut:
            self._shown.clear()
        self._shown += data[cut:]
        del self._shown[:-MAX_LINE]
