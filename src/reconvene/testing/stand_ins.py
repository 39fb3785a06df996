"""pytest's own fixtures that work on a process, of which each rank needs its own."""

import contextlib
import functools
import importlib
import logging
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import pytest
from _pytest import capture
from _pytest import logging as logs


def _monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patcher:
        yield patcher


def _recwarn() -> Iterator[pytest.WarningsRecorder]:
    with pytest.WarningsRecorder(_ispytest=True) as recorder:
        warnings.simplefilter("default")
        yield recorder


def _caplog() -> Iterator[pytest.LogCaptureFixture]:
    handler = logs.LogCaptureHandler()
    handler.setFormatter(logging.Formatter(logs.DEFAULT_LOG_FORMAT))
    node: Any = SimpleNamespace(stash=pytest.Stash())
    node.stash[logs.caplog_handler_key] = handler
    node.stash[logs.caplog_records_key] = {"call": handler.records}
    with logs.catching_logs(handler):
        yield pytest.LogCaptureFixture(node, _ispytest=True)


def _capture(kind: str) -> Iterator[pytest.CaptureFixture[Any]]:
    request: Any = None
    with contextlib.closing(pytest.CaptureFixture(getattr(capture, kind), request, _ispytest=True)) as made:
        made._start()
        yield made


def _mocker() -> Iterator[Any]:
    """pytest-mock's."""
    mocker = importlib.import_module("pytest_mock").MockerFixture(SimpleNamespace(getini=lambda _: False))
    yield mocker
    mocker.stopall()


def set_log_level(level: int | str, logger: str | None = None) -> None:
    logging.getLogger(logger).setLevel(level)


STAND_INS: dict[str, Callable[[], Iterator[Any]]] = {
    "monkeypatch": _monkeypatch,
    "mocker": _mocker,
    "recwarn": _recwarn,
    "caplog": _caplog,
    "capsys": functools.partial(_capture, "SysCapture"),
    "capsysbinary": functools.partial(_capture, "SysCaptureBinary"),
    "capfd": functools.partial(_capture, "FDCapture"),
    "capfdbinary": functools.partial(_capture, "FDCaptureBinary"),
}
