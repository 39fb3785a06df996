"""A process that is the agent of one job after another, for the Python program that started it.

Its reaper and its fork server stay, so a later job costs only its forks. When the caller is gone, so is the
job. `daemon_protocol` has the messages.
"""

import asyncio
import functools
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence

from reconvene import log
from reconvene._compat.linux import PR_SET_NAME, prctl
from reconvene.agent.agent import Agent, AgentListener
from reconvene.agent.children import Child, Reaper
from reconvene.agent.daemon_protocol import (
    FromDaemon,
    Refusal,
    StartJob,
    StopJob,
    ToDaemon,
    WorkerExited,
    WorkerStarted,
)
from reconvene.agent.environment import Environment
from reconvene.agent.host import AgentHost
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.config.node import NodeConfig, resolve
from reconvene.errors import UsageError
from reconvene.forkserver.parent import BLOCKED_SIGNALS, HANDED_OVER
from reconvene.ipc import framing
from reconvene.ipc.status_file import STATUS_FILE_VARIABLE
from reconvene.membership.model import Failure, Outcome
from reconvene.spec import CommandKind

# A fork server holds a few hundred megabytes, which a notebook should get back.
IDLE_LIFE = 600.0
FLUSH_DEADLINE = 60.0

logger = log.get_logger(__name__)

Relay = Callable[[WorkerStarted, int, Child], Child]


def main(descriptor: int) -> None:
    """Serves the caller at the other end of this socket."""
    # What a signal means is for the caller to say.
    signal.pthread_sigmask(signal.SIG_SETMASK, BLOCKED_SIGNALS)
    prctl(PR_SET_NAME, b"reconvene-agent")
    os.set_inheritable(descriptor, False)

    async def serve() -> None:
        with socket.socket(fileno=descriptor) as caller:
            caller.setblocking(True)
            await Daemon(caller).serve()

    asyncio.run(serve(), debug=False)


class RelayingSpawner(Spawner):
    """A spawner that gives each worker a connection, and hands its other end to `relay`."""

    def __init__(
        self, config: NodeConfig, environment: Environment, reaper: Reaper, output: Output, relay: Relay
    ) -> None:
        super().__init__(config, environment, reaper, output)
        self._relay = relay

    async def start_worker(
        self, local_rank: int, variables: Mapping[str, str], streams: Mapping[int, int]
    ) -> Child:
        """Starts a worker, which gets the connection unless it is a program that knows nothing of us."""
        callers_end, workers_end = socket.socketpair()
        with callers_end, workers_end:
            if self._config.command.kind is not CommandKind.PROGRAM:
                streams = {**streams, HANDED_OVER: workers_end.fileno()}
            child = await super().start_worker(local_rank, variables, streams)
            rank, world_size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
            started = WorkerStarted(child.pid, local_rank, rank, world_size, variables[STATUS_FILE_VARIABLE])
            return self._relay(started, callers_end.fileno(), child)


class Daemon(AgentListener):
    """Runs an agent for each job that the caller sends, and tells the caller what happens in it."""

    _agent: Agent

    def __init__(self, caller: socket.socket) -> None:
        self._caller = caller
        self._host = AgentHost(Output(), os.environ, functools.partial(RelayingSpawner, relay=self._relay))

    async def serve(self) -> None:
        """Runs jobs until the caller or the reaper is gone, or no job has come for `IDLE_LIFE`."""
        try:
            while not self._host.reaper.gone and (job := await self._next_job()):
                answer: FromDaemon
                try:
                    answer = await self._run(job)
                except UsageError as error:
                    answer = Refusal(str(error))
                with log.suppress(TimeoutError):
                    async with asyncio.timeout(FLUSH_DEADLINE):
                        await self._host.output.flushed()
                self._send(answer)
        finally:
            self._host.close()

    async def _next_job(self) -> StartJob | None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._caller, readable.set)
        try:
            async with asyncio.timeout(IDLE_LIFE):
                await readable.wait()
            message: ToDaemon = framing.receive(self._caller, ToDaemon)[0]
        except (EOFError, TimeoutError) as error:
            log.swallowed(error)
            return None
        finally:
            loop.remove_reader(self._caller)
        # A stop may have crossed the last job's outcome.
        return message if isinstance(message, StartJob) else await self._next_job()

    async def _run(self, job: StartJob) -> Outcome:
        logger.info("starting a job with %s workers here", job.spec.nproc_per_node)
        os.chdir(job.spec.command.folder or os.curdir)
        config = resolve(job.spec, job.variables)
        loop = asyncio.get_running_loop()
        with self._host.agent(config, Environment(config, job.variables)) as self._agent:
            self._agent.listeners.append(self)
            loop.add_reader(self._caller, self._on_caller_message)
            try:
                return await self._agent.run()
            finally:
                loop.remove_reader(self._caller)

    def on_failure(self, failure: Failure) -> None:
        """Tells the caller how the agent sees a failure."""
        self._send(failure)

    def _on_caller_message(self) -> None:
        try:
            stop, _ = framing.receive(self._caller, StopJob)
        except EOFError as error:
            log.swallowed(error)
            asyncio.get_running_loop().remove_reader(self._caller)
            stop = StopJob(signal.SIGTERM)
        logger.info("stopping the job: %s", stop)
        if stop.after:
            self._agent.shutdown.stop_after(stop.signum, stop.after)
        else:
            self._agent.shutdown.stop(stop.signum)

    def _relay(self, started: WorkerStarted, connection: int, child: Child) -> Child:
        """Tells the caller of a worker. The agent hears of its exit second, so `was_stopped` is exact."""
        self._send(started, [connection])
        relayed = Child(child.pid, asyncio.get_running_loop().create_future())

        def on_exit(exit_code: asyncio.Future[int]) -> None:
            is_wanted = any(worker.child is relayed for worker in self._agent.worker_group.workers.values())
            self._send(WorkerExited(child.pid, exit_code.result(), was_stopped=not is_wanted))
            relayed.exit_code.set_result(exit_code.result())

        child.exit_code.add_done_callback(on_exit)
        return relayed

    def _send(self, message: FromDaemon, descriptors: Sequence[int] = ()) -> None:
        with log.suppress(ConnectionError):  # The next read finds that the caller is gone.
            framing.send(self._caller, message, descriptors)
