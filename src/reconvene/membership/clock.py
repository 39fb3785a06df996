"""Time as a process can vouch for it."""

# A gap between steps this much longer than a heartbeat means that we were not running.
STALL = 0.5


class AwakeClock:
    """Stands still while this process is stalled, so that it blames no one for its own absence."""

    def __init__(self, now: float, heartbeat: float) -> None:
        self._longest_step = heartbeat + STALL
        self._last = now
        self.time = 0.0

    def advance(self, now: float) -> None:
        self.time += min(now - self._last, self._longest_step)
        self._last = now
