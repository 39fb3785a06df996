"""Phrases that status lines and errors share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

LISTED = 6

T = TypeVar("T")


def some(items: Sequence[T], name: Callable[[T], str] = str) -> str:
    """A list that stays one short line in a job of any size."""
    listed = ", ".join(map(name, items[:LISTED]))
    return listed if len(items) <= LISTED else f"{listed} and {len(items) - LISTED} more"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
