"""Follows a job's steps, to tell new ones from those that it has made before a failure."""

import copy

RATE_WINDOW, MAX_RECENT = 60.0, 200
MAX_TRAININGS = 1000


class Steps:
    """The present step, the furthest of each training, and the recent rate."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.training = 0
        self.first: int | None = None
        """The step from which the present training has begun. One above 0 came from a checkpoint."""
        self.reached: dict[int, int] = {}
        self._recent: tuple[tuple[float, int], ...] = ()

    @property
    def behind(self) -> int:
        """Returns how many steps are yet to be done again."""
        return 0 if self.step is None else max(0, self.reached.get(self.training, 0) - self.step)

    def copy(self) -> "Steps":
        """Returns one that can go on without changing this one."""
        other = copy.copy(self)
        other.reached = self.reached.copy()
        return other

    def rate(self) -> float | None:
        """Returns the recent steps a second, up to the last of them."""
        if len(self._recent) < 2:
            return None
        (began, first), (ended, last) = self._recent[0], self._recent[-1]
        return (last - first) / (ended - began) if ended > began else None

    def begin(self, at: float | None, step: int | None, training: int) -> None:
        """Notes the step from which a generation goes on, and when it does if that is known."""
        if training != self.training or self.first is None:
            self.first = step
        self.step, self.training = step, training
        self._recent = () if at is None or step is None else ((at, step),)

    def advance(self, at: float, step: int | None, training: int) -> float:
        """Notes progress, and returns the share of it that had been made before."""
        if step is None:
            return 0.0
        if self.step is not None and training == self.training and step < self.step:
            self.reached[training] = self.first = step  # With no failure, this is a new training.
            self.begin(at, step, training)
        elif self.step is None or training != self.training:
            self.begin(at, step, training)
        assert self.step is not None
        behind, made = self.behind, step - self.step
        self.step, self.reached[training] = step, max(step, self.reached.pop(training, 0))
        if len(self.reached) > MAX_TRAININGS:
            del self.reached[next(iter(self.reached))]
        if not made:
            return float(behind > 0)
        recent = self._recent
        while len(recent) > 1 and recent[1][0] < at - RATE_WINDOW:
            recent = recent[1:]
        self._recent = (*recent[-MAX_RECENT:], (at, step))
        return min(1.0, behind / made)
