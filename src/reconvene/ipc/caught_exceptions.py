"""Notices the exceptions that a script or its framework catches, and then turns into an exit.

Python keeps no trace of such an exception, and what was printed of it may have gone to a terminal or a file.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from reconvene._compat import tracebacks

# These only ask for an exit. The second is click's.
_REQUESTS = ("SystemExit", "Exit")


def watch(*, on_exit: Callable[[Exception | None], None], on_shown: Callable[[Exception], None]) -> None:
    """Wraps `sys.exit` and the formatting of tracebacks, for the main thread.

    `on_exit` gets the exception in whose handler the script exits with an error, or None if a library such as
    argparse exits outside any handler. `on_shown` gets one that the script's own handler prints or logs.
    """
    real_exit, real_init = sys.exit, traceback.TracebackException.__init__

    @functools.wraps(real_exit)
    def exit(status: Any = None, /) -> NoReturn:
        __tracebackhide__ = True
        is_failure = status is not None and not (isinstance(status, int) and status == 0)
        if (
            is_failure
            and _in_main_thread()
            and ((error := handled()) or not _is_scripts(tracebacks.frame(1)))
        ):
            on_exit(error)
        real_exit(status)

    @functools.wraps(real_init)
    def init(described: Any, *arguments: Any, **keywords: Any) -> None:
        real_init(described, *arguments, **keywords)
        error = sys.exception()
        is_handled = isinstance(error, Exception) and any(each is error for each in arguments)
        if is_handled and _in_main_thread() and not _is_formatting(tracebacks.frame(1)):
            assert isinstance(error, Exception)
            if error.__traceback__ and _is_scripts(error.__traceback__.tb_frame):
                on_shown(error)

    sys.exit = exit
    traceback.TracebackException.__init__ = init  # type: ignore[method-assign,assignment]


def handled() -> Exception | None:
    """Returns the error that is being handled. Of a request to exit, it returns the error behind that."""
    error = sys.exception()
    for _ in _REQUESTS:
        if error is not None and type(error).__name__ in _REQUESTS:
            has_failed = getattr(error, "code", None) or getattr(error, "exit_code", None)
            error = error.__context__ if has_failed else None
    return error if isinstance(error, Exception) else None


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_formatting(frame: FrameType | None) -> bool:
    """Tells whether it is reconvene that has called the `traceback` module."""
    while frame and _package(frame) == "traceback":
        frame = frame.f_back
    return frame is not None and _package(frame) == "reconvene"


def _is_scripts(frame: FrameType | None) -> bool:
    """Tells whether a frame runs the user's own code, and not the top of a module that is being imported."""
    if frame is None or "-packages/" in frame.f_code.co_filename:
        return False
    package = _package(frame)
    if package == "__main__":
        return True
    return frame.f_code.co_name != "<module>" and package not in {"reconvene", *sys.stdlib_module_names}


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
