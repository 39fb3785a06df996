"""A process that is the agent of one job after another, for the Python program that started it.

Its reaper and its fork server stay, so a later job costs only its forks. The caller sends a job, and hears of
each worker's start and exit, and then of the outcome. When the caller is gone, so is the job.
"""

import asyncio
import contextlib
import dataclasses
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec

from reconvene import log
from reconvene._compat.linux import PR_SET_NAME, prctl
from reconvene.agent.agent import Agent
from reconvene.agent.children import Child, Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.logs import LogFolder
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.agent.store_socket import StoreSocket
from reconvene.config.node import NodeConfig
from reconvene.errors import UsageError
from reconvene.forkserver.parent import BLOCKED_SIGNALS, HANDED_OVER
from reconvene.ipc import untyped
from reconvene.net.connections import allow_many_connections
from reconvene.spec import CommandKind

# An fork server holds a few hundred megabytes, which a notebook should get back.
IDLE_LIFE = 600.0
FLUSH_DEADLINE = 60.0


class Configure(Protocol):
    def __call__(
        self, argv: Sequence[str], variables: Mapping[str, str], **overrides: object
    ) -> NodeConfig: ...


def serve(descriptor: int, configure: Configure) -> None:
    signal.pthread_sigmask(
        signal.SIG_SETMASK, BLOCKED_SIGNALS
    )  # What a signal means is for the caller to say.
    prctl(PR_SET_NAME, b"reconvene-agent")
    os.set_inheritable(descriptor, False)

    async def main() -> None:
        with socket.socket(fileno=descriptor) as caller:
            caller.setblocking(True)
            await Daemon(caller, configure).serve()

    asyncio.run(main(), debug=False)


class RelayingSpawner(Spawner):
    """Tells the caller of each worker, and gives the two a line to each other."""

    tell: Callable[[untyped.Message, Sequence[int]], None]
    excuses = False
    """The caller judges failures, so to the agent every worker succeeds."""

    async def start_worker(
        self, local_rank: int, variables: Mapping[str, str], streams: Mapping[int, int]
    ) -> Child:
        callers, workers = socket.socketpair()
        with callers, workers:
            line = {} if self._config.command.kind is CommandKind.PROGRAM else {HANDED_OVER: workers.fileno()}
            real = await super().start_worker(local_rank, variables, {**streams, **line})
            started = {"started": real.pid, "local_rank": local_rank, "variables": dict(variables)}
            self.tell(started, [callers.fileno()])
        child = Child(real.pid, asyncio.get_running_loop().create_future())

        def relay(exit_code: asyncio.Future[int]) -> None:
            self.tell({"exited": real.pid, "code": exit_code.result()}, [])
            child.exit_code.set_result(0 if self.excuses else exit_code.result())

        real.exit_code.add_done_callback(relay)
        return child


class Daemon:
    def __init__(self, caller: socket.socket, configure: Configure) -> None:
        self._caller = caller
        self._configure = configure
        self._output = Output()
        self._reaper = Reaper(os.environ)
        allow_many_connections()  # After the reaper has started, so that workers keep the user's limit.
        self._spawner: RelayingSpawner | None = None

    async def serve(self) -> None:
        try:
            while not self._reaper.gone and (job := await self._next_job()):
                try:
                    answer = await self._run(job)
                except UsageError as error:
                    answer = {"refused": str(error)}
                with log.suppress(TimeoutError):
                    async with asyncio.timeout(FLUSH_DEADLINE):
                        await self._output.flushed()
                self._tell(answer)
        finally:
            if self._spawner:
                self._spawner.close()
            self._reaper.dismiss()

    async def _next_job(self) -> untyped.Message | None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._caller, readable.set)
        try:
            async with asyncio.timeout(IDLE_LIFE):
                await readable.wait()
            message, _ = untyped.receive(self._caller)
        except (EOFError, TimeoutError) as error:
            log.swallowed(error)
            return None
        finally:
            loop.remove_reader(self._caller)
        return message if "argv" in message else await self._next_job()  # An order that came too late.

    async def _run(self, job: untyped.Message) -> untyped.Message:
        os.chdir(job["folder"])
        config, environment = self._read(job)
        if self._spawner:
            self._spawner.turn_to(config, environment)
        spawner = self._spawner = self._spawner or RelayingSpawner(
            config, environment, self._reaper, self._output
        )
        spawner.tell, spawner.excuses = self._tell, job["excuse"]
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as cleanup:
            store_socket = cleanup.enter_context(contextlib.closing(StoreSocket(config)))
            log_folder = LogFolder(config)
            cleanup.callback(log_folder.tidy)
            agent = Agent(config, environment, self._output, self._reaper, spawner, store_socket, log_folder)
            loop.add_reader(self._caller, self._obey, agent, spawner)
            cleanup.callback(loop.remove_reader, self._caller)
            return {"ended": msgspec.to_builtins(await agent.run())}

    def _read(self, job: untyped.Message) -> tuple[NodeConfig, Environment]:
        variables: dict[str, str] = job["variables"]
        # Defaults from PET_*, and one thread for each worker, are rules of the command line alone.
        for_flags = {name: value for name, value in variables.items() if not name.startswith("PET_")}
        config = self._configure(job["argv"], {"OMP_NUM_THREADS": "", **for_flags}, **job["options"])
        command = dataclasses.replace(config.command, folder=job["folder"], import_path=tuple(job["path"]))
        policy = msgspec.structs.replace(config.rendezvous.policy, **job["policy"])
        meeting = dataclasses.replace(config.rendezvous, policy=policy)
        config = dataclasses.replace(
            config,
            command=command,
            rendezvous=meeting,
            spec=dataclasses.replace(config.spec, **job["settings"]),
        )
        environment = Environment(config, variables)
        if "OMP_NUM_THREADS" not in variables:
            environment.job_wide.pop("OMP_NUM_THREADS", None)
        return config, environment

    def _obey(self, agent: Agent, spawner: RelayingSpawner) -> None:
        try:
            order, _ = untyped.receive(self._caller)
        except EOFError as error:
            log.swallowed(error)
            asyncio.get_running_loop().remove_reader(self._caller)
            order = {"stop": signal.SIGTERM}
        if "stop" in order:
            agent.shutdown.stop(order["stop"])
        spawner.excuses |= "excuse" in order

    def _tell(self, message: untyped.Message, descriptors: Sequence[int] = ()) -> None:
        with log.suppress(ConnectionError):  # We read of that next.
            untyped.send(self._caller, message, descriptors)
