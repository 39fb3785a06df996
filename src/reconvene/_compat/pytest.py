"""The private names of pytest with which a rank rewrites assertions, makes fixtures and reports failures.

Only a run that has a distributed test imports this.
"""

import ast
import contextlib
import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import _pytest
import pytest
from _pytest import capture
from _pytest import logging as logs
from _pytest._code import code
from _pytest.assertion import rewrite, util

from reconvene._compat import available, require

T = TypeVar("T")

_require = functools.partial(require, feature="a distributed test")
_require(rewrite, "rewrite_asserts", "AssertionRewritingHook")
_require(util, "_reprcompare")
_require(code, "ExceptionChainRepr.addsection", "ReprEntry", "ReprFileLocation", "ReprTraceback")
_require(code, "Traceback.filter", "TracebackEntry.with_repr_style")


def is_pytests(module: str) -> bool:
    """Tells whether the module of this name is a part of pytest itself."""
    return module.startswith(_pytest.__name__)


def fixtures_of(item: pytest.Function) -> dict[str, pytest.FixtureDef[Any]]:
    """Returns the definition of each fixture that a test uses, directly or through another."""
    _require(item, "_fixtureinfo.name2fixturedefs")
    return {name: found[-1] for name, found in item._fixtureinfo.name2fixturedefs.items() if found}


def at_the_test(skip: T) -> T:
    """Makes pytest report this skip at its test, and not at the line that raises it."""
    if available(skip, "_use_item_location", otherwise="a skip is reported at a line of reconvene's"):
        vars(skip)["_use_item_location"] = True
    return skip


def rewrites_asserts(loader: object) -> bool:
    """Tells whether a module's loader is the one with which pytest rewrites assertions."""
    return type(loader) is rewrite.AssertionRewritingHook


def rewrite_asserts(source: bytes, path: str) -> ast.Module:
    """Parses a module, and makes its assertions explain their failures."""
    tree = ast.parse(source, path)
    rewrite.rewrite_asserts(tree, source, path)
    return tree


def explain_comparison(operator: str, left: object, right: object) -> str | None:
    """Returns the running test's explanation of a comparison that has failed, if it has one."""
    return util._reprcompare(operator, left, right) if util._reprcompare else None


def explain_comparisons_with(explain: Callable[[str, object, object], str | None]) -> None:
    """Makes this process's rewritten assertions call the function when a comparison fails."""
    util._reprcompare = explain


def entries_to_show(info: pytest.ExceptionInfo[BaseException], *, shorten: bool) -> code.Traceback:
    """Returns a traceback without hidden frames. With `shorten`, only its two ends are shown in full."""
    entries = info.traceback.filter(info).filter(lambda entry: "__unittest" not in entry.frame.f_globals)
    if shorten:
        entries[1:-1] = [entry.with_repr_style("short") for entry in entries[1:-1]]
    return entries


def is_traceback(value: object) -> bool:
    """Tells whether the value is a traceback as `ExceptionInfo.getrepr` renders it for a report."""
    return isinstance(value, code.ExceptionChainRepr)


def text_as_traceback(text: str, report: pytest.TestReport) -> code.ExceptionChainRepr:
    """Returns a traceback that shows only this text, and whose summary is its first line, at the test."""
    file, line, _ = report.location
    summary = code.ReprFileLocation(file, (line or 0) + 1, text.partition("\n")[0])
    entry = code.ReprEntry(text.splitlines(), None, None, None, "value")
    return code.ExceptionChainRepr([(code.ReprTraceback([entry], None, "value"), summary, None)])


def replace_traceback(old: Any, new: Any, heading: str | None, prefix: str = "") -> code.ExceptionChainRepr:
    """Returns the new traceback with a prefix to its summary. Under a heading, the old frames follow it."""
    summary = new.reprcrash
    if summary:
        summary = code.ReprFileLocation(summary.path, summary.lineno, prefix + summary.message)
    chain = [*new.chain[:-1], (new.chain[-1][0], summary, heading)]
    if heading:
        for last in old.reprtraceback.reprentries[-1:]:  # Its error is the one that was just shown.
            last.lines = [line for line in last.lines if not line.startswith("E ")]
        chain.append((old.reprtraceback, summary, None))
    return code.ExceptionChainRepr(chain)


def _construct(kind: Callable[..., T], *arguments: object) -> T:
    """Builds one of the classes that only pytest is meant to build."""
    _require(SimpleNamespace(__name__=kind.__name__, **inspect.signature(kind).parameters), "_ispytest")
    return kind(*arguments, _ispytest=True)


def _recwarn() -> Iterator[pytest.WarningsRecorder]:
    with _construct(pytest.WarningsRecorder) as recorder:
        warnings.simplefilter("default")
        yield recorder


def _caplog() -> Iterator[pytest.LogCaptureFixture]:
    _require(logs, "LogCaptureHandler", "DEFAULT_LOG_FORMAT", "catching_logs")
    _require(logs, "caplog_handler_key", "caplog_records_key")
    handler, stash = logs.LogCaptureHandler(), pytest.Stash()
    handler.setFormatter(logging.Formatter(logs.DEFAULT_LOG_FORMAT))
    stash[logs.caplog_handler_key] = handler
    stash[logs.caplog_records_key] = {"call": handler.records}
    with logs.catching_logs(handler):
        yield _construct(pytest.LogCaptureFixture, SimpleNamespace(stash=stash))


def _capture(kind: str) -> Iterator[pytest.CaptureFixture[Any]]:
    _require(capture, kind, "CaptureFixture._start")
    with contextlib.closing(_construct(pytest.CaptureFixture, getattr(capture, kind), None)) as fixture:
        fixture._start()
        yield fixture


# Generators that make these fixtures of pytest's in a process that runs no pytest session.
FIXTURES: dict[str, Callable[[], Iterator[Any]]] = {
    "recwarn": _recwarn,
    "caplog": _caplog,
    "capsys": functools.partial(_capture, "SysCapture"),
    "capsysbinary": functools.partial(_capture, "SysCaptureBinary"),
    "capfd": functools.partial(_capture, "FDCapture"),
    "capfdbinary": functools.partial(_capture, "FDCaptureBinary"),
}
