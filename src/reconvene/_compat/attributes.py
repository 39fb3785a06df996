"""Replaces attributes of other libraries' objects for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def owner_of(root: object, path: str) -> tuple[Any, str]:
    """Returns the object that has the last attribute of a dotted path, and that attribute's name."""
    *steps, name = path.split(".")
    return functools.reduce(getattr, steps, root), name


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an object's own attribute for the length of the block, even one that a DataLoader guards."""
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


@contextlib.contextmanager
def wrapped(
    root: object, paths: Mapping[str, str], wrappers: Mapping[str, Callable[..., Any]]
) -> Iterator[None]:
    """Has each wrapper called in place of the method at the path of its name, with that method first."""
    with contextlib.ExitStack() as undo:
        for step, wrapper in wrappers.items():
            owner, name = owner_of(root, paths[step])
            undo.enter_context(replaced(owner, name, functools.partial(wrapper, getattr(owner, name))))
        yield
