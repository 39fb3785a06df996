"""pytest's ways inside a rank: rewritten assertions, its tracebacks, its outcomes and its warning filters."""

import ast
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
from _pytest._code import Traceback
from _pytest.assertion import rewrite, util

from reconvene import log
from reconvene.launching import imports
from reconvene.launching.payload import RankHooks
from reconvene.launching.rank_protocol import CallerConnection

MAX_WARNINGS = 1000
_OUTCOMES: dict[str, Any] = {
    "skip": pytest.skip.Exception,
    "xfail": pytest.xfail.Exception,
    "fail": pytest.fail.Exception,
}
_shown: set[object] = set()
"""The warnings of this group, of which each rank sends its own copy."""


class PytestStage(RankHooks):
    """Made in pytest's process, with the settings that hold for this test."""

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
        self._is_full = config.getoption("fulltrace", False)
        self._root = config.invocation_params.dir

    @contextlib.contextmanager
    def open(self, line: CallerConnection) -> Iterator[None]:
        self._line = line
        # It needs pytest's settings and the conftests' hooks, so that process compares.
        util._reprcompare = functools.partial(line.ask, _explain_comparison)
        for name, kind in _OUTCOMES.items():
            copyreg.pickle(kind, functools.partial(_reduce_outcome, name))  # They pass for built-in classes.
        self._unheard: list[Warning] = []
        threading.excepthook = functools.partial(self._note, pytest.PytestUnhandledThreadExceptionWarning)
        sys.unraisablehook = functools.partial(self._note, pytest.PytestUnraisableExceptionWarning)
        logging.getLogger().setLevel(self._log_level)
        if self._log_level < logging.WARNING and logging.lastResort:
            logging.lastResort.setLevel(self._log_level)
        with warnings.catch_warnings(record=True) as caught:
            warnings.resetwarnings()
            for each in reversed(self._filters):
                warnings.filterwarnings(*each)
            yield
        shown = dict.fromkeys(
            (str(each.message), each.category, each.filename, each.lineno) for each in caught
        )
        if shown:
            line.ask(_show_warnings, list(shown)[:MAX_WARNINGS])

    def loader(self, name: str, file: str) -> Loader:
        return (
            _RewritingLoader(name, file, self._line)
            if name in self._rewritten
            else super().loader(name, file)
        )

    def check(self) -> None:
        while self._unheard:
            warnings.warn(self._unheard.pop(0), stacklevel=1)

    def render(self, error: BaseException) -> Any:
        if self.is_minor(error) or not error.__traceback__:
            return None
        style: Any = "long" if self._style == "auto" or self._is_full else self._style
        with log.suppress(Exception):  # The plain traceback will do.
            return pytest.ExceptionInfo.from_exception(error).getrepr(
                funcargs=True,
                abspath=pathlib.Path.cwd() != self._root,
                showlocals=self._shows_locals,
                style=style if getattr(error, "pytrace", True) else "value",
                tbfilter=False if self._is_full else self._entries_to_show,
            )

    def is_minor(self, error: BaseException) -> bool:
        return isinstance(error, (_OUTCOMES["skip"], _OUTCOMES["xfail"], unittest.SkipTest))

    def _note(self, category: type[Warning], event: Any) -> None:
        if event.exc_type is not SystemExit:
            trace = "".join(traceback.format_exception(event.exc_type, event.exc_value, event.exc_traceback))
            self._unheard.append(category(f"an exception that nothing could catch:\n{trace}"))

    def _entries_to_show(self, info: pytest.ExceptionInfo[BaseException]) -> Traceback:
        entries = info.traceback.filter(info).filter(lambda entry: "__unittest" not in entry.frame.f_globals)
        if self._style == "auto":
            entries[1:-1] = [entry.with_repr_style("short") for entry in entries[1:-1]]
        return entries


class _RewritingLoader(SourceFileLoader):
    def __init__(self, name: str, file: str, line: CallerConnection) -> None:
        super().__init__(name, file)
        self._line = line

    def get_code(self, fullname: str) -> types.CodeType | None:
        source = self.get_data(self.path)
        code = self._line.ask(_rewritten, self.path, source) or _rewritten(self.path, source)
        return marshal.loads(code)  # type: ignore[no-any-return]


@functools.cache
def _rewritten(path: str, source: bytes) -> bytes:
    """Once in pytest's process, and not in each rank of each test."""
    with warnings.catch_warnings(action="ignore"):  # pytest has shown them.
        tree = ast.parse(source, path)
        rewrite.rewrite_asserts(tree, source, path)
        return marshal.dumps(compile(tree, path, "exec", dont_inherit=True))


def _was_rewritten(name: str) -> bool:
    return (
        type(imports.namespace_of(sys.modules.get(name)).get("__loader__")) is rewrite.AssertionRewritingHook
    )


def _pattern(matcher: Any) -> str:
    """Python's own filters name their module with a plain string."""
    return getattr(matcher, "pattern", None) or (f"{matcher}\\Z" if isinstance(matcher, str) else "")


def _explain_comparison(operator: str, left: object, right: object) -> str | None:
    return util._reprcompare(operator, left, right) if util._reprcompare else None


def _show_warnings(caught: list[tuple[str, type[Warning], str, int]]) -> None:
    news = [each for each in caught if each not in _shown]
    _shown.update(news)
    for text, category, file, line in news:
        message = category.__new__(category)
        message.args = (text,)
        warnings.showwarning(message, category, file, line)


def _reduce_outcome(name: str, outcome: Any) -> tuple[Any, ...]:
    return _outcome, (name, outcome.msg, outcome.pytrace)


def _outcome(name: str, message: str, pytrace: bool) -> Any:
    outcome = _OUTCOMES[name](message, pytrace)
    outcome._use_item_location = True  # Else a skip is reported at a line of ours.
    return outcome
