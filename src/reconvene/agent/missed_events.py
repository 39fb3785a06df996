"""Gets the events that a node has missed from its coordinator, so that every node tells of the whole job."""

import asyncio
import heapq

from msgspec import Struct
from msgspec.structs import replace

from reconvene.constants import HEARTBEAT
from reconvene.diagnosis import member_changes
from reconvene.diagnosis.event_log import EventLog
from reconvene.diagnosis.events import AnyEvent, Note, Summary, shifted
from reconvene.rendezvous.queries import Query
from reconvene.rendezvous.session import Session

# So many bytes of the latest events are sent whole, and of earlier ones the sums.
MAX_WHOLE = 256 * 1024
ASK_AGAIN = 5.0


class Past(Struct, frozen=True):
    """The job's events so far."""

    now: float
    dropped: int
    events: list[AnyEvent]


def past_of(log: EventLog) -> Past:
    """Returns the answer to a node that has missed events."""
    return Past(log.at(), *log.latest(MAX_WHOLE))


async def catch_up(session: Session, log: EventLog) -> None:
    """Takes the coordinator's events in the place of this log's. It tries for as long as the agent runs."""
    while True:
        await asyncio.sleep(HEARTBEAT)  # The workers' start goes first.
        job_state, past = session.job_state, await session.ask_coordinator(Query(events=True), Past)
        if past is None:
            await asyncio.sleep(ASK_AGAIN)
        elif session.job_state is job_state:  # Else this log is ahead of the answer.
            _adopt(log, past)
            return


def _adopt(log: EventLog, past: Past) -> None:
    earlier = past.now - log.at()
    if earlier < -HEARTBEAT or log.account.end:  # This node has been in the job for longer.
        return
    theirs = list(member_changes.in_full(past.events))
    said = {event.text for event in theirs if isinstance(event, Note)}
    ours = shifted((each for each in log.events if isinstance(each, Note) and each.text not in said), earlier)
    is_summed = theirs and isinstance(theirs[0], Summary)
    logged = [*theirs, *ours] if is_summed else heapq.merge(theirs, ours, key=lambda event: event.at)
    log.replace(replace(log.header, dropped=past.dropped), logged, earlier=earlier)
