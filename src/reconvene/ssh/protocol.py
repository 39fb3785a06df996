"""The messages between the driver and a remote agent.

The driver writes frames to the agent's standard input: a `RemoteSpec`, and then any `ToRemote`. The agent
writes each `FromRemote` as one line among its workers' standard error, after a marker that only the two know.
"""

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any

from reconvene.spec import JobSpec

DRIVER_HEARTBEAT = 5.0
# After so long without a message the driver counts as gone. A machine that loses power closes no connection.
DRIVER_TIMEOUT = 120.0


class Progress(enum.IntEnum):
    """How far a remote agent has come."""

    CONNECTING = 0
    STARTED = 1
    JOINED = 2
    HOLDS_STATE = 3
    SAVING = 4
    """Its workers are saving their last commit, which may take longer than their grace."""


@dataclass(frozen=True)
class RemoteSpec:
    """The job that a remote agent is to run, with what it needs from the driver's machine."""

    job: JobSpec
    variables: dict[str, str] = field(repr=False)
    folder: str
    token: str = field(repr=False)
    interfaces: tuple[str, ...] = ()
    """The workers use the first of these that the host has."""
    files: dict[str, bytes] | None = field(default=None, repr=False)
    """The contents of a folder for the workers, if they get one. The files that they add are sent back."""
    directory_port: int = 0
    """The port of the driver's directory. It is 0 if the user gave an endpoint, or the job has one node."""
    driver_address: str = ""
    """If it is empty, the agent goes by where the ssh connection came from."""
    driver_name: str = ""
    """The name of the driver's machine, for when the ssh connection came through a tunnel."""
    host: str = ""
    """The agent's host, as it is listed."""
    marker: str = ""
    """The random text before each of the agent's messages."""

    def with_job(self, **changes: Any) -> "RemoteSpec":
        """Returns a copy in which these fields of the job are replaced."""
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **changes))


@dataclass(frozen=True)
class DriverAlive:
    """The driver's heartbeat."""


@dataclass(frozen=True)
class SignalRemote:
    """Has the agent send a signal to itself. After SIGKILL there is no last save."""

    signum: int


@dataclass(frozen=True)
class RetireRemote:
    """Asks the agent to leave the job, unless it has come further than the driver knows."""

    known_progress: Progress


ToRemote = DriverAlive | SignalRemote | RetireRemote


@dataclass(frozen=True)
class RemoteProgress:
    """Tells the driver that the agent's progress has changed."""

    progress: Progress


@dataclass(frozen=True)
class RemoteLine:
    """One of the agent's own lines for the console."""

    text: str
    on_every_node: str
    """The text without what concerns this node alone. The driver shows one of the lines that share it."""


@dataclass(frozen=True)
class RetireAnswer:
    """Tells the driver whether the agent leaves, as `RetireRemote` has asked."""

    leaves: bool


@dataclass(frozen=True)
class FilePiece:
    """A part of a file that the workers have added to their folder."""

    name: str
    offset: int
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class RemoteEnded:
    """The agent's last message."""

    status: int
    with_the_job: bool
    """Whether the whole job has ended, and not just this agent."""


FromRemote = RemoteProgress | RemoteLine | RetireAnswer | FilePiece | RemoteEnded
