"""The agent's side of a worker's status file."""

import os
import re
import secrets
from typing import NamedTuple

import msgspec

from reconvene import log
from reconvene._compat import linux
from reconvene.constants import Profile
from reconvene.ipc import status_file

MAX_CRASH = 8 * 1024


class Beats(NamedTuple):
    beats: int
    first: float
    last: float


class StatusReader:
    """Reads what one worker has written. It stays blank if its file cannot be made."""

    def __init__(self) -> None:
        self.variable = ""
        self._descriptor: int | None = None
        with log.suppress(OSError):
            name = f"reconvene-{secrets.token_hex(8)}"
            self._descriptor = linux.memory_file(name)
            self.variable = f"/proc/{os.getpid()}/fd/{self._descriptor} {name}"

    @property
    def pulse(self) -> Beats:
        return Beats(
            *status_file.PULSE.unpack(
                self._read(0, status_file.PULSE.size).ljust(status_file.PULSE.size, b"\0")
            )
        )

    @property
    def commit(self) -> tuple[int, int, int]:
        """Returns the generation, the number of the State and the last commit, or zeros."""
        return status_file.COMMIT.unpack(
            self._read(status_file.COMMIT_AT, status_file.COMMIT.size).ljust(status_file.COMMIT.size, b"\0")
        )

    @property
    def has_ended(self) -> bool:
        """The script has, and Python is on its way out."""
        return self._read(status_file.ENDED_AT, 1) == b"\1"

    @property
    def profile(self) -> Profile:
        try:
            return msgspec.json.decode(
                self._read(status_file.PROFILE_AT, status_file.MAX_PROFILE), type=Profile
            )
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.swallowed(error)
            return {}

    @property
    def trace(self) -> str:
        return self._text(status_file.TRACE_AT, status_file.MAX_TRACE)

    @property
    def pending(self) -> str:
        """The exception that it was handling when it hung up on its peers, or began to wait for them."""
        return self._text(status_file.PENDING_AT, status_file.MAX_TRACE)

    @property
    def crash(self) -> str:
        """What `faulthandler` wrote, if that has a frame, without its list of modules."""
        dump = self._text(status_file.CRASH_AT, MAX_CRASH).partition("\nExtension modules")[0]
        return re.sub(r"\n+", "\n", dump).strip() if '  File "' in dump else ""

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _text(self, offset: int, size: int) -> str:
        return self._read(offset, size).rstrip(b"\0").decode(errors="replace").rstrip()

    def _read(self, offset: int, size: int) -> bytes:
        return b"" if self._descriptor is None else os.pread(self._descriptor, size, offset)
