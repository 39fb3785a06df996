"""The messages between an agent and the two processes that fork for it: the reaper and the fork server.

Each request gets one reply, in order. `ChildExited` may come at any time. A reaper that is kept begins each
new connection with an `ServerOffer`.
"""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Spawn:
    """What all requests for a process share. The reply is `ChildStarted` or `ForkFailed`."""

    targets: tuple[int, ...]
    """The numbers that the child gives to the descriptors which come with the request."""
    cpus: tuple[int, ...] = ()
    is_worker: bool = False
    """Any other child keeps the stop signals blocked."""
    agent_pid: int = field(default_factory=os.getpid)


@dataclass(frozen=True)
class Execute(Spawn):
    """Asks the reaper to run a program."""

    argv: list[str]
    variables: dict[str, str]
    folder: str | None


@dataclass(frozen=True)
class ForkWorker(Spawn):
    """Asks the fork server for a process that goes on to run the script."""

    changes: dict[str, str | None]
    """The variables that differ from the fork server's, with None for one to remove."""
    local_rank: int | None
    """What replaces `${local_rank}` in the arguments, unless they are literal."""


@dataclass(frozen=True)
class ForkStore(Spawn):
    """Asks the fork server for a process that serves a TCPStore."""


@dataclass(frozen=True)
class ForkSaver(Spawn):
    """Asks the fork server for a process that saves the node's last commit."""


@dataclass(frozen=True)
class Sweep:
    """Asks the reaper to end all its descendants but these. The reply is `Swept`."""

    keep: list[int]


@dataclass(frozen=True)
class Preload:
    """Each job's first request to a fork server, for the imports.

    The reply is `Preloaded`, or else `PreloadFailed` from a new one, and `Outdated` from one that has served.
    One that has rested gets its three standard streams with it.
    """

    script: str | None
    module: str | None
    through_runpy: bool
    import_path: tuple[str, ...]
    extra_modules: tuple[str, ...]
    per_worker_variables: list[str]
    processes_per_restart: int
    arguments: tuple[str, ...]
    variables: dict[str, str] = field(repr=False)
    circumstances: dict[str, str]
    """What else Python and libraries note as they start, each by its name in a message."""
    is_kept: bool
    """Whether it is to serve later launches too."""


@dataclass(frozen=True)
class Rest:
    """Asks the fork server to let go of all that belongs to its job. The reply is `Resting`."""


@dataclass(frozen=True)
class KeepServer:
    """Asks the reaper to end all but the fork server, and to wait for another agent. The reply is `Resting`.

    It comes with the folder for the reaper's socket, and the connection to the fork server.
    """

    key: str
    seconds: float
    server_pid: int
    script: str
    folder: str
    inherited: dict[str, str]
    """What the reaper has inherited from its first launcher."""


@dataclass(frozen=True)
class Resting:
    """Says that the process is ready to be kept, or why it is not."""

    problem: str = ""


@dataclass(frozen=True)
class ServerOffer:
    """Says what a reaper keeps, and for how much longer."""

    kept: KeepServer
    seconds_left: float


@dataclass(frozen=True)
class Take:
    """Makes the caller a kept reaper's agent. The reply is `Taken`."""


@dataclass(frozen=True)
class Taken:
    """Brings the connection to the fork server, and the file that lists the agent's folders."""


@dataclass(frozen=True)
class ChildStarted:
    """Says that the process which was asked for exists."""

    pid: int


@dataclass(frozen=True)
class ForkFailed:
    """Says why the system has refused another process."""

    error: str


@dataclass(frozen=True)
class ChildExited:
    """Says that a child has ended. The code is negative for a signal."""

    pid: int
    code: int


@dataclass(frozen=True)
class Swept:
    """Names the processes that even SIGKILL has not ended."""

    survivors: list[int]


@dataclass(frozen=True)
class Preloaded:
    """Says that the fork server is ready, and what it has learned of the script."""

    pid: int = 0
    """It is not that of the process which was started, but of the copy that has finished the imports."""
    has_torch: bool = False
    may_use_torch: bool = True
    is_inside_import: bool = False
    """It has paused an import, so that some modules are only complete in workers."""
    warnings: tuple[str, ...] = ()
    files: dict[str, int] = field(default_factory=dict)
    """When the first file of each preloaded package was written, in nanoseconds."""


@dataclass(frozen=True)
class PreloadFailed:
    """Says why this fork server must not fork, so that workers start cold."""

    warning: str


@dataclass(frozen=True)
class Outdated:
    """Says why a new fork server would not be like this one."""

    reason: str


ReaperRequest = Execute | Sweep | KeepServer
ForkRequest = ForkWorker | ForkStore | ForkSaver
ServerRequest = ForkRequest | Preload | Rest
Reply = ChildStarted | ForkFailed | ChildExited | Swept | Preloaded | PreloadFailed | Outdated | Resting
