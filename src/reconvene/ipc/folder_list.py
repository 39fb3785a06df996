"""The agent's temporary folders, listed in a memory file so that its reaper can remove them after a kill."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from reconvene import log
from reconvene._compat import linux

_WHOLE, _IF_EMPTY = b"W", b"E"


@dataclass(frozen=True)
class TemporaryFolder:
    """A folder that is of no use once its agent has gone."""

    path: str
    keeps_files: bool = False
    """Whether what was written there is the user's, so that only empty folders are removed."""

    def remove(self) -> None:
        """Removes as much of the folder as can go."""
        if not self.keeps_files:
            shutil.rmtree(self.path, ignore_errors=True)
            return
        for folder, _, _ in os.walk(self.path, topdown=False):
            with log.suppress(OSError):
                os.rmdir(folder)


class FolderList:
    """Keeps the agent's temporary folders written in a memory file, which its reaper inherits."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = linux.memory_file("reconvene-folders") if descriptor is None else descriptor
        self._folders: list[TemporaryFolder] = []

    def add(self, folder: TemporaryFolder) -> None:
        """Lists a folder until the list is closed."""
        self._folders.append(folder)
        self._write()

    @contextlib.contextmanager
    def owning(self, folder: TemporaryFolder) -> Iterator[None]:
        """Lists a folder for the length of the block, and then removes it."""
        self.add(folder)
        try:
            yield
        finally:
            folder.remove()
            self._folders.remove(folder)
            self._write()

    def close(self) -> None:
        """Empties the list, as the agent is ending in order and removes what is left by itself."""
        os.ftruncate(self.descriptor, 0)
        os.close(self.descriptor)

    def _write(self) -> None:
        # Emptied first, and each entry ends with a null byte, so a kill here cannot leave another path.
        os.ftruncate(self.descriptor, 0)
        entries = [
            (_IF_EMPTY if folder.keeps_files else _WHOLE) + os.fsencode(os.path.abspath(folder.path)) + b"\0"
            for folder in self._folders
        ]
        os.pwrite(self.descriptor, b"".join(entries), 0)


def read(descriptor: int) -> list[TemporaryFolder]:
    """Returns the folders that an agent has listed in this file."""
    *entries, _ = os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\0")
    return [TemporaryFolder(os.fsdecode(entry[1:]), entry[:1] == _IF_EMPTY) for entry in entries]
