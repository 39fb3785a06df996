"""A job's time as spans without gaps, so that what is drawn and what is summed cannot differ."""

import bisect
import copy
import math

from msgspec import Struct
from msgspec.structs import replace

from reconvene.diagnosis.events import TimeKind

# A save that holds the training up for so long has a span of its own.
LONG_SAVE = 0.5


class Span(Struct, frozen=True, array_like=True):
    """A period, and the seconds in it by kind. They are mixed where their order is not known."""

    start: float
    end: float
    seconds: dict[TimeKind, float]
    incident: int | None = None
    """The number of the incident that has cost it."""


class Ledger:
    """The spans from a job's start up to `until`, and their sums."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.seconds = dict.fromkeys(TimeKind, 0.0)
        self.until = 0.0
        self._open: tuple[TimeKind, int | None] | None = None  # What the last span can be lengthened by.

    def copy(self) -> "Ledger":
        """Returns a ledger that can go on without changing this one."""
        other = copy.copy(self)
        other.spans, other.seconds = self.spans.copy(), self.seconds.copy()
        return other

    def book(self, until: float, kind: TimeKind, incident: int | None = None, saving: float = 0.0) -> None:
        """Gives the time up to this moment to one kind, apart from so many seconds of saving in it."""
        if (length := until - self.until) <= 0:
            return
        saving = min(saving, length)
        parts = {kind: length - saving}
        if saving:
            parts[TimeKind.SAVING] = saving
        start = self.until
        self._count(until, parts)
        if self._open == (kind, incident):
            last = self.spans.pop()
            start = last.start
            parts = {
                each: last.seconds.get(each, 0.0) + parts.get(each, 0.0) for each in last.seconds | parts
            }
        self.spans.append(Span(start, until, parts, incident))
        self._open = (kind, incident)

    def book_save(self, until: float, seconds: float) -> float:
        """Books a long save as the next thing, to end by this moment. Returns what is left of a short one."""
        if seconds < LONG_SAVE:
            return seconds
        self.book(min(until, self.until + seconds), TimeKind.SAVING)
        return 0.0

    def book_mixed(self, until: float, seconds: dict[TimeKind, float]) -> None:
        """Divides the time up to this moment in the proportions of these seconds."""
        if (length := until - self.until) > 0 and (total := sum(seconds.values())):
            parts = {kind: each / total * length for kind, each in seconds.items() if each}
            self.spans.append(Span(self.until, until, parts))
            self._count(until, parts)
            self._open = None

    def take_for_loading(self, kind: TimeKind, since: float) -> None:
        """Takes the time of one kind since a moment for starting, or after a pause for recovering."""
        cause = None
        for index, span in enumerate(self.spans):
            if span.incident is not None and TimeKind.STALLED not in span.seconds:
                cause = span.incident
            if span.end > since and (seconds := span.seconds.get(kind)):
                new = TimeKind.STARTING if cause is None else TimeKind.RECOVERING
                parts = span.seconds | {kind: 0.0, new: span.seconds.get(new, 0.0) + seconds}
                self.spans[index] = Span(span.start, span.end, _without_zeros(parts), cause)
                self._move(seconds, kind, new)

    def rebook(self, old: TimeKind, new: TimeKind, since: float, until: float, incident: int | None) -> None:
        """Changes the kind of the time since a moment, in the spans that begin before another."""
        first = bisect.bisect(self.spans, since, key=lambda span: span.end)
        last, changed = bisect.bisect_left(self.spans, until, key=lambda span: span.start), []
        for span in self.spans[first:last]:
            seconds = span.seconds.get(old, 0.0)
            taken = min(seconds, span.end - since)
            cut = span.start if math.isclose(taken, span.end - span.start) else span.end - taken
            if cut > span.start:
                rest = _without_zeros(span.seconds | {old: seconds - taken})
                changed.append(replace(span, end=cut, seconds=rest))
            if taken:
                changed.append(Span(cut, span.end, {new: taken}, incident))
                self._move(taken, old, new)
        self.spans[first:last] = changed

    def forget(self, until: float) -> None:
        """Makes one span of those that have ended by this moment, but for the last."""
        count = min(bisect.bisect(self.spans, until, key=lambda span: span.end), len(self.spans) - 1)
        if count > 1:
            parts = {
                kind: sum(span.seconds.get(kind, 0.0) for span in self.spans[:count]) for kind in TimeKind
            }
            self.spans[:count] = [Span(0.0, self.spans[count].start, _without_zeros(parts))]

    def _move(self, seconds: float, old: TimeKind, new: TimeKind) -> None:
        self.seconds[old] = max(0.0, round(self.seconds[old] - seconds, 6))
        self.seconds[new] += seconds
        self._open = None

    def _count(self, until: float, parts: dict[TimeKind, float]) -> None:
        self.until = until
        for kind, seconds in parts.items():
            self.seconds[kind] += seconds


def _without_zeros(seconds: dict[TimeKind, float]) -> dict[TimeKind, float]:
    return {kind: each for kind, each in seconds.items() if each}
