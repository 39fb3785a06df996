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

from reconvene import log
from reconvene._compat import cpython
from reconvene._compat.torch import c10d, frames
from reconvene.diagnosis.frames import COLLECTIVES


def wrap_waits(after_wait: Callable[[], None]) -> None:
    """Gives torch's `wait` a frame in this file, and calls `after_wait` whenever it returns.

    Nothing but that frame tells that a script is blocked on an asynchronous operation.
    """
    frames.probe()
    work_class, future_class = c10d.waitable_classes()
    real_wait, real_future_wait = work_class.wait, future_class.wait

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

    work_class.wait, future_class.wait = wait, wait_for_future


class StallFinder:
    """Finds a thread that stands still where torch waits for peers. After a cut, it would wait for ever."""

    def __init__(self) -> None:
        self._earlier: set[tuple[int, ...]] = set()

    def find(self, script_thread: int) -> tuple[int, ...] | None:
        """Returns the position of a thread that has neither moved nor computed since the last call."""
        # `backward` and the operators also compute, so a thread is blocked there only if it uses no CPU.
        ticks, on_devices = _cpu_ticks()
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        positions: set[tuple[int, ...]] = {
            (ident, id(frame), frame.f_lasti, ticks.get(native_ids.get(ident) or 0, 0) + on_devices)
            for ident, frame in cpython.current_frames().items()
            if ident != threading.get_ident() and _may_wait_for_peers(frame.f_code, ident == script_thread)
        }
        earlier, self._earlier = self._earlier, positions
        return min(positions & earlier, default=None)


def is_on_future(code: CodeType) -> bool:
    """Tells whether a thread whose innermost frame runs this code waits for one of torch's futures."""
    return code.co_name == "wait_for_future"


def _may_wait_for_peers(code: CodeType, is_script_thread: bool) -> bool:
    if is_on_future(code) or code.co_filename.endswith(frames.OPERATORS):
        return is_script_thread  # The script's other threads may wait there for anything.
    return code.co_filename.endswith((*COLLECTIVES, frames.BACKWARD))


def _cpu_ticks() -> tuple[dict[int, int], int]:
    """Returns each thread's CPU time, and the sum for those that run `backward` while its caller sleeps."""
    ticks, on_devices = {}, 0
    for task in Path("/proc/self/task").iterdir():
        with log.suppress(OSError):
            name, _, fields = (task / "stat").read_bytes().rpartition(b")")
            ticks[int(task.name)] = used = sum(map(int, fields.split()[11:13]))
            if b"(" + frames.AUTOGRAD_THREAD in name:
                on_devices += used
    return ticks, on_devices
