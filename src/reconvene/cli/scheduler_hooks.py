"""What an agent does for its scheduler while it runs, and when it fails."""

import argparse
import contextlib
import functools
import os
import sys

from reconvene.agent.agent import Agent, Companion
from reconvene.agent.config import Config
from reconvene.agent.single import Hooks
from reconvene.cli import grammar, values
from reconvene.cli.scheduled import Surroundings
from reconvene.clusters import health, kubernetes, slurm
from reconvene.errors import UsageError, signal_status
from reconvene.membership.model import Stage

HEALTH_VARIABLE = "TORCHELASTIC_HEALTH_CHECK_PORT"


def scheduler_hooks(
    given: argparse.Namespace, around: Surroundings, config: Config, cleanup: contextlib.ExitStack
) -> Hooks:
    step, companions = around.step, list[Companion]()
    if given.requeue and not step:
        raise UsageError("--requeue is for a command that srun has started")
    if step and config.rendezvous.terms.irreplaceable and config.rendezvous.node_rank is None:
        companions.append(functools.partial(slurm.report_lost_nodes, step))
    is_first_on_host = around.task is None or around.task.local_number == 0
    if is_first_on_host and (port := _health_port(given)):
        companions.append(functools.partial(health.serve, cleanup.enter_context(health.listen(port))))

    def on_failure(agent: Agent, summary: str) -> None:
        kubernetes.leave_termination_message(summary)
        if step and given.requeue and _has_saved_and_leads(agent, config):
            print(f"reconvene: {slurm.requeue(step.job)}", file=sys.stderr)

    return Hooks(companions=companions, on_failure=on_failure)


def _health_port(given: argparse.Namespace) -> int | None:
    text = os.environ.get(HEALTH_VARIABLE)
    return given.health_port or (grammar.checked(values.fixed_port, HEALTH_VARIABLE, text) if text else None)


def _has_saved_and_leads(agent: Agent, config: Config) -> bool:
    """A job that saves nothing would be requeued without end."""
    decree, signum = agent.session.decree, config.checkpoint_signal
    if not (decree and decree.outcome and signum and agent.session.coordinates):
        return False
    return decree.stage is Stage.SAVED and decree.outcome.status == signal_status(signum)
