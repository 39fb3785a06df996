"""Sees which variables compiled code reads through C's `getenv`.

Each variable is put into C's environment with its name at the end of one page, and its empty value at the
start of the next. Searching for a name touches only first pages. Reading a value makes the kernel map the
second, and `mincore` tells which pages are mapped.
"""

import ctypes
import mmap
import os
from collections.abc import Collection

from reconvene._compat.linux import libc

# No one asks for it, so whoever reads it has copied all variables, as `exec` and OpenMP do.
_CONTROL = "RECONVENE_UNREAD"


class GetenvWatcher:
    """Watches variables that are not set, until it is closed. `os.environ` does not have them meanwhile."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = [_CONTROL, *(name for name in names if name not in os.environ)]
        self._size = 2 * len(self._names) * mmap.PAGESIZE
        self._memory = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE)
        self._start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self._memory)))
        self._mapped = ctypes.create_string_buffer(2 * len(self._names))
        for name, value_at in zip(self._names, self._values(), strict=True):
            text = os.fsencode(name) + b"="
            self._memory[value_at - len(text) : value_at] = text
            libc.putenv(ctypes.byref(ctypes.c_char.from_buffer(self._memory, value_at - len(text))))
        self._unmap_values()

    def take(self) -> list[str]:
        """Returns the names whose values were read since the last call."""
        libc.mincore(self._start, ctypes.c_size_t(self._size), self._mapped)
        values = self._mapped.raw[1::2]
        if not any(values):
            return []
        self._unmap_values()
        read = [name for name, is_mapped in zip(self._names, values, strict=True) if is_mapped & 1]
        return [] if _CONTROL in read else read

    def close(self) -> None:
        """Takes the variables out again. Their memory stays, as compiled code may have kept an address."""
        for name in self._names:
            if name not in os.environ:
                os.unsetenv(name)
        _closed.append(self._memory)

    def _values(self) -> range:
        return range(mmap.PAGESIZE, self._size, 2 * mmap.PAGESIZE)

    def _unmap_values(self) -> None:
        for value_at in self._values():
            self._memory.madvise(mmap.MADV_DONTNEED, value_at, mmap.PAGESIZE)


_closed: list[mmap.mmap] = []
