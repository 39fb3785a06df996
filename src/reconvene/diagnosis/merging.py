"""Makes one job's events of several logs: those of its nodes, and those from before and after a requeue.

Every node logs the same events, as far as it has heard of them. So for each period one log is chosen.
"""

import bisect
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reconvene.diagnosis import events
from reconvene.diagnosis.events import AnyEvent, End, Generation, Pause, Summary, Wait, shifted
from reconvene.diagnosis.log_reader import StoredLog

# Two nodes' times for one event differ by less.
SAME_TIME = 0.25
# A running job's logs end up to this share of its run time apart, or a second, as they log progress in turns.
SAME_END = 0.01
SAME_SAVE = 10.0  # Nodes that say the same of a save within so many seconds mean one event.
REQUEUED = "waiting for the job to be started again"
# Only the node whose workers save may know of these.
_OF_SAVES = events.Saved | events.SaveFailed | events.RolledBack


class _Piece(NamedTuple):
    """A period of one log in which its node has missed no generation."""

    start: float
    """From when on it knows what the job did."""
    events: list[AnyEvent]

    @property
    def end(self) -> float:
        return max(self.start, *(event.at for event in self.events))


def merged(logs: Sequence[StoredLog]) -> StoredLog:
    """Returns the whole job's log."""
    if len(logs) == 1:
        return logs[0]
    logs = _without_latecomers(sorted(logs, key=lambda each: each.header.began))
    offsets = _offsets(logs)
    first = min(offsets)
    aligned = [shifted(each.events, offset - first) for each, offset in zip(logs, offsets, strict=True)]
    pieces = [
        piece
        for each, offset in zip(aligned, offsets, strict=True)
        for piece in _pieces(each, offset - first)
    ]
    header = replace(
        logs[0].header,
        began=max(0.0, logs[0].header.began + first),
        dropped=max(each.header.dropped for each in logs),
    )
    return StoredLog(header, _with_saves(_joined(pieces), aligned), sum(each.unreadable for each in logs))


def _without_latecomers(logs: list[StoredLog]) -> list[StoredLog]:
    """Drops the logs of nodes that never got into a job that had formed, unless it has been requeued."""
    formed = [each for each in logs if any(isinstance(event, Generation) for event in each.events)]
    if not formed:
        return logs
    ended = max(each.header.began + each.events[-1].at for each in formed)
    ends = (event for each in formed for event in each.events if isinstance(event, End))
    has_succeeded = any(end.job != "goes_on" and not end.status for end in ends)
    return [*formed, *(each for each in logs if each.header.began > ended and not has_succeeded)]


def _offsets(logs: Sequence[StoredLog]) -> list[float]:
    """Returns when each log begins. Generations that both have seen start count before their wall clocks."""
    known: dict[object, float] = {}
    offsets = []
    for each in logs:
        seen = {identity: each.events[index].at for identity, index in _starts(each.events).items()}
        common = [known[identity] - at for identity, at in seen.items() if identity in known]
        offsets.append(statistics.median(common or [each.header.began - logs[0].header.began]))
        known = {identity: at + offsets[-1] for identity, at in seen.items()} | known
    return offsets


def _identity(generation: Generation) -> object:
    return generation.number, generation.run or tuple((each.host, each.pid) for each in generation.nodes[:1])


def _starts(logged: list[AnyEvent]) -> dict[object, int]:
    """Returns the generations that a node has seen start, each with its event's index."""
    found = ((index, event) for index, event in enumerate(logged) if isinstance(event, Generation))
    return {_identity(event): index for index, event in found if not event.is_late}


def _pieces(logged: list[AnyEvent], began: float) -> Iterator[_Piece]:
    piece, number, is_summarized = _Piece(began, []), 0, False
    for event in logged:
        if isinstance(event, Generation):
            has_missed = event.is_late or event.number not in (1, number + 1)
            begins_piece, is_summarized = has_missed and not is_summarized, False
        else:
            begins_piece = isinstance(event, Summary)
            is_summarized |= begins_piece
        if begins_piece:
            if number:  # Else the node has only waited to be let in.
                yield piece
            piece = _Piece(event.at, [])
        number = event.number if isinstance(event, Generation) else number
        piece.events.append(event)
    if piece.events:
        yield piece


def _joined(pieces: list[_Piece]) -> list[AnyEvent]:
    """Takes the piece that knows the latest, then the one that knows most up to its start, and so on."""
    if not pieces:
        return []
    began: dict[object, float] = {}
    for event in (event for piece in pieces for event in piece.events if isinstance(event, Generation)):
        began[_identity(event)] = min(event.at, began.get(_identity(event), event.at))
    later = _best(pieces, began, float("inf"))
    joined, start = later.events, later.start
    while candidates := [piece for piece in pieces if piece.start < start - SAME_TIME]:
        earlier = _best(candidates, began, start)
        if earlier.end >= start - SAME_TIME:
            joined = _overlapping(earlier.events, joined, start)
        elif joined and isinstance(summary := joined[0], Summary) and summary.since < earlier.end:
            start = summary.since  # Its sums cover the gap, and that piece too.
            continue
        else:
            resumed = joined[0].since if joined and isinstance(joined[0], Summary) else start
            joined = [*_until_requeued(earlier), Wait(resumed), *joined]
        start = earlier.start
    return joined


def _overlapping(earlier: list[AnyEvent], later: list[AnyEvent], start: float) -> list[AnyEvent]:
    """Joins two pieces at the first generation that both have seen start, or else where the later begins."""
    ours, theirs = _starts(earlier), _starts(later)
    if (first := next(iter(theirs), None)) in ours:
        return [*_going_on(earlier[: ours[first]]), *later[theirs[first] :]]
    kept = [each for each in earlier if each.at <= start + SAME_TIME * isinstance(each, Generation | Pause)]
    return [
        *_going_on(kept),
        *(each for each in later if not (isinstance(each, Summary) and each.at <= start)),
    ]


def _going_on(logged: list[AnyEvent]) -> list[AnyEvent]:
    """Returns events that others follow. The job's end among them was only the end of one run."""
    return [
        Pause(event.at, event.reason, event.cause, event.idle) if isinstance(event, End) else event
        for event in logged
        if not (isinstance(event, End) and event.job != "ended")
    ]


def _until_requeued(piece: _Piece) -> list[AnyEvent]:
    end = next((event for event in piece.events if isinstance(event, End)), None)
    pause = Pause(piece.end, "the logs break off, so the job's agents were probably killed")
    if end:
        pause = Pause(end.at, end.reason or "the job has succeeded", end.cause, end.idle)
    before = (event for event in piece.events if event is not end)
    return [*before, pause, Wait(piece.end, REQUEUED, is_for_nodes=True)]


def _best(pieces: list[_Piece], began: dict[object, float], until: float) -> _Piece:
    """Returns the piece that knows the job furthest, up to a moment. A node that was cut off knows less."""

    def knows(piece: _Piece) -> tuple[float, bool]:
        seen = [event for event in piece.events if event.at <= until + SAME_TIME]
        last = next((event for event in reversed(seen) if isinstance(event, Generation)), None)
        has_ended = any(isinstance(event, End) and event.job == "ended" for event in seen)
        return began[_identity(last)] if last else piece.start, has_ended

    known = [(knows(piece), piece) for piece in pieces]
    furthest = max(rank for rank, _ in known)
    equal = [piece for rank, piece in known if rank == furthest]
    end = min(until, max(piece.end for piece in equal))
    slack = max(1.0, SAME_END * end) if until == float("inf") else SAME_TIME
    return max((piece for piece in equal if piece.end >= end - slack), key=_merit)


def _merit(piece: _Piece) -> tuple[bool, int, float]:
    """Prefers a node that has stayed, whose own workers show their progress, and that came early."""
    has_left = any(isinstance(event, End) and event.job == "goes_on" for event in piece.events)
    own = sum(isinstance(event, events.Working) and not event.is_relayed for event in piece.events)
    return not has_left, own, -piece.start


def _with_saves(joined: list[AnyEvent], logs: list[list[AnyEvent]]) -> list[AnyEvent]:
    """Adds what only other logs say of saves."""
    said: dict[AnyEvent, list[float]] = {}
    for event in joined:
        if isinstance(event, _OF_SAVES):
            said.setdefault(_saying(event), []).append(event.at)
    times = list(itertools.accumulate((event.at for event in joined), max))
    added: dict[int, list[AnyEvent]] = {}
    for event in (event for logged in logs for event in logged if isinstance(event, _OF_SAVES)):
        known = said.setdefault(_saying(event), [])
        if not any(abs(at - event.at) < SAME_SAVE for at in known):
            known.append(event.at)
            added.setdefault(max(0, bisect.bisect(times, event.at) - 1), []).append(event)
    return [each for index, event in enumerate(joined) for each in (event, *added.get(index, ()))]


def _saying(event: AnyEvent) -> AnyEvent:
    return replace(event, at=0.0, age=0.0) if isinstance(event, events.Saved) else replace(event, at=0.0)
