"""A pseudo-terminal for a launcher."""

import contextlib
import os
import pty
import threading

from tests.support import DEADLINE


class Terminal:
    """Keeps reading its screen. `text` is whole after the block."""

    def __enter__(self):
        self._ours, self._theirs = pty.openpty()
        self.streams = {"stdout": self._theirs, "stderr": self._theirs}
        self._screen = bytearray()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, kind, error, _):
        os.close(self._theirs)
        if error:
            error.add_note(self.text[-8000:])
        else:
            self._reader.join(DEADLINE)

    @property
    def text(self):
        return self._screen.decode(errors="replace").replace("\r\n", "\n")

    def type(self, line):
        os.write(self._ours, f"{line}\n".encode())

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 1 << 16):
                self._screen += data
        os.close(self._ours)
