"""Makes the memory of a process that holds torch cheaper to fork, and to use afterwards."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from reconvene import log

MADV_POPULATE_READ = 22
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
MAX_COPIED = 32 * 1024 * 1024
LARGEST_MAPPING = 2 * 1024**3

# The high byte of a pagemap entry has 0x80 for "present", 0x20 for "of a file", and 1 for "not shared".
_ENTRY = 8
_WRITTEN = re.compile(rb"\x81+")
_READ = re.compile(rb"[\xa0\xa1]+")

_libc = ctypes.CDLL(None)


class Mapping(NamedTuple):
    start: int
    size: int
    writable: bool
    is_anonymous: bool


def touch_like(sibling: int) -> None:
    """Map and copy the pages that another fork of our parent has needed. No byte changes.

    Those page faults are half of what a new worker spends on its first step.
    """
    allowance = MAX_COPIED
    with log.suppress(OSError), open(f"/proc/{sibling}/pagemap", "rb", buffering=0) as pagemap:
        for start, size, writable, _ in _private_mappings():
            entries = os.pread(pagemap.fileno(), _in_pagemap(size), _in_pagemap(start))
            for run in (_WRITTEN if writable else _READ).finditer(entries[_ENTRY - 1 :: _ENTRY]):
                first, length = start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE
                if not writable:
                    _advise(first, length, MADV_POPULATE_READ)
                elif length <= allowance:
                    allowance -= length
                    _advise(first, length, MADV_POPULATE_WRITE)


def use_huge_pages() -> None:
    """It takes as long as twenty forks, but halves the time of each later fork and exit."""
    for start, size, writable, is_anonymous in _private_mappings():
        if writable and is_anonymous:
            _advise(start, size, MADV_COLLAPSE)


def _in_pagemap(size: int) -> int:
    return size // mmap.PAGESIZE * _ENTRY


def _private_mappings() -> Iterator[Mapping]:
    with open("/proc/self/maps", "rb") as file:
        lines = file.readlines()
    for span, mode, _, _, inode, *_ in map(bytes.split, lines):
        start, end = (int(address, 16) for address in span.split(b"-"))
        if mode.startswith(b"r") and mode.endswith(b"p") and end - start <= LARGEST_MAPPING:
            yield Mapping(start, end - start, b"w" in mode, inode == b"0")


def _advise(start: int, size: int, advice: int) -> None:
    """A kernel that does not know the advice refuses it, which costs only speed."""
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
