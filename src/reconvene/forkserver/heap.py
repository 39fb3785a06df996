"""Keeps the garbage collector and exit handlers from spending time on what was preloaded."""

import atexit
import contextlib
import gc
from collections.abc import Iterator

from reconvene._compat.torch import warm_start


@contextlib.contextmanager
def frozen_afterwards() -> Iterator[None]:
    """Pauses the collector, which would take a tenth of the imports' time, and freezes what they make."""
    thresholds = gc.get_threshold()
    paused = (0, *thresholds[1:])
    gc.set_threshold(*paused)
    # Frozen objects must be finalized at exit too. Exit handlers run in reverse, so this follows libraries'.
    atexit.register(gc.unfreeze)
    yield
    leave_operators_registered()
    gc.freeze()  # Else each worker's first collection copies every page.
    if gc.get_threshold() == paused:
        gc.set_threshold(*thresholds)


def leave_operators_registered() -> None:
    """Keeps torch from taking each operator out of its tables at exit, since those end with the process."""
    for finalizer in warm_start.operator_finalizers():
        finalizer.atexit = False
