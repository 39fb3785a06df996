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

    def take_for_loading(self, kind: TimeKind, since: float, incident: int | None = None) -> None:
        """Takes the time of one kind since a moment for starting, or after an incident for recovering."""
        for index in range(bisect.bisect(self.spans, since, key=lambda span: span.end), len(self.spans)):
            span = self.spans[index]
            if seconds := span.seconds.get(kind):
                cause = incident if span.incident is None else span.incident
                new = TimeKind.STARTING if cause is None else TimeKind.RECOVERING
                parts = span.seconds | {new: span.seconds.get(new, 0.0) + seconds}
                del parts[kind]
                self.spans[index] = Span(span.start, span.end, parts, cause)
                self.seconds[new] += seconds
                self.seconds[kind] = max(0.0, round(self.seconds[kind] - seconds, 6))
        self._open = None

    def take_for_done_again(self, since: float, incident: int | None) -> None:
        """Takes the useful time since a moment for work that an incident has undone."""
        index = bisect.bisect(self.spans, since, key=lambda span: span.end)
        later, self.spans[index:] = self.spans[index:], []
        for span in later:
            useful = span.seconds.get(TimeKind.USEFUL, 0.0)
            undone = min(useful, span.end - since)
            cut = span.start if math.isclose(undone, span.end - span.start) else span.end - undone
            if cut > span.start:
                rest = span.seconds | {TimeKind.USEFUL: useful - undone}
                self.spans.append(replace(span, end=cut, seconds=_without_zeros(rest)))
            if undone:
                self.spans.append(Span(cut, span.end, {TimeKind.DONE_AGAIN: undone}, incident))
                self.seconds[TimeKind.DONE_AGAIN] += undone
                self.seconds[TimeKind.USEFUL] = max(0.0, round(self.seconds[TimeKind.USEFUL] - undone, 6))
        self._open = None

    def forget(self, until: float) -> None:
        """Makes one span of those that have ended by this moment, but for the last."""
        count = min(bisect.bisect(self.spans, until, key=lambda span: span.end), len(self.spans) - 1)
        if count > 1:
            parts = {
                kind: sum(span.seconds.get(kind, 0.0) for span in self.spans[:count]) for kind in TimeKind
            }
            self.spans[:count] = [Span(0.0, self.spans[count].start, _without_zeros(parts))]

    def _count(self, until: float, parts: dict[TimeKind, float]) -> None:
        self.until = until
        for kind, seconds in parts.items():
            self.seconds[kind] += seconds


def _without_zeros(seconds: dict[TimeKind, float]) -> dict[TimeKind, float]:
    return {kind: each for kind, each in seconds.items() if each}
