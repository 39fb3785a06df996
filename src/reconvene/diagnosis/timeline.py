"""Folds events into spans of time, and works out what was lost between them."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from reconvene.diagnosis import events
from reconvene.diagnosis.events import AnyEvent, Cause, End, Log, NodeRanks


class Span(Struct):
    """The time of one generation. It made progress from `working` to `idle`."""

    number: int
    is_recovery: bool
    nodes: tuple[NodeRanks, ...]
    start: float
    working: float
    idle: float
    end: float


class Incident(Struct):
    """The time from the job's last progress to its next, in the next generation or after a stall."""

    at: float
    since: float
    until: float
    reasons: list[str]
    cause: Cause | None
    generation: int


class Timeline(Struct):
    """A job's generations and incidents, as the page shows them."""

    header: Log
    now: float
    spans: list[Span]
    incidents: list[Incident]
    notes: list[events.Note | events.Straggler]
    end: End | None = None
    is_live: bool = False
    restarts: int = 0
    lost: float = 0.0
    goodput: float | None = None
    """The share of the time since the first progress that was not lost."""
    unreadable: int = 0
    stall: str = ""
    """Why the job stands still at the end of the log, if it does."""


def build_timeline(header: Log, logged: Iterable[AnyEvent], now: float | None = None) -> Timeline:
    """Returns the timeline of these events. `now` is for a job that still runs."""
    timeline = Timeline(header, 0.0, [], [], [], is_live=now is not None)
    running: Span | None = None
    open_incident: Incident | None = None
    stall: Incident | None = None
    for event in logged:
        timeline.now = max(timeline.now, event.at)
        if not isinstance(event, events.Working):  # Only that one may be older than the event before it.
            event = replace(event, at=timeline.now)
        if stall and (isinstance(event, events.StallEnded) or (isinstance(event, End) and not event.cause)):
            stall.until, stall = event.at, None
        elif stall and isinstance(event, events.Pause | End):
            timeline.incidents.remove(stall)  # It goes on as the incident that ends the generation.
            event, stall = replace(event, idle=event.at - stall.since), None
        match event:
            case events.Stall(at, text, idle, stacks) if running and not stall:
                since = max(at - idle, running.working, *(each.until for each in timeline.incidents[-1:]))
                stall = Incident(at, min(since, at), at, [text], None, running.number)
                timeline.incidents.append(stall)
                timeline.notes.append(events.Note(at, f"{text}\n{stacks}".rstrip()))
            case events.Generation(at, number, restarts, is_recovery, nodes):
                _stop(running, at, 0.0)
                timeline.spans.append(running := Span(number, is_recovery, nodes, at, at, at, at))
                timeline.restarts = restarts
                if open_incident:
                    open_incident.until, open_incident = at, None
            case events.Working(at) if running:
                running.working = max(at, running.start)
                if timeline.incidents and timeline.incidents[-1].until == running.start:
                    timeline.incidents[-1].until = running.working
            case events.Pause(at, reason, cause, idle) if running:
                _stop(running, at, idle)
                open_incident = Incident(at, running.idle, at, [reason], cause, running.number)
                timeline.incidents.append(open_incident)
                running = None
            case events.Pause(_, reason, cause) if open_incident:
                open_incident.reasons.append(reason)
                open_incident.cause = open_incident.cause or cause
            case End(at, _, reason, cause, idle) as end:
                _stop(running, at, idle)
                if running and cause:
                    timeline.incidents.append(Incident(at, running.idle, at, [reason], cause, running.number))
                timeline.end, running = end, None
            case events.Note() | events.Straggler():
                timeline.notes.append(event)
            case events.SaveFailed(at, text):
                timeline.notes.append(events.Note(at, text))
            case events.RolledBack(at, reached, commit, reason):
                timeline.notes.append(
                    events.Note(at, f"went back from commit {reached} to commit {commit}: {reason}")
                )
    timeline.now = max(timeline.now, now or 0.0)
    _stop(running, timeline.now, 0.0)
    if open_incident:
        open_incident.until = timeline.now
    if stall:
        stall.until, timeline.stall = timeline.now, stall.reasons[0]
    timeline.lost = sum(each.until - each.since for each in timeline.incidents)
    if timeline.spans and (elapsed := timeline.now - timeline.spans[0].working) > 0:
        timeline.goodput = max(0.0, 1 - timeline.lost / elapsed)
    return timeline


def _stop(span: Span | None, at: float, idle: float) -> None:
    if span:
        span.end, span.idle = at, max(at - idle, span.working)
