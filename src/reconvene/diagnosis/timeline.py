"""Events, folded into spans of time and what was lost between them."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from reconvene.diagnosis import events
from reconvene.diagnosis.events import AnyEvent, Cause, End, Log, NodeRanks


class Span(Struct):
    """A generation. It made progress from `working` to `idle`."""

    number: int
    is_recovery: bool
    nodes: tuple[NodeRanks, ...]
    start: float
    working: float
    idle: float
    end: float


class Incident(Struct):
    """From the last progress of one generation to the first of the next."""

    at: float
    since: float
    until: float
    reasons: list[str]
    cause: Cause | None
    generation: int


class Timeline(Struct):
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


def build(header: Log, logged: Iterable[AnyEvent], now: float | None = None) -> Timeline:
    """`now` is for a job that still runs."""
    story = Timeline(header, 0.0, [], [], [], is_live=now is not None)
    running: Span | None = None
    open_incident: Incident | None = None
    for event in logged:
        story.now = max(story.now, event.at)
        if not isinstance(event, events.Working):  # Only that is written after its time.
            event = replace(event, at=story.now)
        match event:
            case events.Generation(at, number, restarts, is_recovery, nodes):
                _stop(running, at, 0.0)
                story.spans.append(running := Span(number, is_recovery, nodes, at, at, at, at))
                story.restarts = restarts
                if open_incident:
                    open_incident.until, open_incident = at, None
            case events.Working(at) if running:
                running.working = max(at, running.start)
                if story.incidents and story.incidents[-1].until == running.start:
                    story.incidents[-1].until = running.working
            case events.Pause(at, reason, cause, idle) if running:
                _stop(running, at, idle)
                open_incident = Incident(at, running.idle, at, [reason], cause, running.number)
                story.incidents.append(open_incident)
                running = None
            case events.Pause(_, reason, cause) if open_incident:
                open_incident.reasons.append(reason)
                open_incident.cause = open_incident.cause or cause
            case End(at, _, reason, cause, idle) as end:
                _stop(running, at, idle)
                if running and cause:
                    story.incidents.append(Incident(at, running.idle, at, [reason], cause, running.number))
                story.end, running = end, None
            case events.Note() | events.Straggler():
                story.notes.append(event)
            case events.SaveFailed(at, text):
                story.notes.append(events.Note(at, text))
            case events.Rollback(at, reached, commit, reason):
                story.notes.append(
                    events.Note(at, f"went back from commit {reached} to commit {commit}: {reason}")
                )
    story.now = max(story.now, now or 0.0)
    _stop(running, story.now, 0.0)
    if open_incident:
        open_incident.until = story.now
    story.lost = sum(each.until - each.since for each in story.incidents)
    if story.spans and (elapsed := story.now - story.spans[0].working) > 0:
        story.goodput = max(0.0, 1 - story.lost / elapsed)
    return story


def _stop(span: Span | None, at: float, idle: float) -> None:
    if span:
        span.end, span.idle = at, max(at - idle, span.working)
