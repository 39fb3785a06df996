from typing import Any


class GroupError(RuntimeError):
    """A group has failed. The text gives the cause, and then what became of the other ranks."""

    rank: int | None = None
    """The rank that caused it, if one did."""
    exit_code: int | None = None
    """That rank's. Negative for a signal."""
    aftermath: str = ""
    """The part of the text that is about the other ranks."""
    rendering: Any = None
    """What the rank's `Stage` made of its exception."""


class GroupTimeout(GroupError, TimeoutError):
    """The text has every rank's stack."""
