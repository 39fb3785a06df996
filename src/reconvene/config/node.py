"""Resolves a job's specification on one host."""

import dataclasses
import math
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from reconvene._compat import linux, pydevd
from reconvene.config import values
from reconvene.config.command import checked_command
from reconvene.config.rendezvous import resolve_rendezvous
from reconvene.config.worker_count import worker_count
from reconvene.errors import UsageError, checked, checked_variable
from reconvene.membership.model import JobPolicy, Timeouts
from reconvene.net.addresses import Endpoint
from reconvene.rendezvous.config import Rendezvous
from reconvene.spec import Command, CommandKind, JobSpec

SHUTDOWN_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
EXIT_BARRIER_VARIABLE = "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"
PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
DEFAULT_PREFIX = "[${role_name}${local_rank}]:"


@dataclass(frozen=True)
class NodeConfig:
    """Everything that an agent is told: the specification, and what it comes to on this host."""

    spec: JobSpec
    command: Command
    workers: int
    rendezvous: Rendezvous
    master: Endpoint | None
    """Where the user of a static one-node job expects the store."""
    warm: bool
    keeps_warm: bool
    """Whether the fork server comes from an earlier launch if it can, and is kept for a later one."""
    signals: tuple[signal.Signals, ...]
    prefix_template: str
    warnings: tuple[str, ...]
    """The agent shows these once, at its start."""

    @property
    def shutdown_timeout(self) -> float:
        """Returns the seconds that stopping workers have before they are killed."""
        return self.rendezvous.timeouts.grace


def resolve(spec: JobSpec, variables: Mapping[str, str]) -> NodeConfig:
    """Reads the files, devices and environment variables that a specification depends on.

    Raises UsageError if the job cannot run on this host as specified.
    """
    warnings = _flags_without_effect(spec)
    command = checked_command(spec.command, variables)
    rendezvous, master = resolve_rendezvous(spec, variables, warnings)
    exit_barrier = _seconds(spec.exit_barrier_timeout, EXIT_BARRIER_VARIABLE, variables)
    timeouts = replace(
        rendezvous.timeouts,
        grace=shutdown_timeout(spec.shutdown_timeout, variables),
        exit_barrier=None if exit_barrier == math.inf else exit_barrier,
        extra_start_time=spec.extra_start_time,
        extra_import_time=spec.extra_import_time,
        extra_drain_time=spec.extra_drain_time,
    )
    workers, policy = checked(worker_count, "--nproc-per-node", spec.nproc_per_node), rendezvous.policy
    if policy.max_nodes == 1 and policy.min_workers > workers and not policy.min_slots:
        raise UsageError(f"--min-workers={policy.min_workers} is more than the job's {workers}")
    if spec.world_sizes:
        policy = _with_sizes(policy, spec.world_sizes, workers)
    if spec.local_ranks_filter and min(spec.local_ranks_filter) >= workers:
        warnings.append(
            f"--local-ranks-filter hides all output, as the local ranks here end at {workers - 1}"
        )
    if workers > 1 and spec.limits_threads and "OMP_NUM_THREADS" not in variables:
        warnings.append(
            "OMP_NUM_THREADS=1 for each worker, so that they do not overload the CPUs; set it to tune"
        )
    # A wrapper in PYTHON_EXEC, such as a profiler, has to see each worker start.
    warm = not spec.no_warm and command.kind is not CommandKind.PROGRAM and command.python == sys.executable
    if spec.preload and not warm:
        warnings.append("--preload has no effect with --no-warm, --no-python or PYTHON_EXEC")
    signals = signals_to_handle(spec.signals_to_handle, warnings)
    return NodeConfig(
        spec=spec,
        command=command,
        workers=workers,
        rendezvous=dataclasses.replace(rendezvous, policy=policy, timeouts=timeouts),
        master=master,
        warm=warm,
        keeps_warm=_keeps_warm(spec, warm, warnings),
        signals=signals,
        prefix_template=spec.log_line_prefix_template or variables.get(PREFIX_VARIABLE) or DEFAULT_PREFIX,
        warnings=tuple(warnings),
    )


def _keeps_warm(spec: JobSpec, warm: bool, warnings: list[str]) -> bool:
    if not spec.keep_warm:
        return False
    if not warm:
        warnings.append("--keep-warm has no effect with --no-warm, --no-python or PYTHON_EXEC")
    elif pydevd.is_following():
        warnings.append("--keep-warm has no effect under a debugger, which must see the fork server start")
    return warm and linux.IS_LINUX and not pydevd.is_following()


def signals_to_handle(text: str, warnings: list[str]) -> tuple[signal.Signals, ...]:
    """Returns the signals that --signals-to-handle names, and adds a warning for names that are none."""
    found = {name.strip(): values.signal_named(name) for name in text.split(",") if name.strip()}
    if bad := [name for name, signum in found.items() if signum is None]:
        warnings.append(f"--signals-to-handle: cannot handle {', '.join(bad)}")
    return tuple(signum for signum in found.values() if signum)


def shutdown_timeout(given: float | None, variables: Mapping[str, str]) -> float:
    """Returns the given --shutdown-timeout, or else that of torchrun's variable, or else the default."""
    seconds = _seconds(given, SHUTDOWN_VARIABLE, variables)
    return Timeouts().grace if seconds is None else seconds


def _flags_without_effect(spec: JobSpec) -> list[str]:
    """Returns a warning for each flag whose lack of effect the user would notice."""
    why = {}
    if (name := spec.logs_specs) != JobSpec.logs_specs:
        import importlib.metadata  # Slow to load, and seldom needed.

        if not importlib.metadata.entry_points(group="torchrun.logs_specs", name=name):
            raise UsageError(f"--logs-specs={name!r}: no such entry point in torchrun.logs_specs")
        why["--logs-specs"] = "plug-ins need torch"
    if spec.event_log_handler != JobSpec.event_log_handler:
        why["--event-log-handler"] = "its handlers live in torch"
    return [f"{flag} has no effect: {reason}, which the agent never loads" for flag, reason in why.items()]


def _seconds(given: float | None, variable: str, variables: Mapping[str, str]) -> float | None:
    return checked_variable(values.seconds, variable, variables) if given is None else given


def _with_sizes(policy: JobPolicy, sizes: frozenset[int], workers: int) -> JobPolicy:
    """Returns the policy with only those numbers of nodes that make one of the --world-sizes."""
    if policy.min_workers:
        raise UsageError("--world-sizes cannot go with --min-workers, which lets a job run at any size")
    counts = frozenset(count for count in range(1, policy.max_nodes + 1) if count * workers in sizes)
    if not (in_range := [count for count in counts if count >= policy.min_nodes]):
        raise UsageError(
            f"--world-sizes has none that --nnodes={policy.nnodes} can make with {workers} workers on each"
        )
    return replace(policy, min_nodes=min(in_range), max_nodes=max(in_range), node_counts=counts)
