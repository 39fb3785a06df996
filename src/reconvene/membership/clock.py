"""Time as one process can vouch for it."""

from reconvene.constants import HEARTBEAT

# A longer gap between two steps means that we were not running.
LONGEST_STEP = 2 * HEARTBEAT
_ROUNDING = 1e-6


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self.awake = 0.0
        """Stands still while this process is stalled, so that it blames no one for its own absence."""
        self.wake_at = now

    def advance(self, now: float) -> None:
        self.awake += min(now - self.now, LONGEST_STEP)
        self.now = now

    def reached(self, deadline: float) -> bool:
        """Whether `awake` has come this far. If not, a tick is asked for when it will have."""
        if self.awake >= deadline:
            return True
        self.wake_in(deadline - self.awake + _ROUNDING)
        return False

    def wake_in(self, delay: float) -> None:
        self.wake_at = min(self.wake_at, self.now + delay)
