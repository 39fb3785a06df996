"""Reads other processes' stacks with py-spy, which needs neither their GIL nor their help.

It runs as a process of its own, since a job often hangs on a file system, and so may whoever reads its files.
"""

import functools
import itertools
import json
import linecache
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil

from reconvene import log
from reconvene.diagnosis.frames import is_library, waits_for_peers
from reconvene.ipc import framing

AT_ONCE = 8
# A read can catch a stack as it changes.
TRIES = 3
# Of a worker and its descendants, so many are searched for a Python process.
MAX_PROCESSES = 8
MAX_FRAMES = 16
MAX_LINE = 160
# On a GPU, a collective returns at once, and a rank waits at the next of these.
_WAITS = re.compile(r"\.(wait|item|cpu|tolist|synchronize)\(\)")

Json = dict[str, Any]


@dataclass(frozen=True)
class StackDump:
    """Where one process's main thread is."""

    text: str = ""
    """The stack as it is shown, with few frames of libraries."""
    frames: tuple[tuple[str, int], ...] = ()
    """The file and line of every frame."""
    is_waiting: bool = False
    is_stopped: bool = False
    holds_gil: bool = False
    error: str = ""
    """Why the stack could not be read."""


def main(*pids: int) -> None:
    """Prints a line with the StackDump of each process, in their order."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for found in pool.map(_dump, pids):
            print(framing.encode(found).decode(), flush=True)


def _dump(pid: int) -> StackDump:
    """Reads the process, or if that is only a wrapper, the first Python process among its descendants."""
    error = "it has ended"
    with log.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in [worker, *worker.children(recursive=True)][:MAX_PROCESSES]:
            found = _main_thread(process.pid)
            if isinstance(found, dict):
                return _describe(found, is_stopped=process.status() == psutil.STATUS_STOPPED)
            error = found
        return StackDump(error=error, is_stopped=worker.status() == psutil.STATUS_STOPPED)
    return StackDump(error=error)


def _main_thread(pid: int) -> Json | str:
    """Returns what py-spy says of the main thread, or why that cannot be read."""
    if not (program := _py_spy()):
        return "py-spy is not installed"
    for _ in range(TRIES):
        done = subprocess.run(
            [program, "dump", "--json", "--nonblocking", f"--pid={pid}"], capture_output=True
        )
        complaint = (done.stderr or done.stdout).decode(errors="replace").strip().partition("\n")[0]
        if "Failed to find python version" in complaint:
            return "it is not a Python process"
        with log.suppress(ValueError, IndexError):
            threads: list[Json] = json.loads(done.stdout)
            return next((each for each in threads if each["os_thread_id"] == pid), threads[-1])
    return f"py-spy: {complaint[:MAX_LINE]}"


@functools.cache
def _py_spy() -> str | None:
    beside_us = [os.path.dirname(sys.executable), sysconfig.get_path("scripts", f"{os.name}_user")]
    return shutil.which("py-spy", path=os.pathsep.join([*beside_us, os.environ.get("PATH", "")]))


def _describe(thread: Json, *, is_stopped: bool) -> StackDump:
    frames = thread["frames"]  # The innermost comes first.
    lines = []
    for in_library, group in itertools.groupby(frames[::-1], lambda frame: is_library(frame["filename"])):
        adjacent = list(group)
        if not in_library:
            lines += [_line(frame, _source(frame)) for frame in adjacent]
        elif adjacent[-1] is frames[0]:
            lines.append(_line(frames[0], ""))
    waits_for_gpu = bool(frames and _WAITS.search(_source(frames[0])))
    return StackDump(
        text="\n".join(lines[-MAX_FRAMES:]),
        frames=tuple((frame["filename"], frame["line"]) for frame in frames),
        is_waiting=waits_for_peers([frame["filename"] for frame in frames]) or waits_for_gpu,
        is_stopped=is_stopped,
        holds_gil=thread["owns_gil"],
    )


def _line(frame: Json, source: str) -> str:
    """Describes a frame by its short path, which is the same on every host."""
    place = f"{frame['short_filename'] or frame['filename']}:{frame['line']} in {frame['name']}"
    return (f"{place}: {source}" if source else place)[:MAX_LINE]


def _source(frame: Json) -> str:
    return linecache.getline(frame["filename"], frame["line"]).strip()
