"""All that the page shows of a job, or what has changed since it last asked."""

import bisect

from msgspec import Struct
from msgspec.structs import replace

from reconvene.diagnosis.account import Account
from reconvene.diagnosis.events import End, Log, TimeKind
from reconvene.diagnosis.incidents import GenerationSpan, Incident, Stay, readable
from reconvene.diagnosis.ledger import Span
from reconvene.diagnosis.overview import Figure, LiveFacts, Overview, figures, overview, tone
from reconvene.text import as_shown

_INCIDENT_KINDS = (TimeKind.DONE_AGAIN, TimeKind.STALLED, TimeKind.PAUSED, TimeKind.RECOVERING)


class HostHistory(Struct, frozen=True):
    """When a host was in the job, and for how many incidents it is to blame."""

    name: str
    failures: int
    stays: tuple[Stay, ...]


class Timeline(Struct):
    """A job as the page shows it. Its spans, incidents and generations are those from `since` on."""

    header: Log
    overview: Overview
    tone: str
    figures: list[Figure]
    hosts: list[HostHistory]
    spans: list[Span]
    incidents: list[Incident]
    generations: list[GenerationSpan]
    notes: list[tuple[float, str]]
    incident_count: int
    """It includes those that were dropped from the log."""
    generation_count: int
    restarts: int
    end: End | None
    since: float
    settled: float
    """Nothing that begins before this is going to change, unless `revision` does."""
    revision: str = ""
    viewer: str = ""
    """The name by which a live page asks for updates. It is empty once there will be no more."""
    logs: int = 1
    """Of how many event logs it is made."""
    unreadable: int = 0


def build_timeline(
    header: Log, account: Account, live: LiveFacts | None = None, since: float = 0.0
) -> Timeline:
    """Returns the timeline of an account whose time is all booked."""
    history, spans, end = account.incidents, account.ledger.spans, account.end
    spans = spans[bisect.bisect_left(spans, since, key=lambda span: span.start) :]
    failures, generations, summary = history.failures, history.generations, overview(account, live)
    restart = (each.since for each in reversed(history.listed) if each.number == account.restarted_by)
    return Timeline(
        header=header,
        overview=summary,
        tone=tone(summary),
        figures=figures(summary),
        hosts=[
            HostHistory(name, failures[name], history.stays.get(name, ()))
            for name in history.stays | failures
        ],
        spans=spans,
        incidents=_with_costs([each for each in history.listed if each.since >= since], spans),
        generations=[each for each in generations if each.start >= since],
        notes=[(at, text) for at, text in account.notes if at >= since],
        incident_count=history.count,
        generation_count=history.dropped_generations + len(generations),
        restarts=history.earlier_restarts + (history.generation.restarts if history.generation else 0),
        end=end and replace(end, reason=as_shown(end.reason), cause=end.cause and readable(end.cause)),
        since=since,
        settled=min(next(restart, 0.0), generations[-1].start if generations else 0.0),
    )


def _with_costs(incidents: list[Incident], spans: list[Span]) -> list[Incident]:
    costs: dict[int | None, tuple[float, float]] = {}
    for span in spans:
        if lost := sum(span.seconds.get(kind, 0.0) for kind in _INCIDENT_KINDS):
            costs[span.incident] = (span.end, costs.get(span.incident, (0.0, 0.0))[1] + lost)
    found = ((each, *costs.get(each.number, (each.at, 0.0))) for each in incidents)
    return [replace(each, until=max(until, each.at), lost=round(lost, 3)) for each, until, lost in found]
