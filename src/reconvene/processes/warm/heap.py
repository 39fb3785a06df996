"""Keeps the garbage collector away from what was preloaded: in the imports, in workers, and as they end."""

import atexit
import contextlib
import gc
import io
import os
import stat
import sys
import types
import weakref
from collections.abc import Iterator

_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
# As it ends, Python empties the modules that are still held. That frees their contents without the collector.
_held: list[object] = []


@contextlib.contextmanager
def frozen_afterwards() -> Iterator[None]:
    """Imports make little garbage, and searching for it takes a tenth of their time."""
    thresholds = gc.get_threshold()
    paused = (0, *thresholds[1:])
    gc.set_threshold(*paused)
    ours, preloaded = _awaiting_finalizers(), set[int]()
    atexit.register(_thaw_if_it_would_show, preloaded)  # Before the libraries' handlers, to run after them.
    yield
    if gc.get_threshold() == paused:
        gc.set_threshold(*thresholds)
    preloaded |= _awaiting_finalizers().keys() - ours.keys()
    leave_operators_registered()
    gc.freeze()  # Else each worker's first collection copies every page.


def leave_operators_registered() -> None:
    """At exit torch would take each out of its tables, which end with the process anyway."""
    for finalizer, info in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if getattr(info.func, "__module__", "") == "torch.library":
            finalizer.atexit = False


def _thaw_if_it_would_show(preloaded: set[int]) -> None:
    """Collecting torch's objects is most of a worker's exit, and only frees what hangs on their cycles."""
    if preloaded or _awaiting_finalizers() or _has_files_open():
        gc.unfreeze()
    else:
        _held.extend([_held, *sys.modules.values()])  # Itself too, or emptying this module would let go.


def _awaiting_finalizers() -> dict[int, object]:
    """By id, among the objects that are not frozen."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if any("__del__" in vars(b) for b in kind.__mro__)}
    return {id(each): each for each in objects if type(each) in kinds and not _is_spent(each)}


def _is_spent(thing: object) -> bool:
    """Its finalizer would do nothing that shows."""
    if type(thing) is types.GeneratorType:
        return not thing.gi_suspended
    if type(thing) in _FILES:
        with contextlib.suppress(ValueError):  # It is detached.
            return thing.closed  # type: ignore[attr-defined, no-any-return]
    return type(thing) in (io.BytesIO, io.StringIO)


def _has_files_open() -> bool:
    """Compiled code may write them as its objects are freed. Those with no name have no later reader."""
    try:
        descriptors = [descriptor for descriptor in map(int, os.listdir("/proc/self/fd")) if descriptor > 2]
    except OSError:
        return True
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and status.st_nlink:
                return True
    return False
