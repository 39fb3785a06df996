"""Gives a rank pytest's rewritten assertions, tracebacks, outcomes and warning filters."""

import contextlib
import copyreg
import functools
import logging
import marshal
import pathlib
import sys
import threading
import traceback
import types
import unittest
import warnings
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import SourceFileLoader
from typing import Any

import pytest

from reconvene import log
from reconvene._compat import pytest as internals
from reconvene.launching import imports
from reconvene.launching.payload import RankHooks
from reconvene.launching.rank_protocol import CallerConnection

MAX_WARNINGS = 1000
_OUTCOMES: dict[str, Any] = {
    "skip": pytest.skip.Exception,
    "xfail": pytest.xfail.Exception,
    "fail": pytest.fail.Exception,
}
# In pytest's process: the warnings that were shown for this group, of which each rank sends its own copy.
_shown: set[object] = set()


class PytestRankHooks(RankHooks):
    """The settings that hold for one test, as read in pytest's process and applied in each rank."""

    def __init__(self, item: pytest.Item) -> None:
        config = item.config
        _shown.clear()
        self.modules = [module.__name__] if (module := getattr(item, "module", None)) else []
        self._rewritten = set(filter(_was_rewritten, (*imports.users_modules(), *self.modules)))
        self._filters: list[tuple[Any, ...]] = [
            (action, _pattern(message), category, _pattern(module), line)
            for action, message, category, module, line in warnings.filters
        ]
        self._log_level = logging.getLogger().level
        self._style = config.getoption("tbstyle", "auto")
        self._shows_locals = config.getoption("showlocals", False)
        self._is_full_trace = config.getoption("fulltrace", False)
        self._root = config.invocation_params.dir

    @contextlib.contextmanager
    def open(self, caller: CallerConnection) -> Iterator[None]:
        """Applies the settings for the rank's life, and then has pytest's process show its warnings."""
        self._caller = caller
        # An explanation needs pytest's settings and the conftests' hooks, which only its process has.
        internals.explain_comparisons_with(functools.partial(caller.ask, internals.explain_comparison))
        for name, kind in _OUTCOMES.items():
            copyreg.pickle(kind, functools.partial(_reduce_outcome, name))  # Pickle takes them for built-ins.
        self._uncaught: list[Warning] = []
        threading.excepthook = functools.partial(
            self._on_uncaught, pytest.PytestUnhandledThreadExceptionWarning
        )
        sys.unraisablehook = functools.partial(self._on_uncaught, pytest.PytestUnraisableExceptionWarning)
        logging.getLogger().setLevel(self._log_level)
        if self._log_level < logging.WARNING and logging.lastResort:
            logging.lastResort.setLevel(self._log_level)
        with warnings.catch_warnings(record=True) as caught:
            warnings.resetwarnings()
            for each in reversed(self._filters):
                warnings.filterwarnings(*each)
            yield
        if caught:
            warned = ((str(each.message), each.category, each.filename, each.lineno) for each in caught)
            caller.ask(_show_warnings, list(dict.fromkeys(warned))[:MAX_WARNINGS])

    def loader(self, name: str, file: str) -> Loader:
        """Returns a loader that rewrites the module's assertions if pytest did."""
        if name in self._rewritten:
            return _RewritingLoader(name, file, self._caller)
        return super().loader(name, file)

    def check(self) -> None:
        """Warns of each exception that a thread or a finalizer has raised, as pytest does."""
        while self._uncaught:
            warnings.warn(self._uncaught.pop(0), stacklevel=1)

    def render(self, error: BaseException) -> Any:
        """Returns the error's traceback as pytest would show it, or None to show a plain one or none."""
        if self.is_minor(error) or not error.__traceback__:
            return None
        style: Any = "long" if self._style == "auto" or self._is_full_trace else self._style
        entries = functools.partial(internals.entries_to_show, shorten=self._style == "auto")
        with log.suppress(Exception):  # The plain traceback will do.
            return pytest.ExceptionInfo.from_exception(error).getrepr(
                funcargs=True,
                abspath=pathlib.Path.cwd() != self._root,
                showlocals=self._shows_locals,
                style=style if getattr(error, "pytrace", True) else "value",
                tbfilter=False if self._is_full_trace else entries,
            )

    def is_minor(self, error: BaseException) -> bool:
        """Tells whether the error is a skip or an expected failure, which any real failure outranks."""
        return isinstance(error, (_OUTCOMES["skip"], _OUTCOMES["xfail"], unittest.SkipTest))

    def _on_uncaught(self, category: type[Warning], event: Any) -> None:
        if event.exc_type is not SystemExit:
            trace = "".join(traceback.format_exception(event.exc_type, event.exc_value, event.exc_traceback))
            self._uncaught.append(category(f"an exception that nothing could catch:\n{trace}"))


class _RewritingLoader(SourceFileLoader):
    """Loads a module with rewritten assertions, which it gets from pytest's process if it can."""

    def __init__(self, name: str, file: str, caller: CallerConnection) -> None:
        super().__init__(name, file)
        self._caller = caller

    def get_code(self, fullname: str) -> types.CodeType | None:
        source = self.get_data(self.path)
        code = self._caller.ask(_rewritten, self.path, source) or _rewritten(self.path, source)
        return marshal.loads(code)  # type: ignore[no-any-return]


@functools.cache
def _rewritten(path: str, source: bytes) -> bytes:
    """Returns a module's marshalled code. The cache spares each rank of each test the rewriting."""
    with warnings.catch_warnings(action="ignore"):  # pytest has shown them.
        tree = internals.rewrite_asserts(source, path)
        return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


def _was_rewritten(name: str) -> bool:
    return internals.rewrites_asserts(imports.namespace_of(sys.modules.get(name)).get("__loader__"))


def _pattern(matcher: Any) -> str:
    """Returns a warning filter's regular expression. Python's own filters have a plain string there."""
    return getattr(matcher, "pattern", None) or (f"{matcher}\\Z" if isinstance(matcher, str) else "")


def _show_warnings(caught: list[tuple[str, type[Warning], str, int]]) -> None:
    fresh = [each for each in caught if each not in _shown]
    _shown.update(fresh)
    for text, category, file, line in fresh:
        message = category.__new__(category)
        message.args = (text,)
        warnings.showwarning(message, category, file, line)


def _reduce_outcome(name: str, outcome: Any) -> tuple[Any, ...]:
    return _outcome, (name, outcome.msg, outcome.pytrace)


def _outcome(name: str, message: str, pytrace: bool) -> Any:
    outcome = _OUTCOMES[name](message, pytrace)
    return internals.at_the_test(outcome) if name == "skip" else outcome
