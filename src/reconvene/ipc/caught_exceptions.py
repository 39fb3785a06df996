"""Notices the exceptions that a script or its framework catches, and then turns into an exit.

Python keeps no trace of such an exception, and what was printed of it may have gone to a terminal or a file.
"""

import ast
import functools
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from reconvene import log
from reconvene._compat import tracebacks

# These only ask for an exit. The second is click's.
_REQUESTS = ("SystemExit", "Exit")
# A `return` with no value, or with a status, is how `main` ends. One with a result goes on.
_LEAVES = re.compile(
    r"\braise\b|\breturn( (-?\d+|None|False|[\w.]*[A-Z_]{3}))?(\n|$)|exit\(|destroy_process_group\("
)


class _Listener(NamedTuple):
    """The two functions that `watch` was given."""

    on_exit: Callable[[Exception | None], None]
    on_shown: Callable[[Exception], None]


_listener = _Listener(lambda _: None, lambda _: None)


class _Exit:
    """Takes the place of `sys.exit`. Like that, it becomes no method in a class, and is pickled by name."""

    def __init__(self) -> None:
        self._real = sys.exit
        functools.update_wrapper(self, sys.exit)

    def __call__(self, status: Any = None, /) -> NoReturn:
        __tracebackhide__ = True
        is_failure = status is not None and not (isinstance(status, int) and status == 0)
        if is_failure and _in_main_thread():
            error = handled()
            if error and _has_gone_on(error, tracebacks.frame(1)):
                error = None
            if error or not _is_scripts(tracebacks.frame(1)):
                _listener.on_exit(error)
        self._real(status)

    def __reduce__(self) -> str:
        return "exit"


def watch(*, on_exit: Callable[[Exception | None], None], on_shown: Callable[[Exception], None]) -> None:
    """Reports the exceptions that the main thread catches.

    `on_exit` gets the exception in whose handler the script exits with an error, or None if a library such as
    argparse exits outside any handler. `on_shown` gets one that the script's own handler prints or logs.
    """
    global _listener
    _listener = _Listener(on_exit, on_shown)
    install()


@functools.cache
def install() -> None:
    """Wraps `sys.exit` and the formatting of tracebacks, before a library can take a copy."""
    real_init = traceback.TracebackException.__init__

    @functools.wraps(real_init)
    def init(described: Any, *arguments: Any, **keywords: Any) -> None:
        real_init(described, *arguments, **keywords)
        error = sys.exception()
        is_handled = isinstance(error, Exception) and any(each is error for each in arguments)
        if is_handled and _in_main_thread() and not _is_formatting(tracebacks.frame(1)):
            assert isinstance(error, Exception)
            if error.__traceback__ and _is_scripts(error.__traceback__.tb_frame):
                _listener.on_shown(error)

    sys.exit = _Exit()
    traceback.TracebackException.__init__ = init  # type: ignore[method-assign,assignment]


def is_being_absorbed(error: Exception) -> bool:
    """Tells whether the script is in an `except` block for this error that neither raises nor exits."""
    if not error.__traceback__:
        return False
    frame = error.__traceback__.tb_frame
    # The innermost block around the line at which that frame now stands.
    blocks = [
        (block[0].lineno, isinstance(node, ast.ExceptHandler), block)
        for node in _nodes_of(frame)
        if (block := node.body if isinstance(node, ast.ExceptHandler) else getattr(node, "finalbody", None))
        and block[0].lineno <= frame.f_lineno <= (block[-1].end_lineno or 0)
    ]
    _, is_handler, block = max(blocks, key=lambda each: each[0], default=(0, False, []))
    return is_handler and not any(_LEAVES.search(ast.unparse(statement)) for statement in block)


def handled() -> Exception | None:
    """Returns the error that is being handled. Of a request to exit, it returns the error behind that."""
    error = sys.exception()
    for _ in _REQUESTS:
        if error is not None and type(error).__name__ in _REQUESTS:
            has_failed = getattr(error, "code", None) or getattr(error, "exit_code", None)
            error = error.__context__ if has_failed else None
    return error if isinstance(error, Exception) else None


def _has_gone_on(error: Exception, frame: FrameType | None) -> bool:
    """Tells whether this frame does other work that the error's handler has begun, as in `except: train()`.

    A function that only gives up runs straight to its exit. Other work exits in a loop or on a condition.
    """
    handler = error.__traceback__ and error.__traceback__.tb_frame
    between: list[FrameType] = []
    while frame and frame is not handler:
        between += [frame] if _is_scripts(frame) else []
        frame = frame.f_back
    return frame is not None and any(
        isinstance(node, ast.If | ast.For | ast.While)
        and each.f_code.co_firstlineno < node.lineno <= each.f_lineno <= (node.end_lineno or 0)
        for each in between
        for node in _nodes_of(each)
    )


def _nodes_of(frame: FrameType) -> Iterator[ast.AST]:
    """Yields the syntax tree's nodes of a frame's file, if that can be read."""
    with log.suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename))))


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
