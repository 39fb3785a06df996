"""Reads and writes large files in a `Storage` in blocks, so that each block has its own deadline."""

import contextlib
import functools
import io
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from reconvene import log
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.worker import threads

BLOCK = 8 * 1024 * 1024
CACHED_BLOCKS = 4
# Otherwise one last fsync would have to write the whole file within one deadline.
SYNC_EVERY = 32 * BLOCK


class Digest(Struct, frozen=True):
    """The size and the checksum that a file must have to count as undamaged."""

    size: int
    crc32: int


class _Upload(io.RawIOBase):
    """A new file. It is complete only once `finish` has returned."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._doing = f"writing {name}"
        self._block = bytearray()
        self._size = self._crc = 0
        self.error: OSError | None = None  # The first failure.
        self._file = storage.call(self._doing, lambda: storage.fs.open(storage.path(name), "wb"))

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size + len(self._block)

    def write(self, data: Any) -> int:
        # The bytes are copied, as a call that stalls may outlive the tensor that they belong to.
        rest = view = memoryview(data).cast("B")
        while rest:
            room = BLOCK - len(self._block)
            self._block += rest[:room]
            rest = rest[room:]
            if len(self._block) == BLOCK:
                self._send(is_last=False)
        return len(view)

    def finish(self) -> Digest:
        """Writes what is left, and waits until the file is durable."""
        self._send(is_last=True)
        return Digest(self._size, self._crc)

    def abandon(self) -> None:
        """Drops the file in the background, as the storage may not answer."""

        def drop() -> None:
            with log.suppress(Exception):
                if self._storage.is_local:
                    self._file.close()
                else:
                    self._file.closed = True  # Or fsspec would complete the upload when it is collected.
                    self._file.discard()

        threads.start_thread("reconvene-storage", drop)

    def _send(self, *, is_last: bool) -> None:
        block, self._block = self._block, bytearray()
        self._size, self._crc = self._size + len(block), zlib.crc32(block, self._crc)
        syncs = self._storage.is_local and (is_last or self._size % SYNC_EVERY == 0)

        def send() -> None:
            self._file.write(block)
            if syncs:
                self._file.flush()
                os.fsync(self._file.fileno())
            if is_last:
                self._file.close()

        if self.error:
            raise self.error
        try:
            self._storage.call(self._doing, send)
        except OSError as error:
            self.error = error
            raise


class Download(io.RawIOBase):
    """An existing file of a known size."""

    def __init__(self, storage: Storage, name: str, size: int) -> None:
        self._size = size
        self._position = 0
        self.error: OSError | None = None  # The last failure.
        self._block = functools.lru_cache(CACHED_BLOCKS)(
            lambda start: storage.read(name, start, min(start + BLOCK, size))
        )

    def readable(self) -> bool:
        """Returns True, as the file is open for reading."""
        return True

    def seekable(self) -> bool:
        """Returns True, as any range of the file can be read."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Moves the position without touching the storage, and returns it."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer from the cached blocks or the storage, and returns the number of bytes."""
        target, filled = memoryview(buffer).cast("B"), 0
        while filled < len(target) and self._position < self._size:
            offset = self._position % BLOCK
            try:
                piece = memoryview(self._block(self._position - offset))[offset:][: len(target) - filled]
            except OSError as error:
                self.error = error
                raise
            if not piece:
                break
            target[filled : filled + len(piece)] = piece
            filled, self._position = filled + len(piece), self._position + len(piece)
        return filled


class CheckpointFiles:
    """The files in one checkpoint's directory, with the digests of those that are there."""

    def __init__(self, storage: Storage, directory: str, digests: Mapping[str, Digest]) -> None:
        self._storage = storage
        self._directory = directory
        self._downloads: dict[str, Download] = {}
        self.digests = dict(digests)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Download]:
        """Yields a file for reading. Only the last one that was opened keeps its cached blocks."""
        if name not in self._downloads:
            path = f"{self._directory}/{name}"
            self._downloads = {name: Download(self._storage, path, self.digests[name].size)}
        with _true_cause(download := self._downloads[name]):
            download.seek(0)
            yield download

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[_Upload]:
        """Yields a new file, which is finished after the block, or abandoned if that fails."""
        upload = _Upload(self._storage, f"{self._directory}/{name}")
        try:
            with _true_cause(upload):
                yield upload
            self.digests[name] = upload.finish()
        except BaseException:
            upload.abandon()
            raise

    def write(self, name: str, data: bytes) -> None:
        """Writes a new small file in one call."""
        self._storage.write(f"{self._directory}/{name}", data, exclusive=True)
        self.digests[name] = Digest(len(data), zlib.crc32(data))


@contextlib.contextmanager
def _true_cause(stream: _Upload | Download) -> Iterator[None]:
    """Raises the storage's error, which `torch.save` and `torch.load` hide behind one of their own."""
    try:
        yield
    except Exception as error:
        raise stream.error or error from None


def digest_of(storage: Storage, name: str, size: int) -> Digest:
    """Returns the digest of a file, whose size a listing has told, by reading all of it."""
    found = crc = 0
    for start in range(0, size, BLOCK):
        block = storage.read(name, start, min(start + BLOCK, size))
        found, crc = found + len(block), zlib.crc32(block, crc)
    return Digest(found, crc)
