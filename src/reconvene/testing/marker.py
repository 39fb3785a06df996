"""`@pytest.mark.distributed`."""

import re
from typing import Any, NoReturn

import pytest
from _pytest.nodes import Node

NAME = "distributed"
KEYWORDS = ("world_size", "backend", "timeout", "env", "init", "faults")
_SIZE = "_distributed_world_size"


def register(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{NAME}(world_size, backend=None, timeout=120): run the test on every rank of a new process group",
    )


def is_marked(node: Node) -> bool:
    """A project may use this name already, for a label of its own."""
    marks = list(node.iter_markers(NAME))
    if not marks or not isinstance(node, pytest.Function):
        return False
    sizes = (mark.args[0] if mark.args else mark.kwargs.get("world_size") for mark in marks)
    if any(isinstance(size, int | list | tuple | range) for size in sizes):
        return True
    is_declared = sum(bool(re.match(rf"{NAME}\b", line)) for line in node.config.getini("markers")) > 1
    return not is_declared and any(mark.args or mark.kwargs for mark in marks)


def options(node: Node) -> dict[str, Any]:
    """Those of a module, a class and a function together. The closest wins."""
    found: dict[str, Any] = {}
    for mark in node.iter_markers(NAME):
        if len(mark.args) > 1:
            _refuse("only world_size may be given without its name")
        found = {**dict(zip(KEYWORDS, mark.args, strict=False)), **mark.kwargs, **found}
    if unknown := found.keys() - set(KEYWORDS):
        _refuse(f"it takes no {min(unknown)}, only {', '.join(KEYWORDS)}")
    parameters = getattr(getattr(node, "callspec", None), "params", {})
    for name in (name for name in (_SIZE, "world_size") if name in parameters):
        found["world_size"] = parameters[name]
    if "world_size" not in found:
        _refuse("it needs a world_size")
    return found


def world_size(node: Node) -> Any:
    if not is_marked(node):
        _refuse("the fixtures world_size and rank are for a test that has this marker")
    return options(node)["world_size"]


def parametrize(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers(NAME)
    given = (mark.args[0] if mark.args else mark.kwargs.get("world_size") for mark in marks)
    sizes = next((each for each in given if each is not None), None)
    if isinstance(sizes, list | tuple | range):
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, list(sizes), ids=lambda size: f"world_size={size}")


def _refuse(why: str) -> NoReturn:
    pytest.fail(f"@pytest.mark.{NAME}: {why}", pytrace=False)
