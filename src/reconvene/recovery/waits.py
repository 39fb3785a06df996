"""Tells from the stacks that a script is blocked on a collective.

torch's flight recorder cannot: it has no Gloo before 2.8, is off by default in 2.8 and 2.9, and from 2.16
lists an operation that has failed as one that is still running.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from reconvene.processes.places import COLLECTIVES

# The last two also compute, so a thread is blocked there only if it uses no CPU.
_MAY_WAIT = (*COLLECTIVES, "torch/autograd/graph.py", "torch/_ops.py")


def show_waits(after_wait: Callable[[], None]) -> None:
    """Gives `wait` a frame, and a check of its result.

    Nothing but that frame tells that a script is blocked on an asynchronous operation.
    """
    for kind in (dist.Work, torch._C.Future):
        kind.wait = _with_frame(kind.wait, after_wait)  # type: ignore[method-assign]


def _with_frame(real: Callable[..., Any], after_wait: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(real)
    def wait(*arguments: Any, **keywords: Any) -> Any:
        result = real(*arguments, **keywords)
        after_wait()
        return result

    return wait


class Stalls:
    """Finds a thread that stands still where torch waits for peers. After a cut, it would wait for ever."""

    def __init__(self) -> None:
        self._earlier: set[tuple[int, ...]] = set()

    def look(self) -> tuple[int, ...] | None:
        """Returns the place of a thread that has neither moved nor computed since the last look."""
        ticks, on_devices = _cpu_ticks()
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        places: set[tuple[int, ...]] = {
            (ident, id(frame), frame.f_lasti, ticks.get(native_ids.get(ident) or 0, 0) + on_devices)
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident() and frame.f_code.co_filename.endswith(_MAY_WAIT)
        }
        earlier, self._earlier = self._earlier, places
        return min(places & earlier, default=None)


def _cpu_ticks() -> tuple[dict[int, int], int]:
    """Returns each thread's CPU time, and the sum for those that run `backward` while its caller sleeps."""
    ticks, on_devices = {}, 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name, _, fields = (task / "stat").read_bytes().rpartition(b")")
            ticks[int(task.name)] = used = sum(map(int, fields.split()[11:13]))
            on_devices += used * (b"(pt_autograd" in name)
    return ticks, on_devices
