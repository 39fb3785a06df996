"""The file that publishes a checkpoint: what it holds, which run wrote it, and what it continues."""

import msgspec
from msgspec import Struct

from reconvene import log
from reconvene.recovery.checkpoint.streams import Digest

FORMAT = 2
NAME = "reconvene.json"
METADATA = ".metadata"


class Manifest(Struct, frozen=True):
    """The contents of `reconvene.json`. Format 1 has only the first four fields."""

    format: int
    commit: int
    parts: list[str]
    files: dict[str, Digest]
    epoch: int = 0
    """Of the folder's lease."""
    generation: int = 0
    serial: int = 0
    """Counts the saves of one commit."""
    run: str = ""
    writer: str = ""
    """Describes the run for people."""
    written: str = ""
    continues: str = ""
    """The `identity` of the checkpoint that the run last resumed from or wrote."""

    @property
    def identity(self) -> str:
        return f"{self.run}/{self.generation}/{self.commit}" if self.run else str(self.commit)

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1)


class NewerFormat(Exception):
    """A checkpoint is from a later release. The argument is its format."""


class _Version(Struct):
    format: int


def decode(data: bytes) -> Manifest | None:
    """Returns None for a manifest that is damaged, and raises NewerFormat for one that is too new."""
    try:
        if (version := msgspec.json.decode(data, type=_Version).format) > FORMAT:
            raise NewerFormat(version)
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        log.swallowed(error)
        return None
