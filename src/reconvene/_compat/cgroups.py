"""Reads this process's control groups, in version 1 or 2."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path

from reconvene import log

# How many looks back a kill for memory still explains a death.
RECENT_LOOKS = 6
NO_LIMIT = 2**62  # Version 1 writes no limit as a huge one.
# In versions 2 and 1: the files with the limit and the usage, and how the keys in `memory.stat` begin.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def folders(controller: str, proc: Path = Path("/proc/self")) -> Iterator[Path]:
    """Yields the folders of our group and its ancestors, for this controller."""
    try:
        memberships = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (proc / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError as error:
        log.swallowed(error)
        return
    for _, controllers, group in memberships:
        for _, _, _, root, mount_point, *_, kind, _, options in mounts:
            has_controller = controller in controllers.split(",") and controller in options.split(",")
            if (kind == "cgroup" and has_controller) or (kind == "cgroup2" and not controllers):
                inside = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                yield from (mount_point / part for part in (inside, *inside.parents))


def room(proc: Path = Path("/proc/self")) -> int | None:
    """Returns the bytes that our groups may still take, with their file cache dropped, or None for any."""
    rooms = []
    for folder in folders("memory", proc):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = _number(folder / limit_file), _number(folder / usage_file)
            if limit is not None and usage is not None and limit < NO_LIMIT:
                cache = (
                    _number(folder / "memory.stat", f"{prefix}{age}_file ") for age in ("active", "inactive")
                )
                rooms.append(max(0, limit - usage + sum(filter(None, cache))))
    return min(rooms, default=None)


class MemoryKills:
    """Notices kills for lack of memory, which the kernel counts for each group without saying whose."""

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._folders = list(folders("memory", proc))
        counters = self._files("memory.events", "memory.oom_control")
        self._counter = next((path for path in counters if _number(path, "oom_kill ") is not None), None)
        self._seen = collections.deque([self._count()], RECENT_LOOKS)

    def look(self) -> None:
        """Notes the present count, and forgets the oldest."""
        self._seen.append(self._count())

    def evidence(self) -> str | None:
        """Returns None unless there has just been a kill, and else words for the limit, or "" without one."""
        if self._count() <= self._seen[0]:
            return None
        files = self._files("memory.max", "memory.limit_in_bytes")
        limits = [limit for limit in map(_number, files) if limit and limit < NO_LIMIT]
        return f"its control group may use {min(limits) / 2**20:,.0f} MiB" if limits else ""

    def _files(self, *names: str) -> list[Path]:
        return [folder / name for folder in self._folders for name in names]

    def _count(self) -> int:
        return (self._counter and _number(self._counter, "oom_kill ")) or 0


def _number(path: Path, key: str = "") -> int | None:
    with log.suppress(OSError):
        if found := re.search(rf"^{key}(\d+)$", path.read_text(), re.MULTILINE):
            return int(found[1])
    return None
