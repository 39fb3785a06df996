"""Keeps the script from continuing with the output of an aborted collective.

A Gloo collective that is cut raises. With NCCL the script just wakes up with wrong numbers, which it may log
or save before its next commit. So an exception is raised in the main thread, in the way that Ctrl-C is.
"""

import contextlib
import functools
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import CodeType, FrameType
from typing import ParamSpec, TypeVar

import reconvene
from reconvene import log
from reconvene._compat import cpython

P = ParamSpec("P")
R = TypeVar("R")

# It is never sent: only its Python handler is run.
SIGNAL = signal.SIGRTMAX - 1
# The main thread may hold what an abort waits for, such as a CUDA graph.
LONGEST_HOLD = 1.0
# The code in these files looks out for an abort by itself, and must not be left half-way.
_PROTECTED = tuple(
    os.path.join(reconvene.__path__[0], name)
    for name in (
        "recovery/exit_handler.py",
        "recovery/loop.py",
        "recovery/runtime.py",
        "recovery/transports.py",
        "horovod/common/elastic.py",
    )
)
# An exception in these would leave a lock held, a module half loaded, or a mode such as autocast on.
_FRAGILE_FUNCTIONS = ("__enter__", "__exit__", "__del__")
_FRAGILE_FILES = (threading.__file__, importlib.__import__.__code__.co_filename)

_outcome: Future[BaseException | None] | None = None


def install() -> None:
    """Installs the handler, where Python allows that: in the main thread."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(SIGNAL, _handle)


def call(function: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
    """Calls the script's function, and marks on the stack that it may be interrupted."""
    return function(*arguments, **keywords)


@contextlib.contextmanager
def holding_main_thread() -> Iterator[Callable[[BaseException], None]]:
    """Stops the script at its next bytecode for the length of the block. Yields a way to make it raise."""
    global _outcome
    outcome = _outcome = Future()
    if signal.getsignal(SIGNAL) is _handle:
        cpython.interrupt_main(SIGNAL)

    def finish(error: BaseException | None) -> None:
        if not outcome.done():
            outcome.set_result(error)

    try:
        yield finish
    finally:
        finish(None)


def _handle(_: int, frame: FrameType | None) -> None:
    global _outcome
    outcome, _outcome = _outcome, None
    if not outcome or _is_protected(frame):
        return
    try:
        error = outcome.result(LONGEST_HOLD)
    except TimeoutError as timeout:
        log.swallowed(timeout)
        return
    if error and _is_fragile(frame):
        sys.setprofile(functools.partial(_raise_at_next_call, error))
    elif error:
        raise error


def _raise_at_next_call(error: BaseException, frame: FrameType, event: str, callee: object) -> None:
    """Serves as Python's profile function, which is removed when it raises."""
    is_call = event in ("call", "c_call") and getattr(callee, "__name__", "") not in _FRAGILE_FUNCTIONS
    if _is_protected(frame):
        sys.setprofile(None)
    elif is_call and not _is_fragile(frame):
        raise error


def _is_protected(frame: FrameType | None) -> bool:
    return any(code.co_filename in _PROTECTED for code in _stack(frame))


def _is_fragile(frame: FrameType | None) -> bool:
    return any(
        code.co_name in _FRAGILE_FUNCTIONS or code.co_filename in _FRAGILE_FILES for code in _stack(frame)
    )


def _stack(frame: FrameType | None) -> Iterator[CodeType]:
    """Yields the code of each frame, from the innermost out to the script's function."""
    while frame and frame.f_code is not call.__code__:
        yield frame.f_code
        frame = frame.f_back
