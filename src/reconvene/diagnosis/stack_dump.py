"""Reads other processes' stacks with py-spy, which needs neither their GIL nor their help.

It is a process of its own, since a job often hangs on a file system, and so may whoever reads its files.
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
from typing import Any

import psutil

from reconvene import log
from reconvene.diagnosis import frames as frame_kinds

AT_ONCE = 8
# A read can catch a stack as it changes.
TRIES = 3
MAX_WRAPPED = 8
MAX_FRAMES = 16
MAX_LINE = 160
# On a GPU, a collective returns at once, and a rank waits at the next of these.
_WAITS = re.compile(r"\.(wait|item|cpu|tolist|synchronize)\(\)")

Json = dict[str, Any]


def main() -> None:
    """A line of JSON for each pid among the arguments, in their order."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for found in pool.map(_look_at, map(int, sys.argv[1:])):
            print(json.dumps(found), flush=True)


def _look_at(pid: int) -> Json:
    """Or at the first Python process among its descendants, if it is only a wrapper."""
    trouble = "it has ended"
    with log.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in [worker, *worker.children(recursive=True)][:MAX_WRAPPED]:
            found = _read(process.pid)
            if isinstance(found, dict):
                return {**_described(found), "is_stopped": process.status() == psutil.STATUS_STOPPED}
            trouble = found
        return {"trouble": trouble, "is_stopped": worker.status() == psutil.STATUS_STOPPED}
    return {"trouble": trouble}


def _read(pid: int) -> Json | str:
    """The main thread, or why it cannot be read."""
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


def _described(thread: Json) -> Json:
    frames = thread["frames"]
    is_waiting = frame_kinds.waits_for_peers([frame["filename"] for frame in frames])
    lines = []
    for is_library, group in itertools.groupby(
        frames[::-1], lambda frame: frame_kinds.is_library(frame["filename"])
    ):
        run = list(group)
        is_on_top = run[-1] is frames[0]
        lines += [_line(frame, is_library) for frame in (run[-1:] * is_on_top if is_library else run)]
    return {
        "stack": "\n".join(lines[-MAX_FRAMES:]),
        "exact": [(frame["filename"], frame["line"]) for frame in frames],
        "is_waiting": is_waiting or bool(frames and _WAITS.search(_source(frames[0]))),
        "holds_gil": thread["owns_gil"],
    }


def _line(frame: Json, is_library: bool) -> str:
    """With a short path, which is the same on every host."""
    place = f"{frame['short_filename'] or frame['filename']}:{frame['line']} in {frame['name']}"
    source = "" if is_library else _source(frame)
    return (f"{place}: {source}" if source else place)[:MAX_LINE]


def _source(frame: Json) -> str:
    return linecache.getline(frame["filename"], frame["line"]).strip()
