"""Everything that an agent is told, already checked."""

import enum
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from reconvene.ipc.commands import with_local_rank
from reconvene.net.addresses import Endpoint
from reconvene.rendezvous.config import Rendezvous
from reconvene.worker import run_path

TOKEN_VARIABLE = "RECONVENE_TOKEN"
ETCD_PASSWORD_VARIABLE = "RECONVENE_ETCD_PASSWORD"
DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Form(enum.Enum):
    SCRIPT = enum.auto()
    MODULE = enum.auto()
    RUN_PATH = enum.auto()
    PROGRAM = enum.auto()


class NumaMode(enum.StrEnum):
    NODE = "node"
    SOCKET = "socket"
    EXCLUSIVE = "exclusive"
    CORE_COMPLEX = "core-complex"


@dataclass(frozen=True)
class Command:
    target: str
    arguments: tuple[str, ...] = ()
    form: Form = Form.SCRIPT
    python: str = sys.executable
    folder: str | None = None
    """Where it runs, if not where the agent was started."""
    import_path: tuple[str, ...] = ()
    """Where libraries are preloaded from, if not where Python would look."""
    is_literal: bool = False
    """`${local_rank}` in its arguments is left as it is."""

    def start(self) -> list[str]:
        """The command line up to the script's own arguments."""
        match self.form:
            case Form.PROGRAM:
                return [self.target]
            case Form.MODULE:
                return [self.python, "-u", "-m", self.target]
            case Form.RUN_PATH:
                return [self.python, "-u", run_path.__file__, self.target]
        return [self.python, "-u", self.target]

    def arguments_of(self, local_rank: int) -> list[str]:
        return list(self.arguments) if self.is_literal else with_local_rank(self.arguments, local_rank)


@dataclass(frozen=True)
class Streams:
    """A value of --redirects or --tee: bit masks of STDOUT and STDERR."""

    everyone: int = 0
    by_local_rank: Mapping[int, int] = field(default_factory=dict)

    def include(self, local_rank: int, stream: int) -> bool:
        return bool(self.by_local_rank.get(local_rank, self.everyone) & stream)


@dataclass(frozen=True)
class Logs:
    folder: str | None = None
    redirects: Streams = field(default_factory=Streams)
    tee: Streams = field(default_factory=Streams)
    console_ranks: frozenset[int] | None = None
    filters: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    prefix_template: str = "[${role_name}${local_rank}]:"


@dataclass(frozen=True)
class Config:
    command: Command
    rendezvous: Rendezvous
    workers: int = 1
    role: str = "default"
    logs: Logs = field(default_factory=Logs)
    master: Endpoint | None = None
    """Where the user of a static one-node job expects the store."""
    needs_store: bool = True
    warm: bool = True
    preload: tuple[str, ...] = ()
    signals: tuple[signal.Signals, ...] = DEFAULT_SIGNALS
    checkpoint_signal: signal.Signals | None = None
    hang_timeout: float | None = None
    dashboard: Endpoint | None = None
    virtual_local_rank: bool = False
    numa_binding: NumaMode | None = None
    host_order: int = 0
    first_local_rank: int = 0
    """Above 0 for an agent that adds workers to a host which has one already."""
    workers_on_host: int | None = None
    """Where a scheduler has started several agents on each host, whose workers are to see one node."""
    horovod_host: str | None = None
    """Under `horovodrun`: this host's name as it was listed."""
    remarks: tuple[str, ...] = ()
    """Said once, at the start."""

    @property
    def shutdown_timeout(self) -> float:
        return self.rendezvous.timeouts.grace
