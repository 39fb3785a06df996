"""Phrases that status lines and errors share."""

from collections.abc import Sequence

LISTED = 6


def some(names: Sequence[object]) -> str:
    """A list that stays one short line in a job of any size."""
    listed = ", ".join(str(name) for name in names[:LISTED])
    return listed if len(names) <= LISTED else f"{listed} and {len(names) - LISTED} more"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
