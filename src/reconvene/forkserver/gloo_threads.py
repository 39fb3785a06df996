"""Keeps a worker that ends, or destroys a group, right after a collective from aborting.

Gloo's thread lets go of a collective's tensors and callbacks after waking the script, and needs the GIL for
that. If Python has begun to finalize by then, it ends that thread. If a callback has become the group's last
holder, the thread joins itself. Either way C++ aborts the process.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

from reconvene import log
from reconvene._compat.torch.wrapping import wrap

_RUNNING = (b"(pt_gloo_runloop) R", b"(pt_gloo_runloop) D")
PAUSE = 0.001
# One that is busy for longer is in a collective that the script has left behind.
DEADLINE = 2.0


def wait_before_destroying() -> None:
    wrap("destroy_process_group", _once_idle)


def _once_idle(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        wait_until_idle()
        return function(*arguments, **keywords)

    return call


def wait_until_idle() -> None:
    """One that waits for the GIL seems idle too, but each look hands the GIL over, so the next one tells."""
    give_up = time.monotonic() + DEADLINE
    while (_any_runs() or _any_runs()) and time.monotonic() < give_up:
        time.sleep(PAUSE)


def _any_runs() -> bool:
    with log.suppress(OSError):
        return any(map(_runs, os.listdir("/proc/self/task")))
    return False


def _runs(thread: str) -> bool:
    with log.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb", buffering=0) as file:
        return file.read(64).partition(b" ")[2].startswith(_RUNNING)
    return False
