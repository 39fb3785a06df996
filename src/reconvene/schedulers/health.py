"""Answers liveness and readiness probes over HTTP, from the agent's own loop.

It says 200 whether or not the job has formed. A Service may publish only ready pods, so a probe that
waited for peers would keep them from finding this one.
"""

import socket

import msgspec

from reconvene.agent.agent import Agent
from reconvene.net import http


async def serve(listener: socket.socket, agent: Agent) -> None:
    """Answers every request with the job's generation, its restarts and this node's live workers."""
    await http.serve(listener, lambda _: http.Response(msgspec.json.encode(_counters(agent))))


def _counters(agent: Agent) -> dict[str, int]:
    job_state = agent.session.job_state
    return {
        "generation": job_state.generation if job_state else 0,
        "restarts": job_state.restarts if job_state else 0,
        "workers": sum(worker.alive for worker in agent.worker_group.workers.values()),
    }
