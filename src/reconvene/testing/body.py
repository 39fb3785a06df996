"""Turns a marked test into the work of a rank: its function, its instance and its fixtures."""

import contextlib
import importlib
import inspect
import types
import unittest
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from reconvene._compat import mock
from reconvene._compat import pytest as internals
from reconvene.launching.payload import Work
from reconvene.testing.each_rank import RankFixture
from reconvene.testing.side_effects import Patch, SetterCall


@dataclass(kw_only=True)
class MarkedTest(Work):
    """A marked test with all that its fixtures have made and done, as it is sent to the ranks."""

    instance: object
    rank_fixtures: Sequence[RankFixture]
    """The fixtures that each rank runs, in the order of their set-up, whether or not the test names them."""
    side_effects: Sequence[tuple[str, SetterCall | Patch]]
    """What the other fixtures have patched or set, each with its fixture's name."""

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        """Repeats the fixtures' side effects in this rank, and then runs the rank's own fixtures."""
        for _, effect in self.side_effects:
            effect.apply()
        values: dict[RankFixture, Any] = {}

        def resolve(keywords: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value_of(given) for name, given in keywords.items()}

        def value_of(given: Any) -> Any:
            if not isinstance(given, RankFixture):
                return given
            if given not in values:
                values[given] = given.set_up(resolve(given.keywords), cleanup)
            return values[given]

        for fixture in self.rank_fixtures:
            value_of(fixture)
        if isinstance(self.instance, unittest.TestCase):
            cleanup.callback(mock.run_cleanups, self.instance)
        self.keywords = resolve(self.keywords)

    def parts(self) -> Iterator[tuple[str, object]]:
        """Yields all that has to be pickled, each with the name by which the test's author knows it."""
        for values in (self.keywords, *(each.keywords for each in self.rank_fixtures)):
            for name, value in values.items():
                if not isinstance(value, RankFixture):
                    yield f"the fixture {name!r}", value
        for name, value in getattr(self.instance, "__dict__", {}).items():
            yield f"self.{name}", value
        for fixture, effect in self.side_effects:
            yield f"{effect} by the fixture {fixture!r}", effect
        yield from Work(self.function).parts()

    def advice(self) -> str:
        """Returns the end of the error for a part that cannot be pickled."""
        return (
            ". Have each rank make its own, in a fixture with @reconvene.testing.on_each_rank, or keep it in "
            "this process, by running the ranks with the `distributed` fixture in place of the marker"
        )

    def run(self) -> None:
        """Runs the test, and warns as pytest does if it returns a value."""
        if (result := super().run()) is not None:
            message = f"a test should return None, not {type(result).__name__}; did you mean to assert?"
            warnings.warn(pytest.PytestWarning(message), stacklevel=1)


def from_item(
    item: pytest.Function,
    test: Callable[..., Any],
    arguments: Mapping[str, Any],
    side_effects: Sequence[tuple[str, SetterCall | Patch]],
) -> MarkedTest:
    """Returns the work for a test whose fixtures are set up. Raises TypeError if it takes pytest itself."""
    instance = item.instance
    if isinstance(instance, unittest.TestCase):
        instance = mock.copy_without_runner(instance)
        vars(instance).pop(item.name, None)  # pytest has put our wrapper of the test there.
    # By the id of the value, which another fixture may pass on under its own name.
    replacements = {}
    for name, value in item.funcargs.items():
        home = type(value).__module__
        if name in _PER_PROCESS and (internals.is_pytests(home) or home.startswith("pytest_mock")):
            replacements[id(value)] = RankFixture(name, _PER_PROCESS[name], (), {})

    def for_ranks(values: Mapping[str, Any]) -> dict[str, Any]:
        for name, value in values.items():
            if isinstance(value, pytest.FixtureRequest | pytest.Config):
                raise TypeError(
                    f"the fixture {name!r} cannot reach the ranks, since it is pytest itself. "
                    "Have a fixture of your own take from it what the test needs"
                )
        return {name: replacements.get(id(value), value) for name, value in values.items()}

    fixtures = [value for value in item.funcargs.values() if isinstance(value, RankFixture)]
    for fixture in fixtures:
        fixture.keywords = for_ranks(fixture.keywords)
        if fixture.arguments:  # It is a method, and this is its `self`.
            fixture.arguments = (instance,)
    if inspect.ismethod(test) and test.__self__ is item.instance:
        test = types.MethodType(test.__func__, instance)
    keywords = for_ranks(arguments)
    return MarkedTest(
        test, (), keywords, instance=instance, rank_fixtures=fixtures, side_effects=side_effects
    )


def _monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patcher:
        yield patcher


def _mocker() -> Iterator[Any]:
    config = types.SimpleNamespace(getini=lambda _: False)
    mocker = importlib.import_module("pytest_mock").MockerFixture(config)
    yield mocker
    mocker.stopall()


# The fixtures of pytest and pytest-mock that work on a process, so that each rank needs its own.
_PER_PROCESS = {"monkeypatch": _monkeypatch, "mocker": _mocker, **internals.FIXTURES}
