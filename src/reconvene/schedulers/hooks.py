"""What an agent does for its scheduler while it runs, and when it fails."""

import contextlib
import functools
import os
import socket

import msgspec

from reconvene.agent.agent import Agent, AgentTask
from reconvene.agent.foreground import Hooks
from reconvene.config import values
from reconvene.config.node import NodeConfig
from reconvene.console import say
from reconvene.errors import UsageError, checked_variable, signal_status
from reconvene.membership.model import LoopStage
from reconvene.net import http
from reconvene.schedulers import kubernetes, slurm
from reconvene.schedulers.detection import SchedulerEnv

HEALTH_VARIABLE = "TORCHELASTIC_HEALTH_CHECK_PORT"


def scheduler_hooks(
    scheduler: SchedulerEnv,
    config: NodeConfig,
    cleanup: contextlib.ExitStack,
    health_port: int | None,
    *,
    requeue: bool,
) -> Hooks:
    """Returns the agent's hooks, given --health-port and --requeue. `cleanup` closes their sockets."""
    step, tasks = scheduler.step, list[AgentTask]()
    if requeue and not step:
        raise UsageError("--requeue is for a command that srun has started")
    if step and config.rendezvous.policy.has_fixed_nodes and config.rendezvous.node_rank is None:
        tasks.append(functools.partial(slurm.report_lost_nodes, step))
    port = health_port or checked_variable(values.fixed_port, HEALTH_VARIABLE, os.environ)
    if port and (scheduler.task is None or scheduler.task.local_number == 0):  # One agent on each host.
        listener = cleanup.enter_context(http.listen(None, port, "answer health checks"))
        tasks.append(functools.partial(_answer_probes, listener))

    def on_failure(agent: Agent, summary: str) -> None:
        kubernetes.leave_termination_message(summary)
        if step and requeue and (result := _requeue(step, agent, config)):
            say(result)

    return Hooks(tasks=tasks, on_failure=on_failure)


async def _answer_probes(listener: socket.socket, agent: Agent) -> None:
    """Answers every HTTP request with 200 and a few counts, whether or not the job has formed.

    A Service may publish only ready pods, so a probe that waited for peers would keep them from finding us.
    """

    async def respond(_: object) -> http.Response:
        job_state = agent.session.job_state
        counts = {
            "generation": job_state.generation if job_state else 0,
            "restarts": job_state.restarts if job_state else 0,
            "workers": sum(worker.alive for worker in agent.worker_group.workers.values()),
        }
        return http.Response(msgspec.json.encode(counts))

    await http.serve(listener, respond)


def _requeue(step: slurm.SlurmStep, agent: Agent, config: NodeConfig) -> str | None:
    """Requeues the job if it has saved on its checkpoint signal, and returns what to tell the user.

    A job that saves nothing would be requeued without end.
    """
    job_state, signum = agent.session.job_state, config.spec.checkpoint_signal
    if not (signum and agent.outcome and agent.outcome.status == signal_status(signum)):
        return None
    if job_state and job_state.outcome and job_state.stage is LoopStage.SAVED:
        if not agent.session.coordinates:
            return None
        if agent.worker_group.has_checkpoint:
            return slurm.requeue(step.job)
        why = "the script does not call `checkpoint_to`"
    else:
        why = "the workers were not in an elastic function, or did not stop in time"
    return f"job {step.job} is not requeued, as nothing was saved: {why}"
