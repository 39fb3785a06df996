"""Carries out the job's orders on this node, one at a time, until the job has an outcome."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
from collections.abc import Coroutine
from typing import Any

from reconvene.agent import failures
from reconvene.agent.children import Keeper, ParentGone
from reconvene.agent.config import Config
from reconvene.agent.crew import Crew
from reconvene.agent.environment import Environment
from reconvene.agent.logs import AttemptLogs, LogFolder
from reconvene.agent.output import Output
from reconvene.agent.signals import handle_signals
from reconvene.agent.starter import Starter
from reconvene.agent.store_socket import StoreSocket
from reconvene.agent.terminal import terminal_restored
from reconvene.agent.watchdog import Watchdog
from reconvene.control.session import Session
from reconvene.errors import LAUNCHER_FAILED, LauncherError, signal_status
from reconvene.membership import events as e
from reconvene.membership.model import Assignment, Node, Outcome, signal_name
from reconvene.membership.wording import some
from reconvene.wire import addresses
from reconvene.wire.connections import allow_many_connections
from reconvene.wire.errors import Unreachable
from reconvene.wire.resolver import Resolver

# How long output may wait for a stuck console once the agent has been told to stop.
LAST_FLUSH = 5.0


def run(config: Config) -> int:
    """The job's exit status. Raises UsageError before anything has started."""
    with contextlib.ExitStack() as cleanup:
        store_socket = cleanup.enter_context(contextlib.closing(StoreSocket(config)))
        log_folder = LogFolder(config)
        cleanup.callback(log_folder.tidy)
        cleanup.enter_context(terminal_restored())

        async def main() -> int:
            return await Agent(config, store_socket, log_folder).run()

        return asyncio.run(main())


class Agent:
    def __init__(self, config: Config, store_socket: StoreSocket, log_folder: LogFolder) -> None:
        self._config = config
        self._store_socket = store_socket
        self._log_folder = log_folder
        self._node = _describe_node(config)
        self._output = Output()
        self._environment = Environment(config, os.environ)
        self._session = Session(config.rendezvous, self._node, self._output.say)
        self._keeper = Keeper(self._environment.job_wide)
        allow_many_connections()  # After the keeper has started, so that workers keep the user's limit.
        self._keeper.on_lost = self._give_up
        self._starter = Starter(config, self._environment, self._keeper, self._output)
        self._tasks = asyncio.TaskGroup()
        self._crew: Crew | None = None
        self._loading: asyncio.Task[None] | None = None
        self._disbanding: asyncio.Task[None] | None = None
        self._stop_signal: int = signal.SIGTERM
        self._told_to_stop = asyncio.Event()

    async def run(self) -> int:
        handle_signals(self._config.signals, stop=self._stop, hurry=self._hurry, forward=self._forward)
        for remark in filter(None, (*self._config.remarks, self._store_socket.remark)):
            self._output.say(remark)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._keeper.dismiss)
            if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
                watchdog = cleanup.enter_context(
                    contextlib.closing(Watchdog(self._keeper.pid, self._output.say))
                )
                self._environment.job_wide["TORCHELASTIC_TIMER_FILE"] = watchdog.path
            async with self._tasks:
                self._tasks.create_task(self._session.run())
                outcome = await self._follow_orders()
        if outcome.status:
            self._explain(outcome)
        await self._flush_output()
        return outcome.status

    async def _follow_orders(self) -> Outcome:
        loading = self._load()
        current: asyncio.Task[None] | None = None
        while True:
            order = await self._session.orders.get()
            if current:
                current.cancel()
            match order:
                case e.Prepare():
                    current = self._spawn(self._prepare(order))
                case e.Start(assignment):
                    await self._guard(self._start(assignment))
                    current = self._spawn(self._crew.watch(self._session.report)) if self._crew else None
                case e.Halt():
                    self._disband()
                case e.Finish(outcome):
                    (self._loading or loading).cancel()
                    await self._disband()
                    self._starter.close()
                    return outcome

    def _load(self) -> asyncio.Task[None]:
        async def load() -> None:
            await self._starter.load()
            self._session.report(e.Loaded())

        if self._loading is None or self._loading.done():
            self._loading = self._spawn(load())
        return self._loading

    async def _prepare(self, order: e.Prepare) -> None:
        # Shielded, as the next order may cancel this one but still needs both done.
        await asyncio.shield(self._disband())
        await asyncio.shield(self._load())
        store = self._store_socket.reserve() if order.hosts_store else None
        self._session.report(e.Prepared(order.ticket, store))

    async def _start(self, assignment: Assignment) -> None:
        logs = AttemptLogs(self._config, self._log_folder, self._output, assignment)
        self._crew = crew = Crew(self._node, assignment, logs, self._output)
        if assignment.node_rank == 0 and assignment.store.served:
            await crew.start_store(self._starter, self._store_socket.listener)
        await crew.start_workers(self._starter, self._environment, await self._interface(assignment))

    async def _interface(self, assignment: Assignment) -> str | None:
        """The one that holds --local-addr, else the one that the rendezvous worked on."""
        chosen: list[str] = []
        if self._node.address:
            with contextlib.suppress(Unreachable):
                chosen = [
                    a for a in await Resolver(self._node.address).resolve() if not addresses.is_loopback(a)
                ]
        return next(filter(None, map(addresses.interface_of, [*chosen, assignment.address])), None)

    def _disband(self) -> asyncio.Task[None]:
        async def disband() -> None:
            if crew := self._crew:
                await crew.stop(self._stop_signal, self._config.shutdown_timeout, self._keeper)
                with contextlib.suppress(ParentGone):
                    if survivors := await self._keeper.sweep(self._starter.own_pids):
                        self._output.say(f"even SIGKILL did not end pid {some(survivors)}")
                crew.close_logs()
                self._store_socket.release()
                self._crew = None

        if self._disbanding is None or self._disbanding.done():
            self._disbanding = self._spawn(disband())
        return self._disbanding

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.create_task(self._guard(work))
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it began.
        return task

    async def _guard(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except (LauncherError, OSError) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._session.report(e.Leave(Outcome(LAUNCHER_FAILED, f"{self._node.name} cannot go on: {error}")))

    def _stop(self, signum: int) -> None:
        if not self._told_to_stop.is_set():
            self._told_to_stop.set()
            self._stop_signal = signum
            reason = f"stopped by {signal_name(signum)} to {self._node.name}"
            self._session.report(e.Leave(Outcome(signal_status(signum), reason)))

    def _forward(self, signum: int) -> None:
        if self._crew:
            self._crew.forward(signum)

    def _hurry(self) -> None:
        if self._crew:
            self._crew.kill()

    def _explain(self, outcome: Outcome) -> None:
        self._log_folder.tidy()
        folder = self._log_folder.path
        kept = folder if folder and os.path.isdir(folder) else None
        self._output.say(failures.summary(self._config.command.target, outcome, kept))
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            try:
                failures.write_error_file(path, outcome, self._node.host)
            except OSError as error:
                self._output.say(f"cannot write to {path}: {error.strerror}")

    async def _flush_output(self) -> None:
        """No deadline unless we are told to stop: a pager may take as long as its reader likes."""
        flushed = asyncio.create_task(self._output.flushed())
        told = asyncio.create_task(self._told_to_stop.wait())
        await asyncio.wait([flushed, told], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([flushed], timeout=LAST_FLUSH)


def _describe_node(config: Config) -> Node:
    rendezvous, command = config.rendezvous, config.command
    # The script's folder may differ between hosts.
    words = (os.path.basename(command.target), *command.arguments)
    return Node(
        id=secrets.token_hex(8),
        host=socket.gethostname(),
        pid=os.getpid(),
        workers=config.workers,
        role=config.role,
        command=rendezvous.credentials.sign(b"command", *map(os.fsencode, words)).hex()[:16],
        rank=rendezvous.node_rank,
        address=rendezvous.local_address,
    )
