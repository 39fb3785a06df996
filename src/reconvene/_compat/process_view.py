"""Sets the command line and the variables that /proc shows for this process, and so `ps` and psutil.

The kernel reads both from ranges of the process's memory, which `PR_SET_MM_MAP` lets any user move.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from reconvene import log
from reconvene._compat.linux import IS_LINUX, libc

_PR_SET_MM, _PR_SET_MM_MAP = 35, 14
# `struct prctl_mm_map`: eleven addresses, then a new auxiliary vector and executable, which we leave out.
_MAP = struct.Struct("11QPIi")
# Their numbers in proc_pid_stat(5). The break has none.
_CODE, _DATA, _HEAP, _STACK, _ARGUMENTS = (26, 27), (45, 46), 47, 28, (48, 49)
_FIRST_AFTER_NAME = 3

_shown: list[ctypes.Array[ctypes.c_char]] = []


def show(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    """Has /proc show these. It does nothing where the kernel refuses, as one built without CRIU does."""
    if not IS_LINUX:
        return
    with log.suppress(OSError, IndexError):
        fields, original = _at_start()
        earlier = list(_shown)
        command_line = _joined(arguments)
        # `setproctitle` writes to the original range, so that is used if it can be.
        argument_range = [fields[each] for each in _ARGUMENTS] if command_line == original else None
        _move(
            [fields[each] for each in (*_CODE, *_DATA, _HEAP)],
            [
                fields[_STACK],
                *(argument_range or _kept(command_line)),
                *_kept(_joined([f"{name}={value}" for name, value in variables.items()])),
            ],
        )
        for each in earlier:  # They hold variables that a kept fork server is to forget.
            ctypes.memset(each, 0, len(each))
        del _shown[: len(earlier)]


@functools.cache
def _at_start() -> tuple[dict[int, int], bytes]:
    """Returns the addresses and the command line from before the first change. A fork has the same."""
    after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    wanted = (*_CODE, *_DATA, _HEAP, _STACK, *_ARGUMENTS)
    fields = {each: int(after_name[each - _FIRST_AFTER_NAME]) for each in wanted}
    return fields, Path("/proc/self/cmdline").read_bytes()


def _joined(texts: Sequence[str]) -> bytes:
    return b"".join(os.fsencode(each) + b"\0" for each in texts)


def _kept(data: bytes) -> list[int]:
    """Returns the range of a copy that lasts until the next is shown."""
    _shown.append(ctypes.create_string_buffer(data))
    return [ctypes.addressof(_shown[-1]), ctypes.addressof(_shown[-1]) + len(data)]


def _move(before_break: list[int], after_break: list[int]) -> None:
    current_break = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_ssize_t)(("sbrk", libc))
    word = ctypes.c_ulong
    told = None
    # The call sets the end of the heap too, which Python's own allocations may move meanwhile.
    while told != (now := current_break(0)):
        told, layout = now, _MAP.pack(*before_break, now, *after_break, 0, 0, -1)
        libc.prctl(_PR_SET_MM, word(_PR_SET_MM_MAP), layout, word(_MAP.size), word(0))
