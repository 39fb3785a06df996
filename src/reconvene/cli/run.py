"""`reconvene run`, which starts this node's agent, or over ssh one on each host."""

import argparse
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from reconvene.agent import foreground
from reconvene.cli import completion
from reconvene.cli.flags import FLAGS, job_spec, worker_command
from reconvene.cli.grammar import Flag, FlagParser, from_options
from reconvene.config import values
from reconvene.config.node import NodeConfig, resolve
from reconvene.errors import UsageError
from reconvene.schedulers.detection import SchedulerEnv, SchedulerFlags, detect
from reconvene.schedulers.hooks import scheduler_hooks
from reconvene.spec import Command

if TYPE_CHECKING:
    from reconvene.ssh.plan import DriverPlan

# torchrun has it from 2.14 on.
PRINT_COMPLETION = Flag(
    "print-completion",
    "print the completion script for bash or zsh, and exit",
    "SHELL",
    values.one_of("bash", "zsh"),
    from_variable=False,
    ours=True,
    group="for compatibility with torchrun",
)


def main(argv: Sequence[str]) -> int:
    """Runs the job, and returns its exit status."""
    options, words = parser().parse(argv, os.environ)
    if options.print_completion:
        return completion.main([])
    return start(options, worker_command(options, words))


def start(options: argparse.Namespace, command: Command) -> int:
    """Runs the job that parsed flags describe, and returns its exit status."""
    if lists_hosts(options):
        from reconvene.ssh.driver import drive  # Most jobs start without it, and so sooner.

        return drive(driver_plan(options, command))
    return on_this_node(options, command)


def on_this_node(options: argparse.Namespace, command: Command) -> int:
    """Runs this node's agent, and returns its exit status."""
    scheduler, config = node_config(options, command, os.environ)
    with contextlib.ExitStack() as cleanup:
        hooks = scheduler_hooks(scheduler, config, cleanup, options.health_port, requeue=options.requeue)
        return foreground.run(config, hooks)


def parser() -> FlagParser:
    """Returns the command's parser."""
    return FlagParser(
        "run",
        (*FLAGS, PRINT_COMPLETION),
        "SCRIPT [arguments]",
        "Start a training job, as torchrun does.",
        "Underscores can replace dashes. The environment variable PET_<FLAG_NAME> gives a flag's default.",
    )


def node_config(
    options: argparse.Namespace, command: Command, variables: Mapping[str, str]
) -> tuple[SchedulerEnv, NodeConfig]:
    """Returns the scheduler that has started us, and this node's configuration with that one's defaults."""
    scheduler = detect(from_options(SchedulerFlags, options), variables)
    defaults = {key: value for key, value in vars(scheduler.defaults).items() if vars(options)[key] is None}
    spec = job_spec(argparse.Namespace(**(vars(options) | defaults)), command)
    return scheduler, scheduler.adapt(resolve(spec, variables))


def lists_hosts(options: argparse.Namespace) -> bool:
    """Tells whether the flags ask for agents to be started over ssh."""
    return any(each is not None for each in (options.hosts, options.hostfile, options.host_discovery_script))


def driver_plan(options: argparse.Namespace, command: Command) -> "DriverPlan":
    """Returns the plan for flags that list hosts."""
    from reconvene.ssh.plan import SshOptions, plan_job

    if options.standalone or options.node_rank:
        raise UsageError("a list of hosts cannot go with --standalone or --node-rank")
    if options.requeue or options.health_port:
        raise UsageError("a list of hosts cannot go with --requeue or --health-port")
    return plan_job(job_spec(options, command), from_options(SshOptions, options), options.nnodes)
