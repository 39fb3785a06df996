"""Simulated time."""

import heapq
import itertools

# No scenario needs this many in one stretch, so more means a busy loop.
MAX_EVENTS = 500_000


class Timeline:
    def __init__(self, trace=None):
        self.now = 0.0
        self.trace = trace
        self._pending = []
        self._order = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._pending, (time, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def run(self, seconds):
        end, pending = self.now + seconds, self._pending
        for _ in range(MAX_EVENTS):
            if not pending or pending[0][0] > end:
                self.now = end
                return
            self.now, _, action, arguments = heapq.heappop(pending)
            action(*arguments)
        raise AssertionError(f"a busy loop at {self.now:.3f} s")

    def note(self, who, what):
        if self.trace:
            self.trace(f"{self.now:9.4f} {who:5} {what}")
