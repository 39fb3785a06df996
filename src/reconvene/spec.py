"""The one description of a job, which every front end builds and every agent is given.

`reconvene run`, `horovodrun`, `rc.launch`, `LaunchConfig` and Dask each make a `JobSpec`. It is the same on
any host, and can be sent in a message. `config.node.resolve` then checks it against one host.
"""

import enum
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from reconvene.ipc.commands import with_local_rank
from reconvene.membership.model import JobPolicy
from reconvene.net.addresses import Endpoint
from reconvene.worker import run_path

TOKEN_VARIABLE = "RECONVENE_TOKEN"
ETCD_PASSWORD_VARIABLE = "RECONVENE_ETCD_PASSWORD"


class CommandKind(enum.Enum):
    """How a command's target is run."""

    SCRIPT = enum.auto()
    MODULE = enum.auto()
    RUN_PATH = enum.auto()
    PROGRAM = enum.auto()


class NumaMode(enum.StrEnum):
    """A value of --numa-binding."""

    NODE = "node"
    SOCKET = "socket"
    EXCLUSIVE = "exclusive"
    CORE_COMPLEX = "core-complex"


class RankVariables(enum.Enum):
    """Which variables tell a worker its place as it starts."""

    TORCHRUN = enum.auto()
    DEEPSPEED = enum.auto()
    """torchrun's, and those of DeepSpeed's launcher."""
    NONE = enum.auto()
    """For a single process that is not to take itself for a distributed job. `rc.init` still sets them."""


@dataclass(frozen=True)
class Command:
    """What each worker runs."""

    target: str
    arguments: tuple[str, ...] = ()
    kind: CommandKind = CommandKind.SCRIPT
    python: str = sys.executable
    """Each host replaces this with its own interpreter, or with PYTHON_EXEC."""
    folder: str | None = None
    """Where it runs, if not where the agent was started."""
    import_path: tuple[str, ...] = ()
    """Where libraries are preloaded from, if not where Python would look."""
    is_literal: bool = False
    """Whether `${local_rank}` in its arguments is left as it is."""
    digest: str = field(default="", repr=False)
    """That of the user's script, for the job's key, where the target is ours and stands in for it."""

    def argv_prefix(self) -> list[str]:
        """Returns the command line up to the script's own arguments."""
        match self.kind:
            case CommandKind.PROGRAM:
                return [self.target]
            case CommandKind.MODULE:
                return [self.python, "-u", "-m", self.target]
            case CommandKind.RUN_PATH:
                return [self.python, "-u", run_path.__file__, self.target]
        return [self.python, "-u", self.target]

    def arguments_of(self, local_rank: int) -> list[str]:
        """Returns the script's arguments for one worker."""
        return list(self.arguments) if self.is_literal else with_local_rank(self.arguments, local_rank)


@dataclass(frozen=True)
class Streams:
    """A value of --redirects or --tee: bit masks of STDOUT and STDERR."""

    everyone: int = 0
    by_local_rank: Mapping[int, int] = field(default_factory=dict)

    def include(self, local_rank: int, stream: int) -> bool:
        """Tells whether this stream of this worker is among them."""
        return bool(self.by_local_rank.get(local_rank, self.everyone) & stream)


@dataclass(frozen=True)
class JobSpec:
    """What a job is to run, and how. A field without a comment means what the flag of its name does."""

    command: Command
    nproc_per_node: str = "1"
    role: str = "default"
    policy: JobPolicy = field(default_factory=JobPolicy)
    """The job's id and size, and what follows a failure. All nodes go by the first one's."""
    world_sizes: frozenset[int] = frozenset()

    rdzv_backend: str = "static"
    rdzv_endpoint: str = ""
    rdzv_conf: Mapping[str, str] = field(default_factory=dict, repr=False)  # It may hold a password.
    standalone: bool = False
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int | None = None
    local_addr: str | None = None
    token_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None

    log_dir: str | None = None
    redirects: Streams = field(default_factory=Streams)
    tee: Streams = field(default_factory=Streams)
    log_line_prefix_template: str | None = None
    local_ranks_filter: frozenset[int] | None = None
    duplicate_stdout_filters: tuple[str, ...] = ()
    duplicate_stderr_filters: tuple[str, ...] = ()
    event_log_handler: str = "null"
    logs_specs: str = "default"
    dashboard_address: Endpoint | None = None

    signals_to_handle: str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    checkpoint_signal: signal.Signals | None = None
    shutdown_timeout: float | None = None
    exit_barrier_timeout: float | None = None
    """`math.inf` means no limit, whatever torchrun's variable says."""
    hang_timeout: float | None = None
    extra_start_time: float = 0.0
    """It is added to the join timeout before the job has formed, for agents that are slow to start."""
    extra_import_time: float = 0.0
    """It is added to the join timeout for libraries to load."""
    extra_drain_time: float = 0.0
    """It is added to the shutdown timeout for workers to reach a commit before their node leaves."""

    no_warm: bool = False
    keep_warm: float = 0.0
    preload: tuple[str, ...] = ()
    virtual_local_rank: bool = False
    numa_binding: NumaMode | None = None
    needs_store: bool = True
    """Whether the workers form a torch group."""
    limits_threads: bool = True
    """Whether several workers on a host get OMP_NUM_THREADS=1 if that is not set, as under torchrun."""
    rank_variables: RankVariables = RankVariables.TORCHRUN

    host_order: int = 0
    """This node's place among agents that were started together, which decides its first ranks."""
    first_local_rank: int = 0
    """It is above 0 for an agent that adds workers to a host which has one already."""
    workers_on_host: int | None = None
    """It is set where a scheduler starts several agents on a host, whose workers are to see one node."""
    horovod_host: str | None = None
    """Under `horovodrun`, this host's name as it was listed. Its workers then get Horovod's variables."""
