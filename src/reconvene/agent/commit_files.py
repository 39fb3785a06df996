"""Holds the files in memory to which this node's workers commit, so that the commits outlive them.

The agent never looks into them. They have no names, so they are gone once it and the workers have ended.
"""

import os
import secrets

from reconvene import log
from reconvene._compat import linux
from reconvene.ipc.worker_protocol import MIRROR_FILES, OWN_FILES, CommitFilePaths


class CommitFileHolder:
    """Makes the files when the first worker needs them, and keeps them open until the job ends."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._descriptors: list[int] = []
        self._paths: tuple[tuple[str, ...], ...] | None = None

    def paths(self, local_rank: int | None = None) -> CommitFilePaths:
        """Returns where this worker or a saver finds the files, as `linux.open_held` takes them."""
        if self._paths is None:
            try:
                self._paths = tuple(self._make_files() for _ in range(self._workers))
            except OSError as error:  # Each worker then keeps its commits to itself, and says so.
                log.swallowed(error)
                self.close()
                self._paths = ()
        return CommitFilePaths(self._paths, local_rank)

    def close(self) -> None:
        """Closes the files, whose memory is freed once no worker has them open."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _make_files(self) -> tuple[str, ...]:
        paths = []
        for _ in range(OWN_FILES + MIRROR_FILES):
            name = f"reconvene-commit-{secrets.token_hex(8)}"
            self._descriptors.append(descriptor := linux.memory_file(name))
            paths.append(linux.held_path(descriptor, name))
        return tuple(paths)
