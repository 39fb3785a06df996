"""Fixtures that run in each rank, and not in pytest's own process."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import pytest

from reconvene.testing import marker

FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}
"""By module and name, since that name now leads to pytest's wrapper, and so is no use to pickle."""


@dataclass(eq=False, repr=False)
class Deferred:
    """Stands for a fixture's value until a rank makes it."""

    fixture: str
    function: Callable[..., Any] | tuple[str, str]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __repr__(self) -> str:
        return f"<fixture {self.fixture!r}, made on each rank>"


def on_each_rank(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `@pytest.fixture`. Each rank of a distributed test then runs the fixture, in its group."""
    if not inspect.isfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError("@on_each_rank goes on a plain function or generator, below @pytest.fixture")
    key = (function.__module__, function.__qualname__)
    FUNCTIONS[key] = function
    signature = inspect.signature(function)
    takes_request = "request" in signature.parameters

    @functools.wraps(function)
    def fixture(*arguments: Any, request: Any, **keywords: Any) -> Iterator[Any]:
        if request.scope != "function":
            _refuse(f"each test has new ranks, so {request.fixturename!r} cannot have {request.scope} scope")
        is_deferred = marker.is_marked(request.node)
        if takes_request:
            plain = SimpleNamespace(param=request.param) if hasattr(request, "param") else SimpleNamespace()
            keywords["request"] = plain if is_deferred else request
        if is_deferred:
            # Several conftest files can share one module name, which leads only to the last of them.
            has_a_name = "<" not in key[1] and vars(sys.modules.get(key[0], sys)) is function.__globals__
            yield Deferred(request.fixturename, key if has_a_name else function, arguments, keywords)
        elif inspect.isgeneratorfunction(function):
            yield from function(*arguments, **keywords)
        else:
            yield function(*arguments, **keywords)

    added = [] if takes_request else [inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY)]
    signature = signature.replace(parameters=[*signature.parameters.values(), *added])
    vars(fixture).update(__signature__=signature, runs_on_each_rank=True)
    return fixture


def refuse_early_use(item: pytest.Function) -> None:
    """A fixture that runs in pytest's process would get no more than the stand-in."""
    fixtures = {name: found[-1] for name, found in item._fixtureinfo.name2fixturedefs.items() if found}
    deferred = {name for name, fixture in fixtures.items() if hasattr(fixture.func, "runs_on_each_rank")}
    for name in fixtures.keys() - deferred:
        for used in deferred.intersection(fixtures[name].argnames):
            _refuse(f"the fixture {name!r} uses {used!r}, which only the ranks have, so it needs this too")


def _refuse(why: str) -> NoReturn:
    pytest.fail(f"@on_each_rank: {why}", pytrace=False)
