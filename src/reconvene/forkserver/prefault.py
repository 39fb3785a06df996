"""Has a pre-forked process take its page faults while it is idle, so that it starts sooner as a worker.

A fork has to copy each inherited page that it writes to, and Python writes to every object that it uses. It
also has to map the libraries' code again. A running worker has the same addresses, and shows which pages
those will be. Touching them changes nothing that a script can see.
"""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from reconvene import log
from reconvene._compat import linux

MAX_COPIED_BYTES = 64 * 1024 * 1024
# A larger mapping is an address range that is only reserved, and would take long to look through.
LARGEST_MAPPING = 4 * 1024**3

_ENTRY = 8  # The bytes for each page in /proc/PID/pagemap. The last has the flags.
_PRESENT, _FILE, _EXCLUSIVE = 0x80, 0x20, 0x01


def _runs_of(mask: int, wanted: int) -> re.Pattern[bytes]:
    return re.compile(b"[%b]+" % re.escape(bytes(flags for flags in range(256) if flags & mask == wanted)))


def touch_pages_of(worker: int) -> None:
    """Copies the pages that this fork of the same server has copied, and maps those of files that it has."""
    copied = _runs_of(_PRESENT | _FILE | _EXCLUSIVE, _PRESENT | _EXCLUSIVE)
    mapped = _runs_of(_PRESENT | _FILE, _PRESENT | _FILE)
    room = MAX_COPIED_BYTES
    with log.suppress(OSError), open(f"/proc/{worker}/pagemap", "rb", buffering=0) as pagemap:
        for start, end, is_writable in _private_mappings():
            first, pages = start // mmap.PAGESIZE, (end - start) // mmap.PAGESIZE
            flags = os.pread(pagemap.fileno(), pages * _ENTRY, first * _ENTRY)[_ENTRY - 1 :: _ENTRY]
            for run in mapped.finditer(flags):
                _populate(start, run, to_write=False)
            for run in copied.finditer(flags) if is_writable else ():
                if (size := len(run[0]) * mmap.PAGESIZE) <= room:
                    room -= size
                    _populate(start, run, to_write=True)


def _private_mappings() -> Iterator[tuple[int, int, bool]]:
    """Yields the start and the end of each readable one, and whether it can be written to."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, mode, _ = line.split(maxsplit=2)
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if mode.startswith(b"r") and mode.endswith(b"p") and end - start <= LARGEST_MAPPING:
            yield start, end, b"w" in mode


def _populate(start: int, run: re.Match[bytes], *, to_write: bool) -> None:
    linux.populate(start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE, to_write=to_write)
