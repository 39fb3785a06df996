"""A process that is the agent of one job, with its console and its signals."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from reconvene.agent import failures, status_server
from reconvene.agent.agent import Agent, AgentTask
from reconvene.agent.children import Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.event_recorder import EventRecorder
from reconvene.agent.logs import LogFolder
from reconvene.agent.output import Output
from reconvene.agent.signals import handle_signals
from reconvene.agent.spawner import Spawner
from reconvene.agent.store_socket import StoreSocket
from reconvene.agent.terminal import terminal_restored
from reconvene.config.node import NodeConfig
from reconvene.diagnosis import root_cause
from reconvene.membership.model import Outcome
from reconvene.net import http
from reconvene.net.connections import allow_many_connections

# How long output may wait for a stuck console once the agent has been told to stop.
LAST_FLUSH = 5.0


@dataclass(frozen=True)
class Hooks:
    on_start: Callable[[Agent], None] = lambda _: None
    tasks: Sequence[AgentTask] = ()
    """They run for as long as the agent does."""
    on_failure: Callable[[Agent, str], None] = lambda *_: None
    """Given the summary, once it is on the console."""


def run(config: NodeConfig, hooks: Hooks, output: Output | None = None) -> int:
    """The job's exit status. Raises UsageError before anything has started."""
    with contextlib.ExitStack() as cleanup:
        store_socket = cleanup.enter_context(contextlib.closing(StoreSocket(config)))
        place = (
            None if config.spec.host_order else config.spec.dashboard_address
        )  # Of agents started together, only the first.
        dashboard = None
        if place:
            dashboard = cleanup.enter_context(http.listen(place.host, place.port, "serve the dashboard"))
        log_folder = LogFolder(config)
        cleanup.callback(log_folder.tidy)
        cleanup.enter_context(terminal_restored())
        job = _run(config, store_socket, log_folder, output or Output(), hooks, dashboard)
        return asyncio.run(job, debug=False)  # PYTHONDEVMODE is meant for the script.


async def _run(
    config: NodeConfig,
    store_socket: StoreSocket,
    log_folder: LogFolder,
    output: Output,
    hooks: Hooks,
    dashboard: socket.socket | None,
) -> int:
    environment = Environment(config, os.environ)
    reaper = Reaper(environment.job_wide)
    allow_many_connections()  # After the reaper has started, so that workers keep the user's limit.
    spawner = Spawner(config, environment, reaper, output)
    try:
        agent = Agent(config, environment, output, reaper, spawner, store_socket, log_folder)
        handle_signals(
            config.signals,
            stop=agent.shutdown.stop,
            hurry=agent.worker_group.hurry,
            forward=agent.worker_group.forward,
            checkpoint=agent.shutdown.checkpoint,
            checkpoint_signal=config.spec.checkpoint_signal,
        )
        hooks.on_start(agent)
        recorder = EventRecorder(config, agent, log_folder, output.say)
        agent.listeners.append(recorder)
        server = status_server.StatusServer(config, agent, recorder, dashboard, output.say)
        outcome = await agent.run([*hooks.tasks, recorder.run, server.serve])
    finally:
        spawner.close()
        reaper.dismiss()
    summary = _explain(config.command.target, outcome, log_folder, output) if outcome.status else None
    await recorder.close(outcome)
    await _flush(output, agent.shutdown.told_to_stop)
    if summary is not None:
        hooks.on_failure(agent, summary)
    return outcome.status


def _explain(name: str, outcome: Outcome, log_folder: LogFolder, output: Output) -> str:
    log_folder.tidy()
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
    """No deadline unless we are told to stop: a pager may take as long as its reader likes."""
    flushed = asyncio.create_task(output.flushed())
    told = asyncio.create_task(told_to_stop.wait())
    await asyncio.wait([flushed, told], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([flushed], timeout=LAST_FLUSH)
