"""The errors of a group that was launched from Python."""

from typing import Any


class GroupError(RuntimeError):
    """A group has failed. The text gives the cause, and then what became of the other ranks."""

    rank: int | None = None
    """The rank that caused it, if one did."""
    exit_code: int | None = None
    """That rank's exit code, which is negative for a signal."""
    aftermath: str = ""
    """The part of the text that is about the other ranks."""
    rendering: Any = None
    """What `RankHooks.render` made of that rank's exception."""


class GroupTimeout(GroupError, TimeoutError):
    """A group has run out of time. The text has every rank's stack."""
