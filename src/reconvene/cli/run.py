"""`reconvene run`: from words and variables to the agent's configuration."""

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from reconvene.agent import foreground
from reconvene.agent.config import Config, Form, Logs, NumaMode
from reconvene.cli import grammar, values
from reconvene.cli.command import command
from reconvene.cli.completion import PRINT_COMPLETION, print_completion
from reconvene.cli.flags import FLAGS
from reconvene.cli.rendezvous import rendezvous
from reconvene.cli.scheduler_defaults import SchedulerEnv, scheduler_env
from reconvene.cli.scheduler_hooks import scheduler_hooks
from reconvene.cli.worker_count import worker_count
from reconvene.console import STDERR, STDOUT
from reconvene.constants import LOOPBACK
from reconvene.errors import UsageError
from reconvene.membership.model import JobPolicy, Timeouts
from reconvene.net.addresses import Endpoint

SHUTDOWN_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
EXIT_BARRIER_VARIABLE = "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"


def run(argv: Sequence[str]) -> int:
    given, _ = grammar.parse((*FLAGS, PRINT_COMPLETION), argv, os.environ, defaults=False)
    if given.print_completion:
        print_completion()
        return 0
    if lists_hosts(given):
        from reconvene.cli.over_ssh import run_on_hosts

        return run_on_hosts(argv)
    around, config = configure_here(argv, given)
    with contextlib.ExitStack() as cleanup:
        return foreground.run(config, scheduler_hooks(given, around, config, cleanup))


def configure_here(argv: Sequence[str], given: argparse.Namespace) -> tuple[SchedulerEnv, Config]:
    """With the defaults of whatever has started this process."""
    around = scheduler_env(given, os.environ)
    return around, around.adapt(configure(argv, {**os.environ, **around.variables(given)}))


def lists_hosts(given: argparse.Namespace) -> bool:
    return any(each is not None for each in (given.hosts, given.hostfile, given.host_discovery_script))


def configure(argv: Sequence[str], variables: Mapping[str, str], **overrides: object) -> Config:
    options, words = grammar.parse(FLAGS, argv, variables)
    vars(options).update(overrides)
    remarks = _without_effect(options)
    to_run = command(words, options, variables)
    meeting, master = rendezvous(options, variables, remarks)
    timeouts = replace(
        meeting.timeouts,
        grace=shutdown_timeout(options, variables),
        exit_barrier=_seconds(options.exit_barrier_timeout, EXIT_BARRIER_VARIABLE, variables),
    )
    meeting = dataclasses.replace(meeting, timeouts=timeouts)
    workers = grammar.checked(worker_count, "--nproc-per-node", options.nproc_per_node)
    if meeting.policy.max_nodes == 1 and options.min_workers > workers:
        raise UsageError(f"--min-workers={options.min_workers} is more than the job's {workers}")
    if options.world_sizes:
        meeting = dataclasses.replace(
            meeting, policy=_with_sizes(meeting.policy, options.world_sizes, workers)
        )
    if options.local_ranks_filter and min(options.local_ranks_filter) >= workers:
        remarks.append(f"--local-ranks-filter hides all output, as the local ranks here end at {workers - 1}")
    if workers > 1 and "OMP_NUM_THREADS" not in variables:
        remarks.append(
            "OMP_NUM_THREADS=1 for each worker, so that they do not overload the CPUs; set it to tune"
        )
    # A wrapper in PYTHON_EXEC, such as a profiler, has to see each worker start.
    warm = not options.no_warm and to_run.form is not Form.PROGRAM and to_run.python == sys.executable
    if options.preload and not warm:
        remarks.append("--preload has no effect with --no-warm, --no-python or PYTHON_EXEC")
    return Config(
        command=to_run,
        rendezvous=meeting,
        workers=workers,
        role=options.role,
        logs=_logs(options, variables),
        master=master,
        warm=warm,
        preload=tuple(options.preload or ()),
        signals=signals_to_handle(options.signals_to_handle, remarks),
        checkpoint_signal=options.checkpoint_signal,
        hang_timeout=options.hang_timeout,
        dashboard=options.dashboard_address or (Endpoint(LOOPBACK, 0) if options.dashboard else None),
        virtual_local_rank=bool(options.virtual_local_rank),
        numa_binding=NumaMode(options.numa_binding) if options.numa_binding else None,
        remarks=tuple(remarks),
    )


def _with_sizes(policy: JobPolicy, sizes: frozenset[int], workers: int) -> JobPolicy:
    if policy.min_workers:
        raise UsageError("--world-sizes cannot go with --min-workers, which lets a job run at any size")
    counts = frozenset(count for count in range(1, policy.max_nodes + 1) if count * workers in sizes)
    if not (in_range := [count for count in counts if count >= policy.min_nodes]):
        raise UsageError(
            f"--world-sizes has none that --nnodes={policy.nnodes} can make with {workers} workers on each"
        )
    return replace(policy, min_nodes=min(in_range), max_nodes=max(in_range), node_counts=counts)


def _logs(options: argparse.Namespace, variables: Mapping[str, str]) -> Logs:
    template = options.log_line_prefix_template or variables.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    return Logs(
        folder=options.log_dir or None,
        redirects=options.redirects,
        tee=options.tee,
        console_ranks=options.local_ranks_filter,
        filters={STDOUT: options.duplicate_stdout_filters, STDERR: options.duplicate_stderr_filters},
        prefix_template=template or Logs.prefix_template,
    )


def signals_to_handle(text: str, remarks: list[str]) -> tuple[signal.Signals, ...]:
    found = {name.strip(): values.signal_named(name) for name in text.split(",") if name.strip()}
    if bad := [name for name, signum in found.items() if signum is None]:
        remarks.append(f"--signals-to-handle: cannot handle {', '.join(bad)}")
    return tuple(signum for signum in found.values() if signum)


def shutdown_timeout(options: argparse.Namespace, variables: Mapping[str, str]) -> float:
    given = _seconds(options.shutdown_timeout, SHUTDOWN_VARIABLE, variables)
    return Timeouts().grace if given is None else given


def _seconds(flag: float | None, variable: str, variables: Mapping[str, str]) -> float | None:
    """Returns the flag's value, or else the variable's, or None if neither is given."""
    if flag is None and (text := variables.get(variable)):
        return grammar.checked(values.seconds, variable, text)
    return flag


def _without_effect(options: argparse.Namespace) -> list[str]:
    """Remarks for the flags whose absence the user could notice."""
    remarks = []
    if options.event_log_handler != "null":
        remarks.append(
            "--event-log-handler has no effect: its handlers live in torch, which the agent never loads"
        )
    if options.logs_specs not in (None, "default"):
        import importlib.metadata  # Slow to load, and seldom needed.

        if not importlib.metadata.entry_points(group="torchrun.logs_specs", name=options.logs_specs):
            raise UsageError(
                f"--logs-specs={options.logs_specs!r}: no such entry point in torchrun.logs_specs"
            )
        remarks.append("--logs-specs has no effect: plug-ins need torch, which the agent never loads")
    return remarks
