"""How ranks leave the elastic function. Workers import this, so it needs only the standard library."""

import enum


class LeavingWay(enum.StrEnum):
    """How a rank has left the elastic function."""

    RETURNED = enum.auto()
    EXITED = enum.auto()  # It called `sys.exit` with the status 0.
    RAISED = enum.auto()


class Need(enum.IntEnum):
    """What workers do about a rank that has left the elastic function."""

    UNKNOWN = 0  # They may well finish without it.
    IS_BLOCKED = 1  # They stand in a collective, and nothing moves.
    WAITS_AT_END = 2  # They have returned, which that rank never will.
    HAS_LEFT = 3
    COMMITS_ON = 4
