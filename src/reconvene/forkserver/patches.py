"""Watches the calls of a function by replacing it for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def observe(
    owner: object,
    name: str,
    *,
    before: Callable[..., object] | None = None,
    after: Callable[[Any], object] | None = None,
) -> Iterator[None]:
    """Shows each call's arguments to `before`, and its result to `after`, until the block ends."""
    original = getattr(owner, name)
    watching = True

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if watching and before:
            before(*args, **kwargs)
        result = original(*args, **kwargs)
        if watching and after:
            after(result)
        return result

    setattr(owner, name, observed)
    try:
        yield
    finally:
        watching = False  # A library may have kept a copy.
        if getattr(owner, name) is observed:
            setattr(owner, name, original)
