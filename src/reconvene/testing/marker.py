"""Reads `@pytest.mark.distributed`. Every pytest run loads this, so it imports only what is public."""

import re
from typing import Any, NoReturn

import pytest

NAME = "distributed"
KEYWORDS = ("world_size", "backend", "timeout", "env", "init", "faults")
# The user property in which a test's report tells that its group was formed again.
RETRIED = "formation retried"
_SIZE_PARAMETER = "_distributed_world_size"


def is_marked(item: pytest.Item) -> bool:
    """Tells whether the test is to run on ranks. A project may also use the name as a label of its own."""
    marks = list(item.iter_markers(NAME))
    if not marks or not isinstance(item, pytest.Function):
        return False
    if any(isinstance(_size_in(mark), int | list | tuple | range) for mark in marks):
        return True
    declarations = [line for line in item.config.getini("markers") if re.match(rf"{NAME}\b", line)]
    return len(declarations) <= 1 and any(mark.args or mark.kwargs for mark in marks)  # One is ours.


def options(item: pytest.Item) -> dict[str, Any]:
    """Returns the keywords of the markers on a test's module, class and function. The closest wins."""
    found: dict[str, Any] = {}
    for mark in item.iter_markers(NAME):
        if len(mark.args) > 1:
            _fail("only world_size may be given without its name")
        found = {**dict(zip(KEYWORDS, mark.args, strict=False)), **mark.kwargs, **found}
    if unknown := found.keys() - set(KEYWORDS):
        _fail(f"it takes no {min(unknown)}, only {', '.join(KEYWORDS)}")
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    for name in (_SIZE_PARAMETER, "world_size"):
        if name in parameters:
            found["world_size"] = parameters[name]
    if "world_size" not in found:
        _fail("it needs a world_size")
    return found


def world_size(item: pytest.Item) -> Any:
    """Returns the number of a test's ranks, and fails a test that has no marker."""
    if not is_marked(item):
        _fail("the fixtures world_size and rank are for a test that has this marker")
    return options(item)["world_size"]


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Makes one test for each size, if the closest marker that has a size lists several."""
    given = map(_size_in, metafunc.definition.iter_markers(NAME))
    sizes = next((each for each in given if each is not None), None)
    if isinstance(sizes, list | tuple | range):
        metafunc.fixturenames.append(_SIZE_PARAMETER)
        metafunc.parametrize(_SIZE_PARAMETER, list(sizes), ids=lambda size: f"world_size={size}")


def _size_in(mark: pytest.Mark) -> Any:
    return mark.args[0] if mark.args else mark.kwargs.get("world_size")


def _fail(why: str) -> NoReturn:
    pytest.fail(f"@pytest.mark.{NAME}: {why}", pytrace=False)
