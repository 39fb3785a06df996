"""`LaunchConfig` and `elastic_launch`, as `torch.distributed.launcher.api` has them."""

import contextlib
import dataclasses
import functools
import logging
import os
import signal
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reconvene import log
from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.ipc.commands import with_local_rank
from reconvene.launching import daemon_pool
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError
from reconvene.launching.job import RANK_SCRIPT, Job
from reconvene.launching.payload import InitOptions, Payload, RankHooks, Work
from reconvene.membership.model import Outcome
from reconvene.spec import NumaMode

_DEFAULT_EXIT_BARRIER = 300.0


@dataclass
class LaunchConfig:
    """Each field means what the flag of the same name means to `reconvene run`."""

    min_nodes: int
    max_nodes: int
    nproc_per_node: int
    logs_specs: Any = None
    run_id: str = ""
    role: str = "default_role"
    rdzv_endpoint: str = ""
    rdzv_backend: str = "etcd"
    rdzv_configs: dict[str, Any] = field(default_factory=dict, repr=False)  # It may hold a password.
    rdzv_timeout: int = -1
    max_restarts: int = 3
    monitor_interval: float = 0.1
    start_method: str = "spawn"
    log_line_prefix_template: str | None = None
    metrics_cfg: dict[str, str] = field(default_factory=dict)
    local_addr: str | None = None
    event_log_handler: str = "null"
    numa_options: Any = None
    signals_to_handle: str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    duplicate_stdout_filters: list[str] | None = None
    duplicate_stderr_filters: list[str] | None = None
    virtual_local_rank: bool = False
    shutdown_timeout: int | None = None
    exit_barrier_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.rdzv_timeout != -1:
            self.rdzv_configs["timeout"] = self.rdzv_timeout
        self.rdzv_configs.setdefault("timeout", 900)
        if self.shutdown_timeout is None:
            self.shutdown_timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
        if self.shutdown_timeout < 0:
            raise ValueError(f"shutdown_timeout={self.shutdown_timeout}: expected a number of seconds")
        if self.exit_barrier_timeout is None:
            given = os.environ.get("TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT")
            self.exit_barrier_timeout = float(given or _DEFAULT_EXIT_BARRIER)
        if self.exit_barrier_timeout < 0:
            raise ValueError(
                f"exit_barrier_timeout={self.exit_barrier_timeout}: expected a number of seconds"
            )


class elastic_launch:
    """Calling it runs this node's share of a job, and returns its workers' results by global rank.

    The entry point is a function, which forms the group itself, or the name of a program.
    """

    def __init__(
        self,
        config: LaunchConfig,
        entrypoint: Callable[..., Any] | str | None,
        health_check_server: Any = None,
    ) -> None:
        self._config = config
        self._entrypoint = entrypoint
        self._health_check_server = health_check_server

    def __call__(self, *args: Any) -> dict[int, Any]:
        return launch_agent(self._config, self._entrypoint, list(args), self._health_check_server)


def launch_agent(
    config: LaunchConfig,
    entrypoint: Callable[..., Any] | str | None,
    args: list[Any],
    health_check_server: Any = None,
) -> dict[int, Any]:
    # Static nodes meet by rank, and have to agree on the id.
    if not config.run_id and (config.max_nodes == 1 or config.rdzv_backend != "static"):
        config.run_id = str(uuid.uuid4())
        if config.max_nodes > 1:
            logging.getLogger(__name__).warning(
                "reconvene: no run_id was given, so other nodes can join only with run_id=%r", config.run_id
            )
    # It may be torch's own, of a release with fewer fields.
    known = {each.name for each in dataclasses.fields(LaunchConfig)}
    config = LaunchConfig(**{name: value for name, value in vars(config).items() if name in known})
    variables, console = dict(os.environ), CallerConsole()
    if config.log_line_prefix_template:
        variables["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = config.log_line_prefix_template
    with contextlib.ExitStack() as cleanup:
        payload = None
        if isinstance(entrypoint, str):
            name, command = os.path.basename(entrypoint), ["--no-python", "--", entrypoint, *map(str, args)]
        elif callable(entrypoint):
            name, command = getattr(entrypoint, "__name__", "the function"), [RANK_SCRIPT, _mark(entrypoint)]
            payload = Payload(_LikeTorchs(entrypoint, args), InitOptions(), RankHooks())
            cleanup.callback(payload.close)
        else:
            raise TypeError(f"the entry point is a function or a program's name, not {entrypoint!r}")
        if health_check_server:
            cleanup.callback(health_check_server.stop)
            if not getattr(health_check_server, "started", False):
                health_check_server.start()
        resident = cleanup.enter_context(daemon_pool.borrowed(console, shared=False))
        job = cleanup.enter_context(contextlib.closing(Job(resident, console, payload)))
        argv, grace = [*_flags(config), *command], config.shutdown_timeout or 0
        job.start(argv, variables, grace=grace, excuse=False, options={"rdzv_conf": _rdzv_conf(config)})
        with _passing_on_signals(config.signals_to_handle, job) as caught:
            while not (job.outcome or job.refusal):  # For as long as the job runs.
                job.step(None)
                job.open_barriers(after_the_function=True)
        if job.outcome is None:
            raise ValueError(job.refusal)
        if caught or job.outcome.status:
            raise _torchs_error(name, job, job.outcome, caught)
        done = (rank for rank in job.ranks.values() if rank.exit_code == 0)
        return {rank.number: rank.open_result() for rank in done}


class _LikeTorchs(Work):
    def run(self) -> object:
        try:
            return super().run()
        except SystemExit as stop:
            if stop.code:
                raise
            return None

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        local_rank = int(os.environ["LOCAL_RANK"])
        self.arguments = [
            with_local_rank([each], local_rank)[0] if type(each) is str else each for each in self.arguments
        ]


def _mark(function: Callable[..., Any]) -> str:
    """Tells two jobs apart that have the same id, and names the job in `ps`."""
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _rdzv_conf(config: LaunchConfig) -> dict[str, str]:
    """Returns the settings as the flag's parser would. The flag itself cannot hold a comma in a value."""
    given = config.rdzv_configs.items()
    return {key: str(value) for key, value in given if key != "rank" and value is not None}


def _flags(config: LaunchConfig) -> list[str]:
    values: dict[str, object] = {
        "nnodes": f"{config.min_nodes}:{config.max_nodes}",
        "nproc-per-node": config.nproc_per_node,
        "rdzv-id": config.run_id,
        "role": config.role,
        "rdzv-endpoint": config.rdzv_endpoint,
        "rdzv-backend": config.rdzv_backend,
        "node-rank": config.rdzv_configs.get("rank") if config.rdzv_backend == "static" else None,
        "max-restarts": config.max_restarts,
        "local-addr": config.local_addr,
        "event-log-handler": config.event_log_handler,
        "numa-binding": config.numa_options and NumaMode(config.numa_options.affinity_mode),
        "signals-to-handle": config.signals_to_handle,
        "duplicate-stdout-filters": _listed(config.duplicate_stdout_filters),
        "duplicate-stderr-filters": _listed(config.duplicate_stderr_filters),
    }
    if config.exit_barrier_timeout != _DEFAULT_EXIT_BARRIER:  # Ours is to wait as long as the others work.
        values["exit-barrier-timeout"] = config.exit_barrier_timeout
    if logs := config.logs_specs:
        values |= {
            "log-dir": logs.root_log_dir,
            "redirects": _streams(logs._redirects),
            "tee": _streams(logs._tee),
            "local-ranks-filter": _listed(sorted(logs._local_ranks_filter or ())),
        }
    flags = [f"--{name}={value}" for name, value in values.items() if value not in (None, "")]
    return flags + ["--virtual-local-rank"] * config.virtual_local_rank


def _listed(items: Sequence[object] | None) -> str:
    return ",".join(str(item).replace(",", ",,") for item in items or ())


def _streams(value: Any) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{rank}:{int(streams)}" for rank, streams in value.items())
    return str(int(value))


@contextlib.contextmanager
def _passing_on_signals(names: str, job: Job) -> Iterator[list[signal.Signals]]:
    caught: list[signal.Signals] = []

    def stop(signum: int, _frame: object) -> None:
        if signum == signal.SIGINT and signum in caught:
            raise KeyboardInterrupt
        caught.append(signal.Signals(signum))
        job.stop(signum)

    with contextlib.ExitStack() as cleanup:
        for name in names.split(",") if threading.current_thread() is threading.main_thread() else ():
            with log.suppress(KeyError, OSError):  # The agent remarks on these.
                signum = signal.Signals[name.strip()]
                if signal.getsignal(signum) is not signal.SIG_IGN:
                    former = signal.signal(signum, stop)
                    cleanup.callback(functools.partial(signal.signal, signum, former or signal.SIG_DFL))
        yield caught


def _torchs_error(name: str, job: Job, outcome: Outcome, caught: Sequence[signal.Signals]) -> Exception:
    """Of torch's own classes, which callers' handlers and `@record` name."""
    from torch.distributed.elastic import rendezvous
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

    if caught:
        return SignalException(f"stopped by {caught[0].name}", caught[0])
    if not (cause := outcome.cause):
        kinds = {
            NEVER_FORMED: rendezvous.RendezvousTimeoutError,
            NODE_LOST: rendezvous.RendezvousConnectionError,
        }
        return kinds.get(outcome.status, GroupError)(str(outcome.reason))
    is_here = cause.host == socket.gethostname()
    first = ProcessFailure(cause.local_rank, cause.pid, cause.exit_code, cause.error_file if is_here else "")
    if not first.error_file_data.get("message") or not os.path.isfile(first.error_file):
        first.message = f"{outcome.reason}\n{cause.detail}".rstrip()
    failures = {cause.rank: first}
    for rank in job.ranks.values():
        if rank.number in outcome.consequences and rank.exit_code:
            failure = failures[rank.number] = ProcessFailure(rank.local_rank, rank.pid, rank.exit_code, "")
            failure.message = rank.raised.trace if rank.raised else failure.message
            failure.timestamp = max(failure.timestamp, first.timestamp)
    return ChildFailedError(name, failures)
