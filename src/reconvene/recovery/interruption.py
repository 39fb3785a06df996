"""Keeps the script from going on with the output of an aborted collective.

A Gloo collective that is cut raises. With NCCL the script just wakes up with wrong numbers, which it may log
or save before its next commit. So an exception is raised in the main thread, in the way that Ctrl-C is.
"""

import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import ParamSpec, TypeVar

import reconvene

P = ParamSpec("P")
R = TypeVar("R")

# It is never sent: only its Python handler is run.
SIGNAL = signal.SIGRTMAX - 1
# The main thread may hold what an abort waits for, such as a CUDA graph.
LONGEST_HOLD = 1.0
# This code checks for itself, and must not be left half-way.
_PROTECTED = tuple(
    os.path.join(reconvene.__path__[0], name)
    for name in ("recovery/loop.py", "recovery/runtime.py", "horovod/common/elastic.py")
)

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
        _thread.interrupt_main(SIGNAL)  # type: ignore[arg-type]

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
    while frame and frame.f_code is not call.__code__:
        if frame.f_code.co_filename in _PROTECTED:
            return
        frame = frame.f_back
    with contextlib.suppress(TimeoutError):
        if outcome and (error := outcome.result(LONGEST_HOLD)):
            raise error
