"""Carries out the job's orders on this node, one at a time, until the job has an outcome."""

import asyncio
import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from reconvene import log
from reconvene.agent import hang_monitor, last_saves, stacks, stuck_workers
from reconvene.agent.children import Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.file_timer import FileTimerServer
from reconvene.agent.logs import LogFolder
from reconvene.agent.output import Output
from reconvene.agent.shutdown import Shutdown
from reconvene.agent.spawner import Spawner
from reconvene.agent.store_process import StoreProcess
from reconvene.agent.store_socket import StoreSocket
from reconvene.agent.worker import Process
from reconvene.agent.worker_group import WorkerGroup
from reconvene.config.node import NodeConfig
from reconvene.constants import HEARTBEAT, PROFILE_WINDOW
from reconvene.errors import LAUNCHER_FAILED, LauncherError
from reconvene.membership import events as e
from reconvene.membership.model import Assignment, Failure, Node, Outcome
from reconvene.net import addresses
from reconvene.net.errors import Unreachable
from reconvene.net.resolver import Resolver
from reconvene.reasons import Code, Reason
from reconvene.rendezvous.session import Session

# How long a node that leaves waits to hear what the others do, before it saves to be safe.
ANSWER_TO_LEAVING = 1.0

AgentTask = Callable[["Agent"], Coroutine[Any, Any, None]]


class Agent:
    """For one job. The output, the reaper and the spawner are lent to it, and may outlast it."""

    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        output: Output,
        reaper: Reaper,
        spawner: Spawner,
        store_socket: StoreSocket,
        log_folder: LogFolder,
        on_failure: Callable[[Failure], None] | None = None,
    ) -> None:
        self._config = config
        self._on_failure = on_failure
        self._store_socket = store_socket
        self._node = _describe_node(config)
        self._output = output
        self._environment = environment
        self.on_say: Callable[[Reason], None] = lambda _: None
        self.session = Session(config.rendezvous, self._node, self._say)
        self._reaper = reaper
        self._reaper.on_lost = self._give_up
        self._spawner = spawner
        self._tasks = asyncio.TaskGroup()
        self.worker_group = WorkerGroup(
            config, environment, spawner, reaper, log_folder, output, self._spawn, self._report
        )
        self._work: set[asyncio.Task[None]] = set()
        self._store = StoreProcess(
            store_socket,
            self._spawner,
            self._output,
            lambda store: self._spawn(self.worker_group.watch(store)),
        )
        self._preparing = asyncio.Lock()
        self._wanted: e.PrepareWorkers | None = None
        self._loading: asyncio.Task[None] | None = None
        self.outcome: Outcome | None = None
        self.shutdown = Shutdown(
            config, self._node, self.worker_group, self._spawn, self.session.report, self._output.say
        )

    async def run(self, tasks: Sequence[AgentTask] = ()) -> Outcome:
        for remark in filter(None, (*self._config.warnings, self._store_socket.remark)):
            self._output.say(remark)
        with contextlib.ExitStack() as cleanup:
            if self._environment.job_wide.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
                watchdog = cleanup.enter_context(
                    contextlib.closing(FileTimerServer(self._reaper.pid, self._output.say))
                )
                self._environment.job_wide["TORCHELASTIC_TIMER_FILE"] = watchdog.path
            cleanup.callback(self.worker_group.worker_server.close)
            async with self._tasks:
                self._tasks.create_task(self.session.run())
                for task in tasks:
                    self._spawn(task(self))
                await self.worker_group.worker_server.open()
                outcome = await self._follow_orders()
        return outcome

    async def _follow_orders(self) -> Outcome:
        worker_group = self.worker_group
        self._load()
        self._spawn(
            stuck_workers.kill_frozen(
                self._recoverable_processes, self._config.rendezvous.policy.heartbeat_timeout
            )
        )
        self._spawn(self._keep_watch())
        if self._config.spec.hang_timeout:
            self._spawn(hang_monitor.watch(worker_group, self._config.spec.hang_timeout, self.session.report))
        while True:
            match order := await self.session.orders.get():
                case e.Halt(keep):
                    self._wanted = None
                    worker_group.halt(keep)
                case e.PrepareWorkers(ticket, refill=refill):
                    self._wanted, worker_group.ticket = order, ticket
                    worker_group.halt(e.Keep.ALL if refill else e.Keep.SURVIVORS)
                    self._spawn(self._prepare(order))
                case e.Start(assignment):
                    self._environment.job_state = order.job_state
                    await self._guard(self._start(assignment))
                case e.Advance(stage):
                    worker_group.advance(stage)
                case e.Release():
                    worker_group.release()
                case e.Announce(announcement):
                    worker_group.post(announcement)
                case e.Inspect(stack_request):
                    self._spawn(self._inspect(stack_request))
                case e.Finish(outcome):
                    await self._finish(outcome)
                    return outcome

    def _report(self, report: e.Report) -> None:
        if self._on_failure and isinstance(report, e.WorkerFailed):
            self._on_failure(report.failure)
        self.session.report(report)

    def _say(self, reason: Reason) -> None:
        self._output.say_reason(reason)
        self.on_say(reason)

    async def _inspect(self, stack_request: str) -> None:
        self.session.report(
            e.Inspected(stack_request, await stacks.sight(list(self.worker_group.workers.values())))
        )

    async def _keep_watch(self) -> None:
        worker_group = self.worker_group
        while True:
            for _ in range(round(PROFILE_WINDOW / HEARTBEAT)):
                await asyncio.sleep(HEARTBEAT)
                worker_group.memory_kills.look()
            if worker_group.generation:
                working = (
                    worker
                    for worker in worker_group.workers.values()
                    if worker.generation == worker_group.generation
                )
                profiles = {
                    worker.rank: profile for worker in working if (profile := worker.status_file.profile)
                }
                self.session.report(e.Profiled(worker_group.generation, profiles))

    def _load(self) -> asyncio.Task[None]:
        async def load() -> None:
            await self._spawner.load()
            self.session.report(e.Loaded())

        if self._loading is None or self._loading.done():
            self._loading = self._spawn(load())
        return self._loading

    async def _prepare(self, order: e.PrepareWorkers) -> None:
        """One at a time and to its end, so that we lose track of no process half-way through its start."""
        worker_group = self.worker_group
        if order.refill:
            await asyncio.sleep(order.delay)
        async with self._preparing:
            if self._wanted is not order:
                return
            await worker_group.settle(self._store.pids)
            if not order.refill:  # In a recovery each generation has its own prefix, which is quicker.
                self._store.end_if_used()
            if self._wanted is order:
                await asyncio.wait([self._load()])
            if self._wanted is not order:
                return
            if order.refill:
                self._environment.job_state = order.job_state
                await worker_group.refill(order.refill, await self._interface(order.refill))
            store = await self._store.prepare(order.restarts, wanted=order.hosts_store)
            self.session.report(e.Prepared(order.ticket, store))

    async def _start(self, assignment: Assignment) -> None:
        if not assignment.heals:
            self.worker_group.halt(e.Keep.SURVIVORS)
            await self.worker_group.settle(self._store.pids)
        self._store.use(assignment)
        await self.worker_group.start(assignment, await self._interface(assignment))

    async def _finish(self, outcome: Outcome) -> None:
        self._wanted, self.outcome = None, outcome
        self.shutdown.job_has_ended()
        if self._loading:
            self._loading.cancel()
        await self.shutdown.let_workers_end()
        saves = bool(outcome.status) and not await self._others_keep_the_state()
        async with self._preparing:
            job_state = self.session.job_state
            self.worker_group.halt(
                e.Keep.NONE, outcome.status, saves=saves, ends_job=bool(job_state and job_state.outcome)
            )
            await self.worker_group.settle(self._store.pids)
        self.session.report(e.Stopped())
        await self._store.ended()
        for task in self._work:
            task.cancel()

    async def _others_keep_the_state(self) -> bool:
        """Tells whether the job goes on without this node, and with a worker that holds the state."""
        give_up = time.monotonic() + ANSWER_TO_LEAVING
        while (
            self.worker_group.last_saves.savers(self.worker_group.workers.values())
            and time.monotonic() < give_up
        ):
            if (job_state := self.session.job_state) is None or job_state.outcome:
                break
            if not self.session.is_member:
                return job_state.recovering
            await asyncio.sleep(last_saves.POLL)
        return False

    def _recoverable_processes(self) -> list[Process]:
        workers: list[Process] = [worker for worker in self.worker_group.workers.values() if worker.status]
        return [*workers, self._store.process] if workers and self._store.process else workers

    async def _interface(self, assignment: Assignment) -> str | None:
        """The one that holds --local-addr, else the one that the rendezvous worked on."""
        chosen: list[str] = []
        if self._node.address:
            with log.suppress(Unreachable):
                chosen = [
                    a for a in await Resolver(self._node.address).resolve() if not addresses.is_loopback(a)
                ]
        return next(filter(None, map(addresses.interface_of, [*chosen, assignment.address])), None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.create_task(self._guard(work))
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it began.
        return task

    async def _guard(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except (LauncherError, OSError) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.session.report(
            e.Leave(Outcome(LAUNCHER_FAILED, Code.AGENT_FAILED(node=self._node.name, error=error)))
        )


def _describe_node(config: NodeConfig) -> Node:
    rendezvous, command = config.rendezvous, config.command
    # The script's folder may differ between hosts.
    words = (os.path.basename(command.target), *command.arguments)
    return Node(
        id=secrets.token_hex(8),
        host=socket.gethostname(),
        pid=os.getpid(),
        workers=config.workers,
        role=config.spec.role,
        command=rendezvous.credentials.sign(b"command", *map(os.fsencode, words)).hex()[:16],
        rank=rendezvous.node_rank,
        address=rendezvous.local_address,
        order=config.spec.host_order,
    )
