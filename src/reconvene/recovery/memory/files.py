"""The files in memory that hold a node's commits, and the records in them.

A record is one worker's values at one commit:

    header | its slice of the replicated tensors | its own tensors | index

A worker's own file holds one record. A mirror file holds one or more of other nodes' workers, without their
slices. Each file has one writer, which erases the header first and writes it last, so a record with a header
is whole. Any worker of the node may read it. A mirrored record gets its header only once its index has been
authenticated, so the pickles in these files are the job's own.
"""

import functools
import hashlib
import math
import mmap
import os
import pickle
import secrets
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reconvene._compat import linux
from reconvene.ipc.worker_protocol import MIRROR_FILES, OWN_FILES
from reconvene.recovery.flat_values import FlatValue, Shard, TensorSpec
from reconvene.recovery.memory import limits
from reconvene.recovery.memory.headers import Header, Version
from reconvene.recovery.sharing import Key, Sharing

ALIGNMENT = 64
HEADER_SIZE = 128
SLACK = 64 * 1024  # A file grows by this much more than it must, as the index varies in length.
LONGEST_CALL = 2**30  # One system call moves less than 2 GiB, and an index holds all plain values.
HASHED_AT_ONCE = 4 * 1024 * 1024
_HEADER = struct.Struct("?3?12Q")


class ValueLayout(NamedTuple):
    """Where a record has one value's tensors. Those in another worker's slice are in neither table."""

    sharing: Sharing
    specs: Sequence[TensorSpec]
    own: dict[int, int]  # The offset of each of these tensors, by its number.
    in_slice: dict[int, int]
    shards: Mapping[int, Shard]
    buffers: frozenset[int]

    @property
    def is_sliced(self) -> bool:
        """Tells whether the value is divided among the node's workers."""
        return len(self.own) < len(self.specs)


class Index(NamedTuple):
    """Ends a record, and holds all that is needed to rebuild its values from its tensors."""

    parts: tuple[str, ...]
    treespecs: list[bytes]
    layouts: bytes  # A pickled `dict[Key, ValueLayout]`, which seldom changes.
    differing: frozenset[Key]  # The values that were known to differ by rank.
    first_digests: dict[Key, int]  # Those of the values that each rank makes itself, as the script made them.


def aligned(size: int) -> int:
    """Rounds a size up, so that a tensor of any type may follow it."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def size_of(spec: TensorSpec) -> int:
    """Returns how many bytes a tensor of this shape and type takes."""
    return math.prod(spec[0]) * spec[1].itemsize


def view(data: Tensor, offset: int, spec: TensorSpec) -> Tensor:
    """Returns the tensor that lies at this offset in some bytes."""
    return data[offset : offset + size_of(spec)].view(spec[1]).view(spec[0])


class CommitFile:
    """One open file, which is mapped at its first use."""

    def __init__(self, descriptor: int, *, is_mirror: bool) -> None:
        self.is_mirror = is_mirror
        self._descriptor = descriptor
        self._mapped: tuple[mmap.mmap, Tensor] | None = None
        weakref.finalize(self, os.close, descriptor).atexit = False

    @property
    def size(self) -> int:
        """Returns the memory that the file takes."""
        return os.fstat(self._descriptor).st_size

    def is_mapped(self, size: int) -> bool:
        """Tells whether so many bytes are mapped already."""
        return self._mapped is not None and len(self._mapped[0]) >= size

    def data(self, size: int, *, is_lazy: bool = False) -> Tensor:
        """Returns at least so many of the file's bytes. It is the same tensor until they are mapped anew.

        All pages are made present at once, which is far faster than a fault for each, unless it `is_lazy`.
        """
        if self._mapped is None or not self.is_mapped(size):
            flags = mmap.MAP_SHARED | (0 if is_lazy else getattr(mmap, "MAP_POPULATE", 0))
            mapping = mmap.mmap(self._descriptor, 0, flags)
            with torch.inference_mode(False):
                self._mapped = mapping, torch.frombuffer(mapping, dtype=torch.uint8)
        return self._mapped[1]

    def reserve(self, size: int, *, is_lazy: bool = False) -> Tensor:
        """Grows the file to at least this size, and returns its bytes. Raises OSError for lack of room."""
        if not self.is_mapped(size) and (present := self.size) < size:
            limits.require_room(size + SLACK - present)
            os.ftruncate(self._descriptor, size + SLACK)
        return self.data(size, is_lazy=is_lazy)

    def write(self, offset: int, data: bytes) -> None:
        """Writes at this place. Being a system call, it comes after all earlier writes to the mapping."""
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done : done + LONGEST_CALL], offset + done)

    def read(self, offset: int, size: int) -> bytes:
        """Returns these bytes, or fewer at the file's end."""
        end = offset + size
        starts = range(offset, end, LONGEST_CALL)
        return b"".join(os.pread(self._descriptor, min(LONGEST_CALL, end - at), at) for at in starts)

    def write_header(self, header: Header, offset: int = 0) -> None:
        """Declares the record at this place to be whole."""
        self.write(offset, _HEADER.pack(True, *header[1:4], *header.version, *header[4:]))

    def erase(self, offset: int = 0) -> None:
        """Declares that there is no record from this place on."""
        self.write(offset, b"\0")

    def free(self) -> None:
        """Gives the memory back. No worker may be reading the file."""
        self._mapped = None
        os.ftruncate(self._descriptor, 0)

    def header(self, offset: int = 0) -> Header | None:
        """Returns the header at this place, if there is one."""
        is_whole, *fields = _HEADER.unpack(self.read(offset, _HEADER.size).ljust(_HEADER.size, b"\0"))
        return Header(Version(*fields[3:6]), *fields[:3], *fields[6:]) if is_whole else None

    def records(self) -> Iterator["Record"]:
        """Yields the whole records in the file."""
        offset = 0
        while (self.is_mirror or not offset) and (header := self.header(offset)):
            record = Record(self, offset, header)
            yield record
            offset = record.end


class Record:
    """One worker's values at one commit. Its tensors are views, which hold only until it is overwritten."""

    def __init__(self, file: CommitFile, offset: int, header: Header) -> None:
        self.file = file
        self.header = header
        self._offset = offset
        self._own_at = offset + HEADER_SIZE + header.slice_bytes

    @property
    def end(self) -> int:
        """Returns where the next record begins in a mirror file."""
        return self._offset + aligned(HEADER_SIZE + self.header.mirrored_bytes)

    @property
    def is_intact(self) -> bool:
        """Tells whether the record has not been overwritten, so that all that was read from it holds."""
        now = self.file.header(self._offset)
        return now is not None and now.version == self.header.version

    def end_training(self) -> None:
        """Marks the record so that no new worker goes on from its commit, or from an earlier one."""
        self.file.write_header(self.header._replace(is_resumable=False), self._offset)

    @functools.cached_property
    def index(self) -> Index:
        """Reads the end of the record, which says how its values are rebuilt."""
        return Index(
            *pickle.loads(self.file.read(self._own_at + self.header.own_bytes, self.header.index_bytes))
        )

    @functools.cached_property
    def layouts(self) -> dict[Key, ValueLayout]:
        """Returns where each value's tensors are."""
        layouts: dict[Key, ValueLayout] = pickle.loads(self.index.layouts)
        return layouts

    def index_digest(self) -> bytes:
        """Returns a cryptographic hash of the index, which holds all of the record's pickles."""
        found, start = hashlib.sha256(), self._own_at + self.header.own_bytes
        end = start + self.header.index_bytes
        for offset in range(start, end, HASHED_AT_ONCE):
            found.update(self.file.read(offset, min(HASHED_AT_ONCE, end - offset)))
        return found.digest()

    def mirrored(self) -> Tensor:
        """Returns the bytes that a mirror has after its header."""
        end = self._own_at + self.header.mirrored_bytes
        return self.file.data(end)[self._own_at : end]

    def outlines(self) -> dict[Key, FlatValue]:
        """Returns all values without their tensors."""
        return {
            key: FlatValue(treespec, [], layout.specs, layout.shards, layout.buffers)
            for (key, layout), treespec in zip(self.layouts.items(), self.index.treespecs, strict=True)
        }

    def tensors(self, key: Key) -> dict[int, Tensor]:
        """Returns those of a value's tensors that the record has, by their numbers."""
        layout, data = self.layouts[key], self.file.data(self._own_at + self.header.own_bytes)
        places = {number: self._own_at + offset for number, offset in layout.own.items()}
        if not self.file.is_mirror:
            places |= {number: HEADER_SIZE + offset for number, offset in layout.in_slice.items()}
        return {number: view(data, offset, layout.specs[number]) for number, offset in places.items()}


class NodeFiles:
    """All commit files that a process can reach: its agent's, or else some that it has made for itself."""

    def __init__(self, paths: Sequence[Sequence[str]], local_rank: int | None) -> None:
        """Opens the files of this local rank to write to. Raises OSError if they cannot be reached."""
        self.id = paths[0][0].partition(" ")[2] if paths else secrets.token_hex(8)
        """It is the same for all processes that share the files."""
        self.is_shared = bool(paths)
        self.local_rank = local_rank
        self._others = {rank: each for rank, each in enumerate(paths) if rank != local_rank}
        if paths:
            files = [] if local_rank is None else _open(paths[local_rank])
        else:
            files = _wrap(linux.memory_file("reconvene-commit") for _ in range(OWN_FILES + MIRROR_FILES))
        self.own, self.mirrors = files[:OWN_FILES], files[OWN_FILES:]

    def of_neighbour(self, local_rank: int) -> list[CommitFile]:
        """Opens the files of another worker of the node."""
        return _open(self._others[local_rank])

    def records(self) -> list[Record]:
        """Returns the whole records of all of the node's workers, living or dead, with own ones first."""
        files = [
            *self.own,
            *self.mirrors,
            *(file for rank in self._others for file in self.of_neighbour(rank)),
        ]
        return sorted((each for file in files for each in file.records()), key=lambda r: r.file.is_mirror)


def assemble(record: Record, keys: Sequence[Key], neighbours: Sequence[Record]) -> dict[Key, FlatValue]:
    """Returns these values of a record. Replicated tensors come from the records that hold its node's slices.

    Without such `neighbours`, a sliced value has only its own tensors, such as buffers, and empty ones.
    """
    outlines, values = record.outlines(), {}
    for key in keys:
        layout = record.layouts[key]
        found = {number: tensor for number, tensor in record.tensors(key).items() if number in layout.own}
        for neighbour in neighbours if layout.is_sliced else ():
            theirs = neighbour.tensors(key)
            found |= {number: theirs[number] for number in neighbour.layouts[key].in_slice}
        absent = torch.empty(0, device="cpu")
        values[key] = outlines[key]._replace(tensors=[found.get(n, absent) for n in range(len(layout.specs))])
    return values


def _open(paths: Sequence[str]) -> list[CommitFile]:
    return _wrap(linux.open_held(path, os.O_RDWR) for path in paths)


def _wrap(descriptors: Iterator[int]) -> list[CommitFile]:
    return [CommitFile(each, is_mirror=number >= OWN_FILES) for number, each in enumerate(descriptors)]
