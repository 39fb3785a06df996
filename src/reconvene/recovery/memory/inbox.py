"""Where a worker keeps what it receives during one healing: in the file that its next commit will fill.

That needs no memory beyond the commit's own, and the node's other workers can read it. The file has no header
meanwhile, so nothing takes it for a record. It is next written to after every rank has loaded its values.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reconvene import log
from reconvene._compat import linux
from reconvene.recovery.memory.files import HEADER_SIZE, CommitFile, NodeFiles, aligned

FEWEST_COPIES = 2  # Every worker's commits come to fill so many files.
# A record is a little longer than the tensors that were received for it, and growing a file maps it anew.
HEADROOM = 1 / 64


class Address(NamedTuple):
    """Says where in a node's commit files some bytes are."""

    local_rank: int
    file: int
    offset: int


PRIVATE = Address(-1, -1, -1)  # That of bytes which only their own process can read.


class Inbox:
    """One worker's room for the tensors that it receives. They hold until its next commit."""

    def __init__(self, files: NodeFiles, nodes: Sequence[str], check: Callable[[], None]) -> None:
        self.nodes = nodes
        """The node whose files each rank shares."""
        self.check = check
        """It raises once the generation has ended."""
        self._files = files
        self._used = HEADER_SIZE

    def take(self, size: int) -> tuple[Tensor, Address]:
        """Returns room for so many more bytes. It is private if no file is free, or can grow so far."""
        files, start = self._files, self._used
        if size and files.local_rank is not None and (file := _free_file(files)):
            with log.suppress(OSError):
                data = _reserve(file, start + size)
                linux.populate(data.data_ptr(), start)  # It may have been mapped anew.
                self._used += aligned(size)
                return data[start : start + size], Address(files.local_rank, files.own.index(file), start)
        return torch.empty(size, dtype=torch.uint8, device="cpu"), PRIVATE

    def read(self, address: Address, size: int) -> Tensor:
        """Returns what another worker of this node has received."""
        end = address.offset + size
        return self._files.of_neighbour(address.local_rank)[address.file].data(end)[address.offset : end]


def prepare(files: NodeFiles, size: int) -> None:
    """Takes the pages for so many bytes ahead of a healing, if there is room for them."""
    if file := _free_file(files):
        with log.suppress(OSError):
            data = _reserve(file, size)
            linux.populate(data.data_ptr(), size)


def _free_file(files: NodeFiles) -> CommitFile | None:
    """Returns the largest file without a record, unless that would add to the copies that a node keeps."""
    free = [file for file in files.own if file.header() is None]
    file = max(free, key=lambda file: file.size, default=None)
    return file if file and (file.size or len(files.own) - len(free) < FEWEST_COPIES) else None


def _reserve(file: CommitFile, size: int) -> Tensor:
    return file.reserve(size if size <= file.size else size + int(size * HEADROOM), is_lazy=True)
