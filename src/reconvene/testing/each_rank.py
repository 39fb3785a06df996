"""Fixtures that run in each rank, and not in pytest's own process."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import pytest

from reconvene.testing import marker

# The decorated functions by module and name. Pickle cannot find them, as that name leads to pytest's wrapper.
_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}


@dataclass(eq=False, repr=False)
class RankFixture:
    """A fixture that each rank is to run. In pytest's process it takes the place of the value."""

    name: str
    function: Callable[..., Any] | tuple[str, str]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __repr__(self) -> str:
        return f"<fixture {self.name!r}, made on each rank>"

    def set_up(self, keywords: dict[str, Any], cleanup: contextlib.ExitStack) -> Any:
        """Runs the fixture in a rank, adds its teardown to `cleanup`, and returns its value."""
        if isinstance(function := self.function, tuple):
            importlib.import_module(function[0])
            function = _FUNCTIONS[function]
        if not inspect.isgeneratorfunction(function):
            return function(*self.arguments, **keywords)
        steps = function(*self.arguments, **keywords)
        cleanup.callback(next, steps, None)  # As in pytest, it does not see the test's exception.
        return next(steps)


def on_each_rank(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes each rank of a distributed test run a fixture, in its group. It goes below `@pytest.fixture`.

    Args:
        function: A function or generator, for a fixture of function scope. Its `request` has only `param`.

    Returns:
        The function to give to `pytest.fixture`. In a test without the marker it is an ordinary fixture.

    Raises:
        TypeError: The function is a coroutine, or is a fixture already.
    """
    if not inspect.isfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError("@on_each_rank goes on a plain function or generator, below @pytest.fixture")
    key = (function.__module__, function.__qualname__)
    _FUNCTIONS[key] = function
    signature = inspect.signature(function)
    takes_request = "request" in signature.parameters

    @functools.wraps(function)
    def fixture(*arguments: Any, request: Any, **keywords: Any) -> Iterator[Any]:
        if request.scope != "function":
            _fail(f"each test has new ranks, so {request.fixturename!r} cannot have {request.scope} scope")
        is_for_ranks = marker.is_marked(request.node)
        if takes_request:
            keywords["request"] = _only_param(request) if is_for_ranks else request
        if is_for_ranks:
            # Several conftest files can share one module name, which leads only to the last of them.
            is_importable = "<" not in key[1] and vars(sys.modules.get(key[0], sys)) is function.__globals__
            yield RankFixture(request.fixturename, key if is_importable else function, arguments, keywords)
        elif inspect.isgeneratorfunction(function):
            yield from function(*arguments, **keywords)
        else:
            yield function(*arguments, **keywords)

    added = [] if takes_request else [inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY)]
    signature = signature.replace(parameters=[*signature.parameters.values(), *added])
    vars(fixture).update(__signature__=signature, runs_on_each_rank=True)
    return fixture


def check_dependencies(fixtures: dict[str, "pytest.FixtureDef[Any]"]) -> None:
    """Fails a test if a fixture that runs in pytest's process uses one whose value only the ranks have."""
    on_ranks = {name for name, fixture in fixtures.items() if hasattr(fixture.func, "runs_on_each_rank")}
    for name in fixtures.keys() - on_ranks:
        for used in on_ranks.intersection(fixtures[name].argnames):
            _fail(f"the fixture {name!r} uses {used!r}, which only the ranks have, so it needs this too")


def _only_param(request: Any) -> SimpleNamespace:
    return SimpleNamespace(param=request.param) if hasattr(request, "param") else SimpleNamespace()


def _fail(why: str) -> NoReturn:
    pytest.fail(f"@on_each_rank: {why}", pytrace=False)
