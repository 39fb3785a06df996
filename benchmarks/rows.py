"""One measurement beside its peer's, and how it reads in the table."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Figure = float | Sequence[float]
"""One value, or that of each round. The rounds' median counts."""

CONFIDENCE = 0.9


@dataclass(frozen=True)
class Row:
    measure: str
    ours: Figure
    unit: str
    peer: str = ""
    theirs: Figure = math.nan
    """Infinite if it was given up on."""
    at_most: float | None = None
    ratio_at_most: float | None = None

    @property
    def ratio(self) -> float:
        theirs = _median(self.theirs)
        return _median(self.ours) / theirs if theirs > 0 else math.nan

    @property
    def is_missed(self) -> bool:
        limits = ((_median(self.ours), self.at_most), (self.ratio, self.ratio_at_most))
        return any(limit is not None and not value <= limit for value, limit in limits)

    def cells(self) -> list[str]:
        targets = []
        if self.at_most is not None:
            targets.append(self._quantity(self.at_most))
        if self.ratio_at_most is not None:
            targets.append(f"ratio {self.ratio_at_most:g}")
        return [
            self.measure,
            self._quantity(self.ours),
            f"{self.peer}: {self._quantity(self.theirs)}" if self.peer else "",
            _rounded(self.ratio) if 0 < self.ratio < math.inf else "",
            ", ".join(targets) + ": **missed**" * self.is_missed,
        ]

    def _quantity(self, figure: Figure) -> str:
        if (value := _median(figure)) == math.inf:
            return "did not finish"
        spread = (
            " ({} to {})".format(*map(_rounded, interval(figure))) if isinstance(figure, Sequence) else ""
        )
        return f"{_rounded(value)}{self.unit}{spread}"


def interval(rounds: Sequence[float]) -> tuple[float, float]:
    """The sign test's confidence interval for the median, which for up to 7 rounds is their whole range."""
    ordered, count = sorted(rounds), len(rounds)
    left_out = 0
    while 2 * sum(math.comb(count, below) for below in range(left_out + 2)) <= (1 - CONFIDENCE) * 2**count:
        left_out += 1
    return ordered[left_out], ordered[-1 - left_out]


def _median(figure: Figure) -> float:
    return statistics.median(figure) if isinstance(figure, Sequence) else figure


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
