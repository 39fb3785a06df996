"""The messages between an agent daemon and the Python program that started it, which is its caller.

The caller sends `StartJob`. The daemon answers with a `Refusal`, or tells of each worker's start and exit,
passes on each `Failure` as the agent describes it, and ends with the job's `Outcome`.
"""

from dataclasses import dataclass, field

from reconvene.membership.model import Failure, Outcome
from reconvene.spec import JobSpec


@dataclass(frozen=True)
class StartJob:
    """Runs a job, whose workers inherit these environment variables."""

    spec: JobSpec
    variables: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class StopJob:
    """Ends the job. Its workers get the signal, unless they end by themselves within `after` seconds."""

    signum: int
    after: float = 0.0


@dataclass(frozen=True)
class WorkerStarted:
    """A worker has started. The message carries the caller's end of a connection to it."""

    pid: int
    local_rank: int
    rank: int
    world_size: int
    status_file: str


@dataclass(frozen=True)
class WorkerExited:
    """A worker has exited. If that is a failure, the agent's description follows."""

    pid: int
    exit_code: int
    was_stopped: bool
    """Whether the agent had begun to end it."""


@dataclass(frozen=True)
class Refusal:
    """The job cannot run on this host as specified."""

    text: str


ToDaemon = StartJob | StopJob
FromDaemon = WorkerStarted | WorkerExited | Failure | Outcome | Refusal
