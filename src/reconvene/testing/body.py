"""A marked test as the work of a rank: its function, its instance, and its fixtures' values and effects."""

import contextlib
import copy
import importlib
import inspect
import types
import unittest
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from reconvene.launching.payload import Work
from reconvene.testing.each_rank import FUNCTIONS, Deferred
from reconvene.testing.effects import Call, Patch
from reconvene.testing.stand_ins import STAND_INS


@dataclass(kw_only=True)
class Body(Work):
    instance: object
    deferred: Sequence[Deferred]
    """In the order of their set-up, with those that the test does not name."""
    effects: Sequence[tuple[str, Call | Patch]]

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        for _, effect in self.effects:
            effect.apply()
        made: dict[Deferred, Any] = {}

        def value_of(given: Any) -> Any:
            if isinstance(given, Deferred) and given not in made:
                made[given] = _make(given, {name: value_of(v) for name, v in given.keywords.items()}, cleanup)
            return made[given] if isinstance(given, Deferred) else given

        for each in self.deferred:
            value_of(each)
        cleanup.callback(_clean_up, self.instance)
        self.keywords = {name: value_of(value) for name, value in self.keywords.items()}

    def parts(self) -> Iterator[tuple[str, object]]:
        for values in (self.keywords, *(each.keywords for each in self.deferred)):
            for name, value in values.items():
                if not isinstance(value, Deferred):
                    yield f"the fixture {name!r}", value
        for name, value in getattr(self.instance, "__dict__", {}).items():
            yield f"self.{name}", value
        for fixture, effect in self.effects:
            yield f"{effect} by the fixture {fixture!r}", effect
        yield from Work(self.function).parts()

    def advice(self) -> str:
        return (
            ". Have each rank make its own, in a fixture with @reconvene.testing.on_each_rank, or keep it in "
            "this process, by running the ranks with the `distributed` fixture in place of the marker"
        )

    def run(self) -> None:
        if (result := super().run()) is not None:
            words = f"a test should return None, not {type(result).__name__}; did you mean to assert?"
            warnings.warn(pytest.PytestWarning(words), stacklevel=1)


def of_item(
    item: pytest.Function,
    test: Callable[..., Any],
    arguments: Mapping[str, Any],
    effects: Sequence[tuple[str, Call | Patch]],
) -> Body:
    instance = _without_its_runner(item.instance, item.name)
    stand_ins = {
        id(value): Deferred(name, STAND_INS[name], (), {})
        for name, value in item.funcargs.items()
        if name in STAND_INS and type(value).__module__.startswith(("_pytest", "pytest_mock"))
    }

    def for_ranks(values: Mapping[str, Any]) -> dict[str, Any]:
        for name, value in values.items():
            if isinstance(value, pytest.FixtureRequest | pytest.Config):
                raise TypeError(
                    f"the fixture {name!r} cannot reach the ranks, since it is pytest itself. "
                    "Have a fixture of your own take from it what the test needs"
                )
        return {name: stand_ins.get(id(value), value) for name, value in values.items()}

    deferred = [value for value in item.funcargs.values() if isinstance(value, Deferred)]
    for each in deferred:
        each.arguments, each.keywords = (instance,) * len(each.arguments), for_ranks(each.keywords)
    if inspect.ismethod(test) and test.__self__ is item.instance:
        test = types.MethodType(test.__func__, instance)
    return Body(test, (), for_ranks(arguments), instance=instance, deferred=deferred, effects=effects)


def _without_its_runner(instance: object, test: str) -> object:
    if isinstance(instance, unittest.TestCase):
        instance = copy.copy(instance)
        vars(instance).pop(test, None)
        vars(instance).update(_outcome=None, _cleanups=[])
    return instance


def _clean_up(instance: object) -> None:
    """What the test has given to `addCleanup`. `doCleanups` would swallow its errors."""
    with contextlib.ExitStack() as cleanup:
        for function, arguments, keywords in getattr(instance, "_cleanups", ()):
            cleanup.callback(function, *arguments, **keywords)


def _make(deferred: Deferred, keywords: dict[str, Any], cleanup: contextlib.ExitStack) -> Any:
    if isinstance(function := deferred.function, tuple):
        importlib.import_module(function[0])
        function = FUNCTIONS[function]
    if not inspect.isgeneratorfunction(function):
        return function(*deferred.arguments, **keywords)
    steps = function(*deferred.arguments, **keywords)
    cleanup.callback(next, steps, None)  # As in pytest, it does not see the test's exception.
    return next(steps)
