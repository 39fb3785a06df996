"""`LaunchConfig` and `elastic_launch`, as `torch.distributed.launcher.api` has them."""

import contextlib
import dataclasses
import functools
import os
import signal
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from reconvene import log
from reconvene._compat.torch import launcher
from reconvene.config import script_digest, values
from reconvene.constants import DEFAULT_JOB_ID
from reconvene.errors import NEVER_FORMED, NODE_LOST, UsageError, checked
from reconvene.ipc.commands import with_local_rank
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError
from reconvene.launching.job import RANK_COMMAND, JobHandle, start_job
from reconvene.launching.payload import Payload, RankHooks, RankOptions, Work
from reconvene.membership.model import JobPolicy, Outcome
from reconvene.net.addresses import parse_host
from reconvene.spec import Command, CommandKind, JobSpec, NumaMode, Streams

T = TypeVar("T")

_DEFAULT_EXIT_BARRIER = 300.0

logger = log.get_logger(__name__)


@dataclass
class LaunchConfig:
    """One node's settings for a job. Each field means what the flag of its name does to `reconvene run`.

    Several nodes need `rdzv_backend="c10d"` or `"etcd"` and the same `run_id`, or else `"static"` and
    `rdzv_configs["rank"]`. Without a `run_id`, a node gets a random one, so no other joins it.

    `numa_options` takes torch's `NumaOptions`, but a worker that cannot be bound always runs unbound.
    `metrics_cfg` is ignored. An `exit_barrier_timeout` of 300, which is torch's default, means no limit.
    """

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
    """A callable that runs `launch_agent` with the arguments of the call, and returns its results."""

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
        """Runs this node's share of the job, and returns its workers' results by global rank."""
        return launch_agent(self._config, self._entrypoint, list(args), self._health_check_server)


def launch_agent(
    config: LaunchConfig,
    entrypoint: Callable[..., Any] | str | None,
    args: list[Any],
    health_check_server: Any = None,
) -> dict[int, Any]:
    """Runs this node's share of a job.

    Args:
        config: The settings, as our `LaunchConfig` or torch's.
        entrypoint: The name of a program, or a function that forms the group itself.
        args: The entry point's arguments. `${local_rank}` in a string is filled in.
        health_check_server: A server to start before the job and to stop after it.

    Returns:
        The results of this node's workers by global rank, which are None for a program.

    Raises:
        ChildFailedError: A worker has failed, and no restart is left.
        SignalException: A signal has stopped the job.
        RendezvousTimeoutError: The job never formed.
        RendezvousConnectionError: Too many nodes were lost.
        GroupError: The job has failed for any other reason.
        ValueError: The job cannot run with these settings.
    """
    # Static nodes meet by rank, and have to agree on the id.
    if not config.run_id and (config.max_nodes == 1 or config.rdzv_backend != "static"):
        config.run_id = str(uuid.uuid4())
        if config.max_nodes > 1:
            logger.warning(
                "reconvene: no run_id was given, so other nodes can join only with run_id=%r", config.run_id
            )
    # It may be torch's own, of a release with fewer fields.
    known = {each.name for each in dataclasses.fields(LaunchConfig)}
    config = LaunchConfig(**{name: value for name, value in vars(config).items() if name in known})
    with contextlib.ExitStack() as cleanup:
        payload = None
        if isinstance(entrypoint, str):
            name = os.path.basename(entrypoint)
            command = Command(entrypoint, tuple(map(str, args)), CommandKind.PROGRAM)
        elif callable(entrypoint):
            name = getattr(entrypoint, "__name__", "the function")
            # The argument tells two jobs apart that have the same id, and names the job in `ps`.
            label = str(getattr(entrypoint, "__qualname__", type(entrypoint).__qualname__))
            digest = script_digest.of_function(entrypoint)
            command = dataclasses.replace(RANK_COMMAND, arguments=(label,), digest=digest)
            payload = Payload(_Entrypoint(entrypoint, args), RankOptions(), RankHooks())
            cleanup.callback(payload.close)
        else:
            raise TypeError(f"the entry point is a function or a program's name, not {entrypoint!r}")
        spec = _job_spec(config, command)
        if health_check_server:
            cleanup.callback(health_check_server.stop)
            if not getattr(health_check_server, "started", False):
                health_check_server.start()
        job = cleanup.enter_context(start_job(spec, os.environ, payload, CallerConsole(), shared=False))
        with _passing_on_signals(config.signals_to_handle, job) as caught:
            job.run_until(act=job.open_barriers)
        assert job.outcome
        if caught or job.outcome.status:
            raise _torch_error(name, job, job.outcome, caught)
        return {rank.number: rank.open_result() for rank in job.ranks if rank.exit_code == 0}


class _Entrypoint(Work):
    """A function that is called as torch's launcher would."""

    def run(self) -> object:
        """Calls the function, for which an exit with 0 is a success."""
        try:
            return super().run()
        except SystemExit as stop:
            if stop.code:
                raise
            return None

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        """Fills in `${local_rank}`."""
        local_rank = int(os.environ["LOCAL_RANK"])
        self.arguments = [
            with_local_rank([each], local_rank)[0] if type(each) is str else each for each in self.arguments
        ]


def _job_spec(config: LaunchConfig, command: Command) -> JobSpec:
    """Returns the job's specification. A field that is None or empty has its flag's default."""
    conf = {key: str(value) for key, value in config.rdzv_configs.items() if value is not None}
    node_rank = conf.pop("rank", None)
    if config.rdzv_backend != "static":
        node_rank = None
    exit_barrier = config.exit_barrier_timeout
    if exit_barrier == _DEFAULT_EXIT_BARRIER:  # Our default is to wait for as long as the others work.
        exit_barrier = None
    low, high = _checked(values.node_range, "--nnodes", f"{config.min_nodes}:{config.max_nodes}") or (1, 1)
    spec = JobSpec(
        command,
        nproc_per_node=_checked(str, "--nproc-per-node", config.nproc_per_node) or JobSpec.nproc_per_node,
        role=_checked(values.name, "--role", config.role) or JobSpec.role,
        policy=JobPolicy(
            job_id=_checked(values.name, "--rdzv-id", config.run_id) or DEFAULT_JOB_ID,
            min_nodes=low,
            max_nodes=high,
            max_restarts=_checked(values.whole_number, "--max-restarts", config.max_restarts) or 0,
        ),
        rdzv_backend=str(config.rdzv_backend or JobSpec.rdzv_backend),
        rdzv_endpoint=str(config.rdzv_endpoint or ""),
        rdzv_conf=conf,
        node_rank=_checked(values.whole_number, "--node-rank", node_rank) or 0,
        local_addr=_checked(parse_host, "--local-addr", config.local_addr),
        log_line_prefix_template=config.log_line_prefix_template,
        duplicate_stdout_filters=tuple(filter(None, map(str, config.duplicate_stdout_filters or ()))),
        duplicate_stderr_filters=tuple(filter(None, map(str, config.duplicate_stderr_filters or ()))),
        event_log_handler=str(config.event_log_handler or JobSpec.event_log_handler),
        signals_to_handle=config.signals_to_handle or JobSpec.signals_to_handle,
        shutdown_timeout=_checked(values.seconds, "--shutdown-timeout", config.shutdown_timeout),
        exit_barrier_timeout=_checked(values.seconds, "--exit-barrier-timeout", exit_barrier),
        virtual_local_rank=bool(config.virtual_local_rank),
        numa_binding=NumaMode(config.numa_options.affinity_mode) if config.numa_options else None,
    )
    if not config.logs_specs:
        return spec
    redirects, tee, local_ranks = launcher.log_routing(config.logs_specs)
    return dataclasses.replace(
        spec,
        log_dir=_checked(str, "--log-dir", config.logs_specs.root_log_dir),
        redirects=_streams("--redirects", redirects),
        tee=_streams("--tee", tee),
        local_ranks_filter=_checked(
            values.local_ranks, "--local-ranks-filter", ",".join(map(str, local_ranks or ()))
        ),
    )


def _checked(parse: Callable[[str], T], flag: str, value: object) -> T | None:
    """Returns a field's value if its flag would take it, and None for an empty one. Raises ValueError."""
    try:
        return None if value in (None, "") else checked(parse, flag, str(value))
    except UsageError as error:
        raise ValueError(str(error)) from None


def _streams(flag: str, std: Any) -> Streams:
    """Converts one of torch's `Std`, or a mapping of them by local rank."""
    if isinstance(std, Mapping):
        text = ",".join(f"{rank}:{int(each)}" for rank, each in std.items())
    else:
        text = str(int(std))
    return _checked(values.streams, flag, text) or Streams()


@contextlib.contextmanager
def _passing_on_signals(names: str, job: JobHandle) -> Iterator[list[signal.Signals]]:
    """Has these signals stop the job, where this thread can handle them. Yields a list of those that came."""
    caught: list[signal.Signals] = []
    if threading.current_thread() is not threading.main_thread():
        names = ""

    def stop(signum: int, _frame: object) -> None:
        if signum == signal.SIGINT and signum in caught:
            raise KeyboardInterrupt
        caught.append(signal.Signals(signum))
        job.stop(signum)

    with contextlib.ExitStack() as cleanup:
        for name in filter(None, names.split(",")):
            with log.suppress(KeyError, OSError):  # The agent warns of these.
                signum = signal.Signals[name.strip()]
                if signal.getsignal(signum) is not signal.SIG_IGN:
                    former = signal.signal(signum, stop)
                    cleanup.callback(functools.partial(signal.signal, signum, former or signal.SIG_DFL))
        yield caught


def _torch_error(name: str, job: JobHandle, outcome: Outcome, caught: Sequence[signal.Signals]) -> Exception:
    """Returns the job's error in torch's own classes, which callers' handlers and `@record` name."""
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
    for rank in job.ranks:
        if rank.number in outcome.consequences and rank.exit_code:
            failure = failures[rank.number] = ProcessFailure(rank.local_rank, rank.pid, rank.exit_code, "")
            failure.message = rank.raised.trace if rank.raised else failure.message
            failure.timestamp = max(failure.timestamp, first.timestamp)
    return ChildFailedError(name, failures)
