"""Reads what a process's threads have done so far, from the kernel's counters. That costs them nothing."""

import os
import re
from typing import NamedTuple

from reconvene import log
from reconvene._compat.torch import thread_names

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_MOVED = re.compile(rb"^[rw]char: (\d+)", re.MULTILINE)
_SLEEPS = re.compile(rb"^voluntary_ctxt_switches:\s+(\d+)", re.MULTILINE)
_MAX_FILE = 16 * 1024


class Usage(NamedTuple):
    """The totals of a thread, or of a process with its descendants."""

    bytes_moved: int = 0
    cpu_time: float = 0.0
    sleeps: int = 0
    """How often the thread has blocked."""
    page_faults: int = 0
    bytes_written: int = 0


class TorchThreads(NamedTuple):
    """What the threads that torch has started in a process show."""

    bytes_moved: int = 0
    """The total of those that work only when the script asks them to."""
    uses_cuda: bool = False


def of_thread(pid: int, thread: int) -> Usage | None:
    """Returns one thread's totals, or None if it has ended or the system does not tell."""
    with log.suppress(OSError, IndexError):
        fields = _read(pid, thread, "stat").rpartition(b")")[2].split()
        sleeps = sum(map(int, _SLEEPS.findall(_read(pid, thread, "status"))))
        cpu_time = (int(fields[11]) + int(fields[12])) * _TICK
        read, written = _bytes_moved(pid, thread)
        return Usage(read + written, cpu_time, sleeps, int(fields[7]) + int(fields[9]), written)
    return None


def of_torch_threads(pid: int) -> TorchThreads:
    """Returns what torch's threads in a process show."""
    moved, uses_cuda = 0, False
    with log.suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            with log.suppress(OSError):
                name = _read(pid, thread, "comm")
                uses_cuda |= name.startswith(thread_names.CUDA)
                if name.startswith(thread_names.WORKING_FOR_THE_SCRIPT):
                    moved += sum(_bytes_moved(pid, thread))
    return TorchThreads(moved, uses_cuda)


def _bytes_moved(pid: int, thread: int) -> tuple[int, int]:
    """Returns how much a thread has read, and how much it has written."""
    with log.suppress(OSError, ValueError):  # A kernel may be built without these counters.
        read, written = map(int, _MOVED.findall(_read(pid, thread, "io")))
        return read, written
    return 0, 0


def _read(pid: int, thread: int, name: str) -> bytes:
    with open(f"/proc/{pid}/task/{thread}/{name}", "rb", buffering=0) as file:
        return file.read(_MAX_FILE)
