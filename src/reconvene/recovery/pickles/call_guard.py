"""Keeps the script's functions that a pickle holds as values from being called while it is loaded.

The verifier cannot see such a call. A library makes it, as `dict(x)` calls whatever `x.keys` is.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from reconvene.recovery.pickles.allowlist import Allowlist
from reconvene.recovery.pickles.opcodes import MalformedPickle


class _RefusedCall(BaseException):
    """Ends the load. A library's `except Exception` would let it go on, with no one watching."""


class CallGuard:
    """A block that raises MalformedPickle in place of a barred call, unless trusted code makes that."""

    def __init__(self, allowlist: Allowlist) -> None:
        self._allowlist = allowlist
        self._barred: set[CodeType] = set()
        self._outside: set[FrameType] = set()  # The frames that have led to the block.
        self._profiler: Any = None

    def bar(self, functions: Iterable[Any]) -> None:
        """Adds those that the script has written. A decorator's code is shared, so the inner code counts."""
        inner = filter(inspect.isfunction, map(inspect.unwrap, filter(callable, functions)))
        self._barred.update(
            each.__code__ for each in inner if self._allowlist.modules.is_own(each.__module__)
        )

    def __enter__(self) -> None:
        if self._barred:
            self._outside, self._profiler = set(_callers(inspect.currentframe())), sys.getprofile()
            sys.setprofile(self._watch)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._outside:
            sys.setprofile(self._profiler if callable(self._profiler) else None)
            if hasattr(self._profiler, "enable"):  # cProfile's cannot be set as a function is.
                self._profiler.enable()
            self._outside = set()
        if isinstance(error, _RefusedCall):
            raise MalformedPickle(
                f"loading its pickle would call {error}, which has to be given to "
                "torch.serialization.add_safe_globals if that is meant"
            ) from None

    def _watch(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code in self._barred:
            inside = (each for each in _callers(frame) if each not in self._outside)
            if not any(self._allowlist.trusts(each.f_globals.get("__name__")) for each in inside):
                raise _RefusedCall(frame.f_code.co_qualname)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame and (frame := frame.f_back):
        yield frame
