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


class Room(NamedTuple):
    """Some bytes that are yet to be filled."""

    data: Tensor
    address: Address
    is_new: bool  # Whether its pages are yet to be made.

    @classmethod
    def private(cls, size: int) -> "Room":
        """Returns room in this process's own memory."""
        return cls(torch.empty(size, dtype=torch.uint8, device="cpu"), PRIVATE, is_new=True)

    def touch(self, part: Tensor) -> Tensor:
        """Makes the pages of a part of the bytes, far sooner than a fault for each would, and returns it."""
        if self.is_new:
            linux.populate(part.data_ptr(), len(part))
        return part


class Inbox:
    """One worker's room for the tensors that it receives. They hold until its next commit."""

    def __init__(self, files: NodeFiles, nodes: Sequence[str], check: Callable[[], None]) -> None:
        self.nodes = nodes
        """The node whose files each rank shares."""
        self.check = check
        """It raises once the generation has ended."""
        self._files = files
        self._used = HEADER_SIZE

    def take(self, size: int) -> Room:
        """Returns room for so many more bytes. It is private if no file is free, or can grow so far."""
        files, start = self._files, self._used
        if size and files.local_rank is not None and (file := _free_file(files)):
            with log.suppress(OSError):
                is_new = not file.is_mapped(start + size)
                data = file.reserve(_with_headroom(file, start + size), is_lazy=True)
                address = Address(files.local_rank, files.own.index(file), start)
                room = Room(data[start : start + size], address, is_new)
                room.touch(data[:start])  # The commit is to use this mapping.
                self._used += aligned(size)
                return room
        return Room.private(size)

    def read(self, address: Address, size: int) -> Tensor:
        """Returns what another worker of this node has received."""
        end = address.offset + size
        return self._files.of_neighbour(address.local_rank)[address.file].data(end)[address.offset : end]


def prepare(files: NodeFiles, size: int) -> None:
    """Takes the pages for so many bytes ahead of a healing, if there is room for them."""
    if size and (file := _free_file(files)):
        with log.suppress(OSError):
            file.reserve(_with_headroom(file, size))


def _free_file(files: NodeFiles) -> CommitFile | None:
    """Returns the largest file without a record, unless that would add to the copies that a node keeps."""
    free = [file for file in files.own if file.header() is None]
    file = max(free, key=lambda file: file.size, default=None)
    return file if file and (file.size or len(files.own) - len(free) < FEWEST_COPIES) else None


def _with_headroom(file: CommitFile, size: int) -> int:
    return size if size <= file.size else size + int(size * HEADROOM)
