"""Reads and writes the files of one folder through fsspec, with a deadline on every call.

A call into a file system cannot be interrupted, so each runs in a thread that the caller can leave behind.
Every failure is an OSError whose `strerror` has the driver's own reason, and what was being done.
"""

import contextlib
import errno
import os
import posixpath
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import fsspec

from reconvene import log
from reconvene.recovery.checkpoint import location
from reconvene.worker import threads

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
SLOW = 10.0  # A call that takes longer than this is reported, and still waited for.
POLL = 0.02
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 15.0

FULL = (errno.ENOSPC, errno.EDQUOT)
# Drivers raise these without a number.
_CODES = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
    NotImplementedError: errno.ENOSYS,
}
# Another try would get the same answer.
_FINAL = (*_CODES.values(), errno.ENOTDIR, errno.EROFS, errno.ECANCELED)


class DirectoryListing(NamedTuple):
    """The entries of one directory."""

    sizes: dict[str, int]
    directories: list[str]


def pauses() -> Iterator[float]:
    """Yields the seconds to wait before each further try."""
    pause = FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, LONGEST_PAUSE)


@dataclass(frozen=True)
class Storage:
    """One folder, and how to wait for it. Names are relative to the folder."""

    url: str
    fs: Any
    root: str
    timeout: float = DEFAULT_TIMEOUT
    retries: bool = False  # Whether a call that fails is repeated until the timeout.
    is_cancelled: Callable[[], bool] = lambda: False
    on_trouble: Callable[[str], None] = lambda _: None  # It hears of calls that are slow or are repeated.

    @classmethod
    def open(cls, url: str, options: Mapping[str, Any] | None = None) -> "Storage":
        """Loads the driver for a result of `location.resolve`. Raises ValueError if there is none."""
        if os.path.isabs(url):
            return cls(url, fsspec.filesystem("file"), url)
        try:
            # A cached listing would hide what other processes have written.
            uncached = {"use_listings_cache": False, "skip_instance_cache": True}
            fs, root = fsspec.url_to_fs(url, **{**(options or {}), **uncached})
        except ImportError as error:
            raise ValueError(f"its fsspec driver is missing: {error}") from None
        except Exception as error:
            raise ValueError(f"fsspec cannot open it: {error}") from None
        return cls(url, fs, root)

    def __str__(self) -> str:
        return location.without_password(self.url)

    @property
    def is_local(self) -> bool:
        """Tells whether the folder is a path on this machine."""
        return os.path.isabs(self.url)

    def path(self, name: str) -> str:
        """Returns the driver's path for a name."""
        return posixpath.join(self.root, name) if name else self.root

    def list(self, directory: str = "") -> DirectoryListing:
        """Lists a directory. One that does not exist is empty, as in an object store."""
        path, listing = self.path(directory), DirectoryListing({}, [])
        try:
            entries = self.call(
                f"listing {directory or 'the directory'}", lambda: self.fs.ls(path, detail=True)
            )
        except FileNotFoundError as error:
            log.swallowed(error)
            return listing
        for entry in entries:
            if entry["name"].strip("/") == path.strip("/"):  # Some tools store a directory as an object.
                continue
            name = posixpath.basename(entry["name"].rstrip("/"))
            if entry["type"] == "directory" or (entry.get("islink") and os.path.isdir(entry["name"])):
                listing.directories.append(name)
            else:
                listing.sizes[name] = entry["size"]
        return listing

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Returns a file's bytes, or a range of them."""
        path = self.path(name)
        data: bytes = self.call(f"reading {name}", lambda: self.fs.cat_file(path, start=start, end=end))
        return data

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        """Writes a small file durably. With `exclusive`, raises FileExistsError if it is there already."""

        def write() -> None:
            self._make_parent(name)
            if self.is_local:
                _write_in_place(self.path(name), data, exclusive)
            else:
                self.fs.pipe_file(self.path(name), data, mode="create" if exclusive else "overwrite")

        self.call(f"writing {name}", write)

    def copy(self, name: str, target: str) -> None:
        """Copies a file, on the server where the store can."""
        self.call(f"copying {name}", lambda: self.fs.cp_file(self.path(name), self.path(target)))

    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""
        with log.suppress(FileNotFoundError):
            self.call(f"removing {name}", lambda: self.fs.rm_file(self.path(name)))

    def remove_directory(self, name: str) -> None:
        """Removes a directory if it is empty."""
        if self._has_directories:
            with log.suppress(OSError):  # The next save tries again.
                self.call(f"removing {name}", lambda: self.fs.rmdir(self.path(name)))

    def check_writable(self, directory: str) -> None:
        """Raises OSError unless files can be written, listed and removed in a directory."""
        with self._probe(directory):
            self.list(directory)

    def modified(self, name: str) -> float:
        """Returns when a file was last written, in seconds since 1970 on the storage's own clock."""
        when = self.call(f"reading the time of {name}", lambda: self.fs.modified(self.path(name)))
        return float(when.timestamp())

    def age(self, name: str) -> float:
        """Returns the seconds since a file was written, by the storage's own clock, or 0 if it has none."""
        with self._probe(posixpath.dirname(name)) as probe:
            try:
                return max(0.0, self.modified(probe) - self.modified(name))
            except OSError as error:
                if error.errno != errno.ENOSYS:
                    raise
                log.swallowed(error)
        return 0.0

    def call(self, doing: str, work: Callable[[], T]) -> T:
        """Runs one call into the driver. `doing` names it in errors, as in "reading x"."""
        give_up, waits = time.monotonic() + self.timeout, pauses()
        while True:
            try:
                return self._call_once(doing, work, give_up)
            except OSError as error:
                pause = next(waits)
                if not self.retries or error.errno in _FINAL or time.monotonic() + pause >= give_up:
                    raise
                log.swallowed(error)
                self.on_trouble(f"{error.strerror}; trying again for up to {self.timeout:g} s")
            self.sleep(pause)

    def sleep(self, seconds: float) -> None:
        """Waits, unless the work is cancelled meanwhile."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self._raise_if_cancelled()
            time.sleep(min(left, POLL))

    def _call_once(self, doing: str, work: Callable[[], T], give_up: float) -> T:
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(_explained(doing, error))

        self._raise_if_cancelled()
        threads.start_thread("reconvene-storage", run)
        slow_at = time.monotonic() + SLOW
        while not wait([result], POLL).done:
            self._raise_if_cancelled()
            if time.monotonic() >= give_up:
                raise OSError(errno.ETIMEDOUT, f"no answer in {self.timeout:g} s, while {doing}")
            if time.monotonic() >= slow_at:
                slow_at = give_up
                self.on_trouble(f"no answer in {SLOW:g} s, while {doing}; waiting up to {self.timeout:g} s")
        return result.result()

    def _raise_if_cancelled(self) -> None:
        if self.is_cancelled():
            raise OSError(errno.ECANCELED, "it was cancelled")

    @contextlib.contextmanager
    def _probe(self, directory: str) -> Iterator[str]:
        name = f"{directory}/probe-{secrets.token_hex(8)}"
        try:
            self.write(name, b"\n")
        except OSError as error:
            if error.errno in FULL:  # The file has been made, and is empty.
                self.remove(name)
            raise
        yield name
        self.remove(name)

    @property
    def _has_directories(self) -> bool:
        """Tells a file system from an object store, where making a directory would make the bucket."""
        return not self.fs.async_impl

    def _make_parent(self, name: str) -> None:
        if self._has_directories:
            try:
                self.fs.makedirs(posixpath.dirname(self.path(name)), exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise OSError(errno.ENOTDIR, "it is not a directory") from None


def _explained(doing: str, error: Exception) -> OSError:
    code = getattr(error, "errno", None) or _CODES.get(type(error), errno.EIO)
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return OSError(code, f"{reason.rstrip('.')}, while {doing}")


def _write_in_place(path: str, data: bytes, exclusive: bool) -> None:
    """Writes over the old bytes, so that a lease can be renewed on a disk that is full."""
    flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if exclusive else 0)
    with open(os.open(path, flags, 0o666), "wb") as file:
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())
    directory = os.path.dirname(path)
    for each in (directory, os.path.dirname(directory)):  # The directory may be new too.
        with log.suppress(OSError):  # Some file systems cannot sync a directory.
            descriptor = os.open(each, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
