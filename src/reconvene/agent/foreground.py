"""Runs the agent of one job in this process, with its console and its signals."""

import asyncio
import contextlib
import os
import socket
import termios
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from reconvene import log
from reconvene.agent import failures
from reconvene.agent.agent import Agent, AgentTask
from reconvene.agent.dashboard import Dashboard
from reconvene.agent.environment import Environment
from reconvene.agent.event_recorder import EventRecorder
from reconvene.agent.host import AgentHost
from reconvene.agent.keep_warm import KeepWarm
from reconvene.agent.logs import LogFolder
from reconvene.agent.output import Output
from reconvene.agent.signals import handle_signals
from reconvene.agent.status_server import StatusServer
from reconvene.config.node import NodeConfig
from reconvene.console import STDOUT
from reconvene.diagnosis import root_cause
from reconvene.membership.model import Outcome
from reconvene.net import http

# How long output may wait for a stuck console once the agent has been told to stop.
LAST_FLUSH = 5.0


@dataclass(frozen=True)
class Hooks:
    """What a scheduler or the ssh driver adds to an agent."""

    on_start: Callable[[Agent], None] | None = None
    tasks: Sequence[AgentTask] = ()
    """They run for as long as the agent does."""
    on_failure: Callable[[Agent, str], None] | None = None
    """It is given the failure's report, once that is on the console."""


def run(config: NodeConfig, hooks: Hooks, output: Output | None = None) -> int:
    """Runs this node's part of a job, and returns its exit status. Raises UsageError if it cannot start."""
    with contextlib.ExitStack() as cleanup:
        listener = None
        # Of agents that were started together, only the first serves it.
        if (address := config.spec.dashboard_address) and not config.spec.host_order:
            listener = cleanup.enter_context(http.listen(address.host, address.port, "serve the dashboard"))
        cleanup.enter_context(_terminal_restored())
        job = _run(config, hooks, output or Output(), listener)
        return asyncio.run(job, debug=False)  # PYTHONDEVMODE is meant for the script.


async def _run(config: NodeConfig, hooks: Hooks, output: Output, listener: socket.socket | None) -> int:
    environment = Environment(config, os.environ)
    keep_warm = KeepWarm(config, output) if config.keeps_warm else None
    with contextlib.closing(AgentHost(output, environment.job_wide, keep_warm=keep_warm)) as host:
        with host.agent(config, environment) as agent:
            handle_signals(
                config.signals,
                stop=agent.shutdown.stop,
                hurry=agent.worker_group.hurry,
                forward=agent.worker_group.forward,
                checkpoint=agent.shutdown.checkpoint,
                checkpoint_signal=config.spec.checkpoint_signal,
            )
            if hooks.on_start:
                hooks.on_start(agent)
            recorder = EventRecorder(config, agent, output.say)
            agent.listeners.append(recorder)
            server = StatusServer(config, agent, recorder)
            dashboard = listener and Dashboard(listener, server, recorder, output.say)
            outcome = await agent.run([*hooks.tasks, recorder.run, server.serve])
        await host.keep()
    summary = _explain(config.command.target, outcome, agent.log_folder, output) if outcome.status else ""
    await recorder.close(outcome)
    if dashboard:
        await dashboard.close()
    await _flush(output, agent.shutdown.told_to_stop)
    if outcome.status and hooks.on_failure:
        hooks.on_failure(agent, summary)
    return outcome.status


def _explain(name: str, outcome: Outcome, log_folder: LogFolder, output: Output) -> str:
    """Shows and returns the report of a failed job, and writes it for whatever runs the agent."""
    kept = log_folder.path if log_folder.path and os.path.isdir(log_folder.path) else None
    summary = root_cause.summary(name, outcome, kept)
    output.say(summary, on_every_node=root_cause.summary(name, outcome, None))
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            failures.write_error_file(path, outcome, socket.gethostname())
        except OSError as error:
            output.say(f"cannot write to {path}: {error.strerror}")
    return summary


async def _flush(output: Output, told_to_stop: asyncio.Event) -> None:
    """Waits for the console, with no deadline unless we are told to stop: a pager may take its time."""
    flushed = asyncio.create_task(output.flushed())
    told = asyncio.create_task(told_to_stop.wait())
    await asyncio.wait([flushed, told], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([flushed], timeout=LAST_FLUSH)


@contextlib.contextmanager
def _terminal_restored() -> Iterator[None]:
    """Restores the terminal, which a worker that is killed at a debugger's prompt leaves without echo."""
    settings = termios.tcgetattr(STDOUT) if _has_the_terminal() else None
    try:
        yield
    finally:
        if settings and _has_the_terminal():
            with log.suppress(termios.error):
                termios.tcsetattr(STDOUT, termios.TCSANOW, settings)


def _has_the_terminal() -> bool:
    with log.suppress(OSError):
        return os.tcgetpgrp(STDOUT) == os.getpgrp()
    return False
