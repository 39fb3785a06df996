"""Keeps a worker that ends, or destroys a group, right after a collective from aborting.

Gloo's thread lets go of a collective's tensors and callbacks after waking the script, and needs the GIL for
that. If Python has begun to finalize by then, it ends that thread. If a callback has become the group's last
holder, the thread joins itself. Either way C++ aborts the process.
"""

import time

from reconvene._compat.torch import warm_start

PAUSE = 0.001
# A thread that is busy for longer is in a collective that the script has left behind.
DEADLINE = 2.0


def wait_until_idle() -> None:
    """Waits until none of Gloo's threads runs."""
    give_up = time.monotonic() + DEADLINE
    # One that waits for the GIL seems idle too, but each look hands the GIL over, so the next one tells.
    while (_any_runs() or _any_runs()) and time.monotonic() < give_up:
        time.sleep(PAUSE)


def _any_runs() -> bool:
    return any(thread.is_running for thread in warm_start.gloo_threads())
