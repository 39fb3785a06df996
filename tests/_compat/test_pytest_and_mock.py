"""A release of pytest or of Python that lacks a private name fails by that name."""

import runpy
import types
import unittest

import pytest

from reconvene._compat import UnsupportedRelease, mock
from reconvene._compat import pytest as internals


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (internals, "_pytest.assertion.rewrite.rewrite_asserts"),
        (internals, "_pytest.assertion.util._reprcompare"),
        (internals, "_pytest._code.code.TracebackEntry.with_repr_style"),
        (mock, "unittest.mock._patch_dict._patch_dict"),
    ],
)
def test_a_name_that_every_distributed_test_needs_is_missed_at_import(module, name):
    with pytest.MonkeyPatch.context() as patcher, pytest.raises(UnsupportedRelease) as caught:
        patcher.delattr(name)
        runpy.run_path(module.__file__)
    assert name.rpartition(".")[2] in str(caught.value)


@pytest.mark.parametrize(
    ("fixture", "name"),
    [("caplog", "_pytest.logging.catching_logs"), ("capsys", "_pytest.capture.CaptureFixture._start")],
)
def test_a_name_that_one_fixture_needs_is_missed_by_that_fixture(fixture, name):
    with pytest.MonkeyPatch.context() as patcher, pytest.raises(UnsupportedRelease) as caught:
        patcher.delattr(name)
        next(internals.FIXTURES[fixture]())
    assert name.rpartition(".")[2] in str(caught.value)


def test_names_on_instances_are_missed_too(monkeypatch, capfd):
    with pytest.raises(UnsupportedRelease, match="_fixtureinfo"):
        internals.fixtures_of(types.SimpleNamespace())
    case = unittest.TestCase()
    del case._cleanups
    with pytest.raises(UnsupportedRelease, match="_cleanups"):
        mock.copy_without_runner(case)
    monkeypatch.setattr(pytest, "WarningsRecorder", lambda: None)
    with pytest.raises(UnsupportedRelease, match="_ispytest"):
        next(internals.FIXTURES["recwarn"]())
    internals.at_the_test(Exception())
    assert "has no _use_item_location, so a skip is reported" in capfd.readouterr().err
