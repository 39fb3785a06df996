"""One measurement beside its peer's, and how it reads in the table."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float = math.nan
    """Infinite if it was given up on."""
    at_most: float | None = None
    ratio_at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.theirs > 0 else math.nan

    @property
    def is_missed(self) -> bool:
        limits = ((self.ours, self.at_most), (self.ratio, self.ratio_at_most))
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

    def _quantity(self, value: float) -> str:
        return "did not finish" if value == math.inf else f"{_rounded(value)}{self.unit}"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
