"""What only Linux can do. Elsewhere a job runs on one node, with cold starts and without recovery."""

import ctypes
import errno
import mmap
import os
import re
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from reconvene import log

IS_LINUX = sys.platform == "linux"

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
PR_SET_PTRACER = 0x59616D61

_CREDENTIALS = struct.Struct("iII")
_MFD_CLOEXEC = 1
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_PF_EXITING = 0x4
libc = ctypes.CDLL(None)
_unread_siginfo = ctypes.create_string_buffer(128)
# conda-forge's Python is built for a C library so old that it lacks `os.memfd_create`.
_memfd_create = getattr(libc, "memfd_create", None)


class NativeThread(NamedTuple):
    """A thread as the kernel knows it."""

    id: int
    name: str
    is_running: bool
    is_exiting: bool


def thread_ids() -> list[int]:
    """Returns the native ids of this process's threads. Raises OSError without /proc."""
    return [int(name) for name in os.listdir("/proc/self/task")]


def thread_count() -> int:
    """Returns how many threads this process has, several times faster than listing them."""
    return os.stat("/proc/self/task").st_nlink - 2


def threads() -> Iterator[NativeThread]:
    """Yields those of this process's threads that /proc shows. Each read lets go of the GIL."""
    with log.suppress(OSError):
        for thread in thread_ids():
            with log.suppress(OSError):  # It has just ended.
                name, fields = _stat(f"self/task/{thread}")
                yield NativeThread(thread, name, fields[0] in "RD", bool(int(fields[6]) & _PF_EXITING))


def has_children() -> bool:
    """Tells whether this process has a child, also one that has ended, whose status it leaves to be read."""
    return not libc.waitid(os.P_ALL, 0, _unread_siginfo, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def reap_children() -> None:
    """Reaps the children that have ended."""
    while libc.waitpid(-1, None, os.WNOHANG) > 0:
        pass


def children_of(parent: int) -> Iterator[int]:
    """Yields the pids of a process's children."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with log.suppress(OSError):
            if int(_stat(name)[1][1]) == parent:
                yield int(name)


def open_files(pid: int) -> Iterator[str]:
    """Yields what each of a process's descriptors links to in /proc, as far as that can be read."""
    with log.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with log.suppress(OSError):  # It has just been closed.
                yield os.readlink(f"/proc/{pid}/fd/{descriptor}")


def unix_socket_paths() -> dict[str, Path]:
    """Returns the path of each Unix socket that has one, by its name in `open_files`."""
    with log.suppress(OSError):
        rows = re.findall(rb" (\d+) (/.*)", Path("/proc/net/unix").read_bytes())
        return {f"socket:[{int(inode)}]": Path(os.fsdecode(path)) for inode, path in rows}
    return {}


def process_behind(connection: socket.socket) -> tuple[int, int]:
    """Returns the pid and the user id at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid, user


def prctl(option: int, argument: int | bytes) -> None:
    """Sets one of this process's `PR_SET_` options. Other systems have none of them."""
    if IS_LINUX:
        libc.prctl(option, argument if isinstance(argument, bytes) else ctypes.c_ulong(argument))


def populate(address: int, size: int, *, to_write: bool = True) -> None:
    """Makes the pages of this range present, and keeps their contents. Before Linux 5.14 it does nothing."""
    if IS_LINUX:
        start = address - address % mmap.PAGESIZE
        advice = _MADV_POPULATE_WRITE if to_write else _MADV_POPULATE_READ
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), advice)


def available_memory() -> int | None:
    """Returns the bytes that the kernel could give out without swapping, or None if it does not say."""
    with log.suppress(OSError):
        if found := re.search(r"^MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return None


def memory_file(name: str) -> int:
    """Returns the descriptor of a new file without a path, whose link in /proc contains the name.

    The file is in memory if the system has such files, and otherwise in the temporary folder.
    """
    descriptor: int = _memfd_create(name.encode(), _MFD_CLOEXEC) if _memfd_create else -1
    if descriptor < 0:
        descriptor, path = tempfile.mkstemp(prefix=name)
        os.unlink(path)
    return descriptor


def held_path(descriptor: int, name: str) -> str:
    """Returns the text with which another process can open a `memory_file` of this one."""
    return f"/proc/{os.getpid()}/fd/{descriptor} {name}"


def open_held(held: str, flags: int) -> int:
    """Opens the file that a `held_path` names. Raises OSError if this process cannot reach it."""
    path, _, name = held.partition(" ")
    if not (name and name in os.readlink(path)):  # In another namespace, that is some other process's file.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return os.open(path, flags)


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
    _, fields = _stat(str(pid))
    return fields[0], fields[19]


def _stat(task: str) -> tuple[str, list[str]]:
    """Returns the name of a process or thread, and the fields that follow it in its `stat` file."""
    with open(f"/proc/{task}/stat", "rb", buffering=0) as file:
        name, _, fields = file.read().decode(errors="replace").partition("(")[2].rpartition(")")
    return name, fields.split()
