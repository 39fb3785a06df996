"""A peer's clock, and its alarm."""

import math

from reconvene.constants import DEFAULT_HEARTBEAT_TIMEOUT, HEARTBEAT

NEVER = -math.inf  # The time of something that has not happened yet.
LONGEST_STEP = 2 * HEARTBEAT  # A longer gap between two steps means that this process was not running.
# A coordinator can keep up the usual pace of heartbeats for so many nodes, with a small share of one core.
NODES_AT_FULL_PACE = 1024
_ROUNDING = 1e-6


def default_heartbeat_timeout(max_nodes: int) -> float:
    """Returns how long a node may be silent. That grows with a job that is too large for the usual pace."""
    return DEFAULT_HEARTBEAT_TIMEOUT * max(max_nodes / NODES_AT_FULL_PACE, 1)


def heartbeat_interval(nodes: int, timeout: float) -> float:
    """Returns the time between two heartbeats, which a large job stretches as far as its timeout allows."""
    return HEARTBEAT * max(min(nodes / NODES_AT_FULL_PACE, timeout / DEFAULT_HEARTBEAT_TIMEOUT), 1)


class Clock:
    """The time, and for how much of it this process has been running."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.awake = 0.0  # It stands still in a stall, so that a node blames no one for its own absence.
        self.wake_at = now

    def advance(self, now: float) -> None:
        """Moves on to the time of a new step."""
        self.awake += min(now - self.now, LONGEST_STEP)
        self.now = now

    def reached(self, deadline: float) -> bool:
        """Tells whether `awake` has come this far. If not, it asks for a tick when it will have."""
        if self.awake >= deadline:
            return True
        self.wake_in(deadline - self.awake + _ROUNDING)
        return False

    def wake_in(self, delay: float) -> None:
        """Asks for a tick after this delay at the latest."""
        self.wake_at = min(self.wake_at, self.now + delay)
