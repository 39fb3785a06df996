"""The agent's side of a worker's slate."""

import contextlib
import os
import re
import secrets
from typing import NamedTuple

import msgspec

from reconvene.membership.profiles import Profile
from reconvene.processes import memory_files, slate

MAX_CRASH = 8 * 1024


class Pulse(NamedTuple):
    beats: int
    first: float
    last: float


class Slate:
    """Reads what one worker has written. It stays blank if its file cannot be made."""

    def __init__(self) -> None:
        self.variable = ""
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            name = f"reconvene-{secrets.token_hex(8)}"
            self._descriptor = memory_files.create(name)
            self.variable = f"/proc/{os.getpid()}/fd/{self._descriptor} {name}"

    @property
    def pulse(self) -> Pulse:
        return Pulse(*slate.PULSE.unpack(self._read(0, slate.PULSE.size).ljust(slate.PULSE.size, b"\0")))

    @property
    def commit(self) -> tuple[int, int, int]:
        """Returns the generation, the number of the State and the last commit, or zeros."""
        return slate.COMMIT.unpack(
            self._read(slate.COMMIT_AT, slate.COMMIT.size).ljust(slate.COMMIT.size, b"\0")
        )

    @property
    def has_ended(self) -> bool:
        """The script has, and Python is on its way out."""
        return self._read(slate.ENDED_AT, 1) == b"\1"

    @property
    def profile(self) -> Profile:
        try:
            return msgspec.json.decode(self._read(slate.PROFILE_AT, slate.MAX_PROFILE), type=Profile)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return {}

    @property
    def trace(self) -> str:
        return self._text(slate.TRACE_AT, slate.MAX_TRACE)

    @property
    def pending(self) -> str:
        """The exception that it was handling when it hung up on its peers, or began to wait for them."""
        return self._text(slate.PENDING_AT, slate.MAX_TRACE)

    @property
    def crash(self) -> str:
        """What `faulthandler` wrote, if that has a frame, without its list of modules."""
        dump = self._text(slate.CRASH_AT, MAX_CRASH).partition("\nExtension modules")[0]
        return re.sub(r"\n+", "\n", dump).strip() if '  File "' in dump else ""

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _text(self, offset: int, size: int) -> str:
        return self._read(offset, size).rstrip(b"\0").decode(errors="replace").rstrip()

    def _read(self, offset: int, size: int) -> bytes:
        return b"" if self._descriptor is None else os.pread(self._descriptor, size, offset)
