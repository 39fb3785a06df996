"""`reconvene run`: from words and variables to the agent's configuration."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence

from reconvene.agent import foreground
from reconvene.cli import grammar
from reconvene.cli.completion import PRINT_COMPLETION, print_completion
from reconvene.cli.flags import FLAGS, job_spec
from reconvene.cli.scheduler_defaults import SchedulerEnv, scheduler_env
from reconvene.cli.scheduler_hooks import scheduler_hooks
from reconvene.config.node import NodeConfig, resolve
from reconvene.errors import UsageError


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


def configure_here(argv: Sequence[str], given: argparse.Namespace) -> tuple[SchedulerEnv, NodeConfig]:
    """With the defaults of whatever has started this process."""
    around = scheduler_env(given, os.environ)
    return around, around.adapt(configure(argv, {**os.environ, **around.variables(given)}))


def lists_hosts(given: argparse.Namespace) -> bool:
    return any(each is not None for each in (given.hosts, given.hostfile, given.host_discovery_script))


def configure(argv: Sequence[str], variables: Mapping[str, str], **overrides: object) -> NodeConfig:
    options, words = grammar.parse(FLAGS, argv, variables, defaults=False)
    vars(options).update(overrides)
    config = resolve(job_spec(options, words), variables)
    return dataclasses.replace(config, warnings=(*_logs_specs_warnings(options.logs_specs), *config.warnings))


def _logs_specs_warnings(name: str | None) -> list[str]:
    if name in (None, "default"):
        return []
    import importlib.metadata  # Slow to load, and seldom needed.

    if not importlib.metadata.entry_points(group="torchrun.logs_specs", name=name):
        raise UsageError(f"--logs-specs={name!r}: no such entry point in torchrun.logs_specs")
    return ["--logs-specs has no effect: plug-ins need torch, which the agent never loads"]
