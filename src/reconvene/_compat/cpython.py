"""The private names of CPython that workers, ranks and the fork server rely on."""

import _imp
import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import ctypes
import gc
import logging
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

from reconvene._compat import require

require(sys, "_current_frames", feature="reconvene")
require(threading, "_shutdown", "_register_atexit", "_threading_atexits", feature="reconvene")
require(_thread, "interrupt_main", feature="reconvene")
require(atexit, "_run_exitfuncs", feature="reconvene")
require(_signal, "pthread_sigmask", feature="reconvene")

# The name of the copy of `os.urandom` from which `random.SystemRandom` and `secrets` draw.
URANDOM_IN_RANDOM = "_urandom"
# What `python -v` would print of each module, with its name, as soon as its code has run.
HAS_LOADED = "import {!r} # {!r}"

_register_early_handler = threading._register_atexit  # type: ignore[attr-defined]
_early_handlers: list[object] = threading._threading_atexits  # type: ignore[attr-defined]
_our_early_handlers: list[object] = []


def probe_for_warm_start() -> None:
    """Raises UnsupportedRelease if Python lacks a name that only the fork server needs."""
    require(sys, "_clear_type_cache", feature="warm start")
    require(logging, "_lock._is_owned", feature="warm start")
    require(os.environ, "_data", feature="warm start")
    require(random, URANDOM_IN_RANDOM, feature="warm start")
    require(threading.main_thread(), "_native_id", feature="warm start")
    require(*import_reporter(), feature="warm start")


def import_reporter() -> tuple[object, str]:
    """Returns the owner and name of the function that gets `HAS_LOADED`.

    A loader around each module would tell the same, but add frames that warnings and tracebacks would show.
    """
    return sys.modules["_frozen_importlib"], "_verbose_message"


def is_under_way(name: str) -> bool:
    """Tells whether a module's import has begun and not ended, without waking it if it is a lazy one."""
    if not issubclass(type(module := sys.modules.get(name)), ModuleType):
        return False
    return getattr(object.__getattribute__(module, "__dict__").get("__spec__"), "_initializing", False)


def modules_under_way() -> set[str]:
    """Returns the modules whose import has begun and not ended."""
    return set(filter(is_under_way, list(sys.modules))) - {"sitecustomize"}


def holds_global_lock() -> bool:
    """Tells whether an import hook is running or `logging` is being configured, which no fork can go on with.

    The one is part of the way through `sys.meta_path`, and the other's lock is made anew in a fork.
    """
    return _imp.lock_held() or logging._lock._is_owned()  # type: ignore[attr-defined]


def raw_variables() -> dict[bytes, bytes]:
    """Returns a copy of the environment that no watcher of `os.environ` sees being made."""
    return dict(os.environ._data)  # type: ignore[attr-defined]


def refresh_main_thread_id() -> None:
    """Corrects the main thread's `native_id`, which after a fork is still the parent's."""
    threading.main_thread()._native_id = threading.get_native_id()  # type: ignore[attr-defined]


def set_on_class(owner: type, name: str, value: object) -> None:
    """Sets an attribute of a class, also of one that is written in C and refuses that."""
    (namespace,) = gc.get_referents(vars(owner))
    namespace[name] = value
    ctypes.pythonapi["PyType_Modified"](ctypes.py_object(owner))


def set_in_tuple(holder: tuple[object, ...], index: int, value: object) -> None:
    """Replaces an item of a tuple with an equal one. The former is never freed."""
    place = ctypes.c_size_t.from_address(id(holder) + tuple.__basicsize__ + index * tuple.__itemsize__)
    if place.value == id(holder[index]):  # Else this Python lays its tuples out in another way.
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(value))
        place.value = id(value)


def forget_class_attributes() -> None:
    """Empties Python's cache of class attributes, after a class's namespace was changed behind its back."""
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def current_frames() -> dict[int, FrameType]:
    """Returns the innermost frame of each thread, by its identifier."""
    return sys._current_frames()


def before_threads_are_joined(handler: Callable[[], object]) -> None:
    """Registers an exit handler that runs before all others. Raises RuntimeError if Python is exiting."""
    _register_early_handler(handler)
    _our_early_handlers.append(_early_handlers[-1])
    threading._register_atexit = _register_behind_ours  # type: ignore[attr-defined]


def _register_behind_ours(*arguments: Any, **keywords: Any) -> None:
    """Has a later handler run after ours. That of `concurrent.futures` waits for its threads."""
    _register_early_handler(*arguments, **keywords)
    _early_handlers.insert(_early_handlers.index(_our_early_handlers[0]), _early_handlers.pop())


def interrupt_main(signum: int) -> None:
    """Has the main thread run this signal's handler, as if the signal had come."""
    _thread.interrupt_main(signum)  # type: ignore[arg-type]


def join_threads() -> None:
    """Waits for the threads that are no daemons, as Python does when it exits."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """Runs what was registered with `atexit`."""
    atexit._run_exitfuncs()


def block_signals(signals: Iterable[int]) -> None:
    """Blocks signals in this thread, without the enum for each that makes the public function slow."""
    _signal.pthread_sigmask(_signal.SIG_BLOCK, signals)
