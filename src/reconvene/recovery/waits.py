"""Tells from the stacks that a script is blocked on a collective.

torch's flight recorder cannot: it has no Gloo before 2.8, is off by default in 2.8 and 2.9, and from 2.16
lists an operation that has failed as one that is still running.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from reconvene import log
from reconvene._compat import cpython
from reconvene.diagnosis.frames import COLLECTIVES

# These also compute, so a thread is blocked there only if it uses no CPU.
_BACKWARD, _OPERATORS = "torch/autograd/graph.py", "torch/_ops.py"


def show_waits(after_wait: Callable[[], None]) -> None:
    """Gives `wait` a frame, and a check of its result.

    Nothing but that frame tells that a script is blocked on an asynchronous operation.
    """
    real_wait, real_future_wait = dist.Work.wait, torch._C.Future.wait

    @functools.wraps(real_wait)
    def wait(*arguments: Any, **keywords: Any) -> Any:
        result = real_wait(*arguments, **keywords)
        after_wait()
        return result

    @functools.wraps(real_future_wait)
    def wait_for_future(future: Any) -> Any:
        result = real_future_wait(future)
        after_wait()
        return result

    dist.Work.wait = wait  # type: ignore[method-assign]
    torch._C.Future.wait = wait_for_future  # type: ignore[method-assign, assignment]


class Stalls:
    """Finds a thread that stands still where torch waits for peers. After a cut, it would wait for ever."""

    def __init__(self) -> None:
        self._earlier: set[tuple[int, ...]] = set()

    def look(self, trainer: int) -> tuple[int, ...] | None:
        """Returns the place of a thread that has neither moved nor computed since the last look.

        `trainer` is the thread that runs the elastic function.
        """
        ticks, on_devices = _cpu_ticks()
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        places: set[tuple[int, ...]] = {
            (ident, id(frame), frame.f_lasti, ticks.get(native_ids.get(ident) or 0, 0) + on_devices)
            for ident, frame in cpython.current_frames().items()
            if ident != threading.get_ident() and _may_wait_for_peers(frame.f_code, ident == trainer)
        }
        earlier, self._earlier = self._earlier, places
        return min(places & earlier, default=None)


def _may_wait_for_peers(code: CodeType, is_trainer: bool) -> bool:
    if code.co_name == "wait_for_future" or code.co_filename.endswith(_OPERATORS):
        return is_trainer  # The script's other threads may wait there for anything.
    return code.co_filename.endswith((*COLLECTIVES, _BACKWARD))


def _cpu_ticks() -> tuple[dict[int, int], int]:
    """Returns each thread's CPU time, and the sum for those that run `backward` while its caller sleeps."""
    ticks, on_devices = {}, 0
    for task in Path("/proc/self/task").iterdir():
        with log.suppress(OSError):
            name, _, fields = (task / "stat").read_bytes().rpartition(b")")
            ticks[int(task.name)] = used = sum(map(int, fields.split()[11:13]))
            on_devices += used * (b"(pt_autograd" in name)
    return ticks, on_devices
