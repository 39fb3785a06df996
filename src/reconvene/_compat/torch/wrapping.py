"""Wraps a function of `torch.distributed`, if that is loaded."""

import sys
from collections.abc import Callable
from typing import Any


def wrap(name: str, wrapping: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    package = sys.modules.get("torch.distributed")
    if function := getattr(package, name, None):
        wrapped = wrapping(function)
        for home in (package, sys.modules[function.__module__]):  # Pickle looks for it in the second.
            setattr(home, name, wrapped)
