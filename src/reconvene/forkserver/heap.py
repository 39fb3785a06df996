"""Keeps the garbage collector away from what was preloaded: in the imports, in workers, and as they end."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import socket
import stat
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator

from reconvene import log
from reconvene._compat import cpython
from reconvene.forkserver.gc_scan import Census
from reconvene.ipc.framing import LifelongSocket

_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
# The preloaded modules, if nothing in them has a finalizer. Python empties those that are still held at its
# end, which frees their contents without the collector.
_held: list[object] = []


@contextlib.contextmanager
def frozen_afterwards(take_stock: Callable[[Census], None]) -> Iterator[None]:
    """Imports make little garbage, and searching for it all along takes a tenth of their time."""
    thresholds = gc.get_threshold()
    paused = (0, *thresholds[1:])
    gc.set_threshold(*paused)
    ours = _awaiting_finalizers(Census())
    atexit.register(_thaw_unless_it_would_not_show)  # Before the libraries' handlers, to run after them.
    yield
    take_stock(census := Census())
    main = sys.modules["__main__"]
    with log.suppress(Exception):  # A library's metaclass may keep us from telling.
        if _awaiting_finalizers(census).keys() <= ours.keys() and not _has_nanobind():
            # Itself too, or emptying this module would let go of the rest.
            _held.extend([_held, *(module for module in sys.modules.values() if module is not main)])
    del census
    leave_operators_registered()
    gc.freeze()  # Else each worker's first collection copies every page.
    if gc.get_threshold() == paused:
        gc.set_threshold(*thresholds)
    # Tracking them anew takes them out of the frozen heap, or no cycle through them would be freed.
    for scripts_own in (main, vars(main)):
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(scripts_own))
        ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(scripts_own))


def leave_operators_registered() -> None:
    """At exit torch would take each out of its tables, which end with the process anyway."""
    for finalizer, info in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if getattr(info.func, "__module__", "") == "torch.library":
            finalizer.atexit = False


def _thaw_unless_it_would_not_show() -> None:
    """Collecting torch's objects is most of a worker's exit, and only frees what hangs on their cycles."""
    with log.suppress(Exception):
        if _held and not (_has_other_threads() or _has_files_open() or _awaiting_finalizers(Census())):
            return
    _held.clear()
    gc.unfreeze()


def _has_nanobind() -> bool:
    """Tells whether a library such as triton would list its objects as leaks, unless they are collected."""
    return any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type))


def _has_other_threads() -> bool:
    """Listing all objects would break a tuple that one of them is building."""
    ours = sum(thread.name.startswith("reconvene-") for thread in threading.enumerate())
    return len(cpython.current_frames()) > 1 + ours


def _awaiting_finalizers(census: Census) -> dict[int, object]:
    """By id."""
    found = census.instances(lambda kind: any("__del__" in vars(base) for base in kind.__mro__))
    return {id(each): each for each in found if not _is_spent(each)}


def _is_spent(thing: object) -> bool:
    """Its finalizer would do nothing that shows."""
    if type(thing) is types.GeneratorType:
        return not thing.gi_suspended
    if type(thing) is socket.socket:
        return thing.fileno() < 0
    if type(thing) in _FILES:
        with log.suppress(ValueError):  # It is detached.
            return thing.closed  # type: ignore[attr-defined, no-any-return]
    return type(thing) in (io.BytesIO, io.StringIO, LifelongSocket)


def _has_files_open() -> bool:
    """Compiled code may write them as its objects are freed. Those with no name have no later reader."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with log.suppress(OSError):
            if descriptor > 2 and stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and status.st_nlink:
                return True
    return False
