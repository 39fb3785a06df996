"""The lines of an event log. Users keep these, so a change of meaning needs a new VERSION.

`at` is seconds since the log began, on its writer's monotonic clock.
"""

import enum
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

VERSION = 2

# A larger value means a damaged log, and would keep the page's script busy for ever.
Seconds = Annotated[float, Meta(ge=0, le=1e10)]
Workers = Annotated[int, Meta(ge=0, le=4096)]
Count = Annotated[int, Meta(ge=0, le=2**53)]


class TimeKind(enum.StrEnum):
    """What a second of a job has gone to."""

    USEFUL = enum.auto()
    STARTING = enum.auto()
    SAVING = enum.auto()
    DONE_AGAIN = enum.auto()
    STALLED = enum.auto()
    PAUSED = enum.auto()
    RECOVERING = enum.auto()
    UNKNOWN = enum.auto()
    """The workers have run, and no progress has shown to what end."""


class Event(Struct, frozen=True, tag_field="event", tag=str.lower, omit_defaults=True):
    """One line of the log."""

    at: Seconds


class Log(Event, frozen=True):
    """The header, which is the first line."""

    version: int
    job: str
    script: str
    host: str
    pid: int
    began: Seconds
    """Seconds since 1970."""
    dropped: int = 0
    """How many older events were removed to keep the log within its size."""
    id: str = ""
    """It is the same in the logs of all of a job's nodes, also after a requeue."""


class NodeRanks(Struct, frozen=True, gc=False):
    """A node of a generation, with its ranks."""

    host: str
    pid: int
    first_rank: int
    workers: Workers


class Generation(Event, frozen=True):
    """A generation has started."""

    number: int
    restarts: Count
    is_recovery: bool
    nodes: tuple[NodeRanks, ...]
    run: str = ""
    is_late: bool = False
    """It had started some time before this node heard of it."""
    left: tuple[tuple[str, int], ...] | None = None
    """If it is given, these hosts and pids are gone since the last generation, and `nodes` are the new."""


class Working(Event, frozen=True):
    """The generation has made its first commit or heartbeat."""

    step: Count | None = None
    """The step that it has begun from."""
    training: int = 0
    is_relayed: bool = False
    """Only other nodes' workers show it, so this log hears of progress up to a second late."""


class Alive(Event, frozen=True):
    """The agent still runs, and the generation has come so far."""

    idle: Seconds | None = None
    """The time since its last progress, if it has made any."""
    step: Count | None = None
    training: int = 0
    """It tells the steps of one training from those of the script's next."""
    beats: Count = 0
    """The commits and heartbeats since the last such event."""
    saving: Seconds = 0.0
    """The time for which saves have held the training up, between that event's last progress and ours."""
    saving_after: Seconds = 0.0
    """The same since the last progress."""
    into_step: Seconds = 0.0
    """The time from the last step to the last progress, which heartbeats have shown."""


class Cause(Struct, frozen=True, omit_defaults=True):
    """The failure behind a pause or the end."""

    kind: str
    rank: int | None
    host: str
    exit_code: int
    detail: str = ""
    others: str = ""
    advice: str = ""


class Pause(Event, frozen=True):
    """A generation has ended, and the job is to go on."""

    reason: str
    cause: Cause | None = None
    idle: Seconds = 0.0
    """For how long before this the job had made no progress."""


class Wait(Event, frozen=True):
    """The job waits for something, or with no text has ceased to."""

    text: str = ""
    is_for_nodes: bool = False
    """Nothing can be done meanwhile, so the job is paused and not recovering."""


class Note(Event, frozen=True):
    """A line that the agent has shown on the console."""

    text: str


class Straggler(Event, frozen=True):
    """The others keep waiting for one rank."""

    text: str


class Stall(Event, frozen=True):
    """The job has made no progress for `idle` seconds, and runs on."""

    text: str
    idle: Seconds
    stacks: str = ""
    host: str = ""
    """This and the rank are those that stand out, if any do."""
    rank: int | None = None


class StallEnded(Event, frozen=True, tag="progress"):
    """The job makes progress again after a stall."""


class Saved(Event, frozen=True):
    """The latest checkpoint, which the job has written or resumed from."""

    commit: int
    folder: str
    age: Seconds = 0.0
    """How long ago it was written."""


class SaveFailed(Event, frozen=True, tag="save_failed"):
    """A save has failed, is held up or was skipped."""

    text: str


class RolledBack(Event, frozen=True, tag="rollback"):
    """The job has gone back from the commit that it had `reached`."""

    reached: int
    commit: int
    reason: str


class Summary(Event, frozen=True):
    """It stands for events that were dropped. Their seconds add up to the period that ends here."""

    seconds: dict[TimeKind, Seconds]
    failures: dict[str, Count] = {}
    """By host."""
    incidents: Count = 0
    generations: Count = 0
    restarts: Count = 0
    """Those of earlier runs, which the next generation does not count."""
    reached: dict[int, Count] = {}
    """The furthest step of each training."""
    step: Count | None = None
    training: int = 0
    first_step: Count | None = None
    """The step from which that training has begun."""
    pace: Seconds = 0.0
    """The usual time from one commit or heartbeat to the next."""
    recoveries: tuple[Seconds, ...] = ()
    """How long the latest have taken."""
    last_failure: tuple[str, Seconds] | None = None
    """Its reason, and how long ago it was."""
    has_progress: bool = False
    has_paused: bool = False
    unchecked: Seconds = 0.0
    """The useful time after restarts in which no step was counted, and which may have been done before."""

    @property
    def since(self) -> float:
        """Returns when its period begins."""
        return self.at - sum(self.seconds.values())


class End(Event, frozen=True):
    """This node's part in the job is over."""

    status: int
    reason: str
    cause: Cause | None = None
    idle: Seconds = 0.0
    advice: str = ""
    job: Literal["ended", "goes_on", "unknown"] = "unknown"
    """What the nodes have agreed on. One that is cut off cannot know."""


AnyEvent = (
    Log
    | Generation
    | Working
    | Pause
    | Wait
    | Note
    | Straggler
    | Stall
    | StallEnded
    | Saved
    | SaveFailed
    | RolledBack
    | Alive
    | Summary
    | End
)


def shifted(logged: Iterable[AnyEvent], seconds: float) -> list[AnyEvent]:
    """Returns events as a log has them that has begun so much earlier."""
    return [replace(event, at=round(max(0.0, event.at + seconds), 3)) for event in logged]
