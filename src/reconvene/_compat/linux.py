"""What only Linux can do. Elsewhere a job runs on one node, with cold starts and without recovery."""

import ctypes
import os
import sys
import tempfile
from pathlib import Path

from reconvene import log

IS_LINUX = sys.platform == "linux"

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
PR_SET_PTRACER = 0x59616D61

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None)
# conda-forge's Python is built for a C library so old that it lacks `os.memfd_create`.
_memfd_create = getattr(_libc, "memfd_create", None)


def prctl(option: int, argument: int | bytes) -> None:
    """Sets one of this process's `PR_SET_` options. Other systems have none of them."""
    if IS_LINUX:
        _libc.prctl(option, argument if isinstance(argument, bytes) else ctypes.c_ulong(argument))


def memory_file(name: str) -> int:
    """Returns the descriptor of a new file without a path, whose link in /proc contains the name.

    The file is in memory if the system has such files, and otherwise in the temporary folder.
    """
    descriptor: int = _memfd_create(name.encode(), _MFD_CLOEXEC) if _memfd_create else -1
    if descriptor < 0:
        descriptor, path = tempfile.mkstemp(prefix=name)
        os.unlink(path)
    return descriptor


def process_identity(pid: int) -> str:
    """Returns a name that no other process has on any machine, or "" where /proc does not give one."""
    with log.suppress(OSError):
        return f"{_machine()} {pid} {_status(pid)[1]}"
    return ""


def has_ended(name: str) -> bool:
    """Tells whether a process is known to have ended. Nothing is known of one on another machine."""
    try:
        machine, pid, started = name.split()
        if machine != _machine():
            return False
        os.kill(int(pid), 0)  # /proc may hide other users' processes, so only this shows that one is gone.
        state, now_started = _status(int(pid))
    except ProcessLookupError as error:
        log.swallowed(error)
        return True
    except (OSError, ValueError) as error:
        log.swallowed(error)
        return False
    return state == "Z" or now_started != started


def _machine() -> str:
    """Returns a name for the kernel and the namespace within which process ids mean the same."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def _status(pid: int) -> tuple[str, str]:
    """Returns a process's state, and its start in ticks since boot, which setting the clock does not move."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
