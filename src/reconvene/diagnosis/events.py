"""The lines of an event log. Users keep these, so a change of meaning needs a new VERSION.

`at` is seconds since the log began, on its writer's monotonic clock.
"""

from typing import Annotated

from msgspec import Meta, Struct

VERSION = 1

# A larger value means a damaged log, and would keep the page's script busy for ever.
Seconds = Annotated[float, Meta(ge=0, le=1e10)]
Workers = Annotated[int, Meta(ge=0, le=4096)]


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


class NodeRanks(Struct, frozen=True):
    """A node of a generation, with its ranks."""

    host: str
    pid: int
    first_rank: int
    workers: Workers


class Generation(Event, frozen=True):
    """A generation has started."""

    number: int
    restarts: int
    is_recovery: bool
    nodes: tuple[NodeRanks, ...]


class Working(Event, frozen=True):
    """The generation has made its first commit or heartbeat on this node."""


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


class StallEnded(Event, frozen=True, tag="progress"):
    """The job makes progress again after a stall."""


class Saved(Event, frozen=True):
    """The latest checkpoint, which the job has written or resumed from."""

    commit: int
    folder: str


class SaveFailed(Event, frozen=True, tag="save_failed"):
    """A save has failed, is held up or was skipped."""

    text: str


class RolledBack(Event, frozen=True, tag="rollback"):
    """The job has gone back from the commit that it had `reached`."""

    reached: int
    commit: int
    reason: str


class Alive(Event, frozen=True):
    """The agent still runs, which shows how long it did if it is killed."""


class End(Event, frozen=True):
    """The job has its outcome."""

    status: int
    reason: str
    cause: Cause | None = None
    idle: Seconds = 0.0


AnyEvent = (
    Log
    | Generation
    | Working
    | Pause
    | Note
    | Straggler
    | Stall
    | StallEnded
    | Saved
    | SaveFailed
    | RolledBack
    | Alive
    | End
)
