"""Names a process so that another one on the same machine can later prove that it has ended."""

import contextlib
import os
from pathlib import Path


def name_of(pid: int) -> str:
    """Returns a name that no other process has on any machine, or "" where /proc does not give one."""
    with contextlib.suppress(OSError):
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
    except ProcessLookupError:
        return True
    except (OSError, ValueError):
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
