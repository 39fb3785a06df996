"""Reads other processes' stacks with py-spy, which needs neither their GIL nor their help.

It runs as a process of its own, since a job often hangs on a file system, and so may whoever reads its files.
"""

import enum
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
import textwrap
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import psutil

from reconvene import log
from reconvene._compat.torch.frames import LOADER_WORKERS
from reconvene.diagnosis.frames import is_library, waits_for_peers
from reconvene.ipc import framing

AT_ONCE = 8
# A read can catch a stack as it changes.
TRIES = 3
# Of a worker and its descendants, so many are searched for a Python process.
MAX_PROCESSES = 8
# A node may have hundreds of DataLoader workers. None is read once the dump has taken so many seconds.
LOADER_SEARCH = 4.0
MAX_FRAMES = 16
MAX_LINE = 160
# On a GPU, a collective returns at once, and a rank waits at the next of these.
_WAITS = re.compile(r"\.(wait|item|cpu|tolist|synchronize)\(\)")
# A thread that is in one of these waits for other threads or processes to do its work, or runs an event loop.
_HELPERS = re.compile(
    r"/(concurrent/futures/\w+\.py|asyncio/\w+\.py|multiprocessing/pool\.py):|/threading\.py:(join|_shutdown)$"
)
_CHILDREN = re.compile(r"/(subprocess\.py|multiprocessing/(process|spawn)\.py):")
_WAITS_FOR_CHILD = re.compile(r"\bos\.(system|wait\w*)\(|(?<!\bsys)\.std(out|err)\b")
_QUEUES = re.compile(r"/(queue\.py:get$|multiprocessing/(queues|connection)\.py:)")
_SLEEPS = re.compile(r"\bsleep\(")
# Where our own code waits for other ranks, outside any collective.
_OUR_WAITS = (
    "reconvene/recovery/gloo.py:_build",
    "reconvene/recovery/step_agreement.py:is_at",
    "reconvene/worker/client.py:_wait_for",
)
_CALLER = "reconvene/launching/rank_protocol.py:call"

Json = dict[str, Any]


class Awaited(enum.StrEnum):
    """What a main thread waits for, as its stack shows. It decides which signs count as progress."""

    NO_ONE = enum.auto()
    PEERS = enum.auto()
    """It is in a collective, or waits for a GPU, which may be in one."""
    PEERS_IN_PYTHON = enum.auto()
    """It wakes now and then while it waits for them, and may say so."""
    HELPERS = enum.auto()
    """These are its process's other threads, or its children."""
    CHILDREN = enum.auto()
    ITEM = enum.auto()
    """It is to come through a queue, as a DataLoader's batches do."""
    CLOCK = enum.auto()
    """It sleeps, as a loop that polls mostly does."""
    CALLER = enum.auto()
    """That is the program which has called `rc.launch`, or runs the tests."""


@dataclass(frozen=True)
class StackDump:
    """Where one process's main thread is."""

    text: str = ""
    """The stack as it is shown, with few frames of libraries."""
    frames: tuple[tuple[str, int], ...] = ()
    """The file and line of every frame."""
    awaits: Awaited = Awaited.NO_ONE
    pid: int = 0
    """The Python process, which may be a descendant of the one that was asked for."""
    is_running: bool = False
    is_stopped: bool = False
    holds_gil: bool = False
    error: str = ""
    """Why the stack could not be read."""

    @property
    def is_waiting(self) -> bool:
        """Tells whether the thread waits for other ranks."""
        return self.awaits in (Awaited.PEERS, Awaited.PEERS_IN_PYTHON)

    def has_moved_from(self, earlier: "StackDump") -> bool:
        """Tells whether the thread is elsewhere now. A loop that spins on two lines is at one place."""
        if not (self.frames and earlier.frames) or self.frames[1:] != earlier.frames[1:]:
            return self.frames != earlier.frames
        (file, line), (earlier_file, earlier_line) = self.frames[0], earlier.frames[0]
        spins = self.holds_gil and earlier.holds_gil
        return file != earlier_file or abs(line - earlier_line) > (1 if spins else 0)


def main(*pids: int) -> None:
    """Prints a line with the StackDump of each process, in their order."""
    _print_each(_dump, pids)


def main_with_loaders(*pids: int) -> None:
    """Does what `main` does, and adds the DataLoader workers' stacks, which only a report needs."""
    deadline = time.monotonic() + LOADER_SEARCH
    _print_each(lambda pid: _with_loader_worker(_dump(pid), deadline), pids)


def _print_each(read: Callable[[int], StackDump], pids: Iterable[int]) -> None:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for found in pool.map(read, pids):
            print(framing.encode(found).decode(), flush=True)


def _dump(pid: int) -> StackDump:
    """Reads the process, or if that is only a wrapper, the first Python process among its descendants."""
    error = "it has ended"
    with log.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in [worker, *worker.children(recursive=True)][:MAX_PROCESSES]:
            found = _main_thread(process.pid)
            if isinstance(found, dict):
                return _describe(found, process.pid, is_stopped=process.status() == psutil.STATUS_STOPPED)
            error = found
        return StackDump(error=error, is_stopped=worker.status() == psutil.STATUS_STOPPED)
    return StackDump(error=error)


def _with_loader_worker(found: StackDump, deadline: float) -> StackDump:
    """Adds the stack of a busy DataLoader worker, if the process waits for an item and has such a worker."""
    if found.awaits is Awaited.ITEM:
        with log.suppress(psutil.Error):
            for child in psutil.Process(found.pid).children(recursive=True):
                if time.monotonic() > deadline:
                    break
                if isinstance(thread := _main_thread(child.pid), dict) and (frames := _loading(thread)):
                    stack = textwrap.indent(_text(frames), "  ")
                    return replace(found, text=f"{found.text}\nits DataLoader worker is here:\n{stack}")
    return found


def _loading(thread: Json) -> list[Json]:
    """Returns the frames that a DataLoader worker's loop has called, unless it only waits for an order."""
    frames = thread["frames"]
    called = list(itertools.takewhile(lambda frame: not frame["filename"].endswith(LOADER_WORKERS), frames))
    is_busy = 0 < len(called) < len(frames) and not _QUEUES.search(f"{called[-1]['filename']}:")
    return called if is_busy else []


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


def _describe(thread: Json, pid: int, *, is_stopped: bool) -> StackDump:
    frames = thread["frames"]  # The innermost comes first.
    return StackDump(
        text=_text(frames),
        frames=tuple((frame["filename"], frame["line"]) for frame in frames),
        awaits=_awaited(frames) if frames else Awaited.NO_ONE,
        pid=pid,
        is_running=thread["active"],
        is_stopped=is_stopped,
        holds_gil=thread["owns_gil"],
    )


def _text(frames: list[Json]) -> str:
    """Describes the script's own frames, and the innermost one even if that is a library's."""
    lines = []
    for in_library, group in itertools.groupby(frames[::-1], _is_in_library):
        adjacent = list(group)
        if not in_library:
            lines += [_line(frame, _source(frame)) for frame in adjacent]
        elif adjacent[-1] is frames[0]:
            lines.append(_line(frames[0], ""))
    return "\n".join(lines[-MAX_FRAMES:])


def _awaited(frames: list[Json]) -> Awaited:
    files, source = [frame["filename"] for frame in frames], _source(frames[0])
    # Only the calls below the script's innermost line count, as all of a script may run in an event loop.
    in_libraries = itertools.takewhile(_is_in_library, frames)
    below = [f"{each['filename']}:{each['name'].rpartition('.')[2]}" for each in in_libraries]
    if any(place.endswith(_CALLER) for place in below):
        return Awaited.CALLER
    if waits_for_peers(files) or any(place.endswith(_OUR_WAITS) for place in below):
        return Awaited.PEERS_IN_PYTHON if files[0].endswith("/threading.py") else Awaited.PEERS
    if any(map(_HELPERS.search, below)):
        return Awaited.HELPERS
    if any(map(_CHILDREN.search, below)) or _WAITS_FOR_CHILD.search(source):
        return Awaited.CHILDREN
    if any(map(_QUEUES.search, below)):
        return Awaited.ITEM
    if _SLEEPS.search(source):
        return Awaited.CLOCK
    return Awaited.PEERS if _WAITS.search(source) else Awaited.NO_ONE


def _is_in_library(frame: Json) -> bool:
    return is_library(frame["filename"])


def _line(frame: Json, source: str) -> str:
    """Describes a frame by its short path, which is the same on every host."""
    place = f"{frame['short_filename'] or frame['filename']}:{frame['line']} in {frame['name']}"
    return (f"{place}: {source}" if source else place)[:MAX_LINE]


def _source(frame: Json) -> str:
    return linecache.getline(frame["filename"], frame["line"]).strip()
