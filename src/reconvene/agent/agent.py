"""Carries out the job's orders on this node, one at a time, until the job has an outcome."""

import asyncio
import contextlib
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from reconvene import log
from reconvene._compat import pydevd
from reconvene.agent import failures, last_saves, monitors, stacks
from reconvene.agent.children import Reaper
from reconvene.agent.environment import Environment, NodePlacement
from reconvene.agent.file_timer import FileTimerServer
from reconvene.agent.history import History
from reconvene.agent.last_saves import LastSaveKind
from reconvene.agent.logs import LogFolder
from reconvene.agent.mismatch_watch import MismatchWatch
from reconvene.agent.output import Output
from reconvene.agent.shutdown import Shutdown
from reconvene.agent.spawner import Spawner
from reconvene.agent.stall_watch import StallWatch
from reconvene.agent.store import StoreProcess, StoreSocket
from reconvene.agent.worker import Process
from reconvene.agent.worker_group import WorkerGroup
from reconvene.config.node import NodeConfig
from reconvene.errors import LAUNCHER_FAILED, LauncherError
from reconvene.ipc.folder_list import TemporaryFolder
from reconvene.ipc.worker_protocol import AllowReturn, Rollback, SaveStatus
from reconvene.membership import events as e
from reconvene.membership.model import Assignment, Failure, FailureKind, Node, Outcome
from reconvene.membership.state import JobState
from reconvene.net import addresses
from reconvene.net.errors import Unreachable
from reconvene.net.resolver import Resolver
from reconvene.reasons import Code, Reason
from reconvene.rendezvous.session import Session

# How long a node that leaves waits to hear what the others do, before it saves to be safe.
ANSWER_TO_LEAVING = 1.0

logger = log.get_logger(__name__)

AgentTask = Callable[["Agent"], Coroutine[Any, Any, None]]


class AgentListener:
    """Hears what happens to an agent's job. A subclass overrides what concerns it."""

    def on_job_state(self, job_state: JobState) -> None:
        """Takes each new job state that this node learns."""

    def on_say(self, reason: Reason) -> None:
        """Takes each line that the job's membership shows on the console."""

    def on_failure(self, failure: Failure) -> None:
        """Takes each failure of one of this node's processes."""

    def on_finish(self) -> None:
        """Hears that this node has its outcome, before its workers are ended."""

    def on_checkpoint_news(self, news: SaveStatus | Rollback) -> None:
        """Takes each save, each error in saving, and each step back to an earlier commit."""


class Agent:
    """One node's part in one job. The output, the reaper and the spawner may outlast it."""

    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        output: Output,
        reaper: Reaper,
        spawner: Spawner,
        store_socket: StoreSocket,
        log_folder: LogFolder,
    ) -> None:
        self._config = config
        self._environment = environment
        self._output = output
        self._reaper = reaper
        self._spawner = spawner
        self._store_socket = store_socket
        self.log_folder = log_folder
        self.folders = reaper.folders
        """The temporary folders that are removed even if this process is killed."""
        self._node = _describe_node(config)
        self._tasks = asyncio.TaskGroup()
        self._work: set[asyncio.Task[None]] = set()
        self._preparing = asyncio.Lock()
        self._wanted: e.PrepareWorkers | None = None
        self._loading: asyncio.Task[None] | None = None
        self._has_had_peers = False  # Whether other nodes had workers in its last generation.
        self.listeners: list[AgentListener] = []
        self.outcome: Outcome | None = None
        self.session = Session(config.rendezvous, self._node, self._on_say, self._on_job_state)
        self.history = History(self._on_checkpoint_news)
        self.worker_group = group = WorkerGroup(
            config, environment, spawner, reaper, log_folder, output, self.history, self._spawn, self._report
        )
        self._store = StoreProcess(
            store_socket, spawner, output, lambda store: self._spawn(group.watch(store))
        )
        self._mismatches = MismatchWatch(group, output.say)
        self._stall_watch = StallWatch(group, config.spec.hang_timeout, self._report)
        self.shutdown = Shutdown(config, self._node, group, self._spawn, self._report, output.say)

    async def run(self, tasks: Sequence[AgentTask] = ()) -> Outcome:
        """Takes part in the job until it has an outcome and no worker is left. The tasks run meanwhile."""
        for warning in filter(None, (*self._config.warnings, self._store_socket.warning)):
            self._output.say(warning)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(pydevd.not_following())  # Else each reading of a stack opens a session.
            if self._environment.job_wide.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
                folder = TemporaryFolder(tempfile.mkdtemp(prefix="reconvene_"))
                cleanup.enter_context(self.folders.owning(folder))
                timers = FileTimerServer(folder.path, self._reaper.pid, self._output.say)
                cleanup.callback(timers.close)
                self._environment.job_wide["TORCHELASTIC_TIMER_FILE"] = timers.path
            cleanup.callback(self.worker_group.server.close)
            cleanup.callback(self.worker_group.commit_files.close)
            async with self._tasks:
                self._tasks.create_task(self.session.run())
                for task in tasks:
                    self._spawn(task(self))
                await self.worker_group.server.open()
                self._load()
                self._start_monitors()
                outcome = await self._follow_orders()
        return outcome

    def _start_monitors(self) -> None:
        config, group = self._config, self.worker_group
        frozen_timeout = config.rendezvous.policy.heartbeat_timeout
        self._spawn(self._reaper.watch())
        self._spawn(self._mismatches.run())
        self._spawn(monitors.kill_stuck(self._recoverable_processes, frozen_timeout))
        self._spawn(monitors.report_profiles(group, self._report))
        self._spawn(self._stall_watch.run())

    async def _follow_orders(self) -> Outcome:
        group = self.worker_group
        while True:
            order = await self.session.orders.get()
            logger.info("order: %s", type(order).__name__)
            match order:
                case e.Halt(keep, ends_run):
                    self._wanted = None
                    if ends_run:
                        self.history.leave_run()
                    group.halt(keep, save=LastSaveKind.JOB_GOES_ON if ends_run else None)
                case e.PrepareWorkers(ticket, for_replacements=for_replacements):
                    self._wanted, group.ticket = order, ticket
                    group.halt(e.Keep.ALL if for_replacements else e.Keep.SURVIVORS)
                    if order.job_state.replaces_rank_0 and order.hosts_store:
                        group.make_way_for_rank_0()
                    self._spawn(self._prepare(order))
                case e.Start():
                    await self._guard(self._start(order))
                case e.Advance(stage):
                    group.advance(stage)
                case e.Release():
                    group.send_to_generation(AllowReturn())
                case e.Announce(announcement):
                    group.announce(announcement)
                case e.MindLeaver(leaver):
                    group.mind_leaver(leaver)
                case e.Inspect(request):
                    self._spawn(self._inspect(request))
                case e.Finish(outcome):
                    await self._finish(outcome)
                    return outcome

    def _report(self, report: e.Report) -> None:
        logger.debug("report: %s", type(report).__name__)
        if isinstance(report, e.WorkerFailed):
            for listener in self.listeners:
                listener.on_failure(report.failure)
        elif isinstance(report, e.WorkersExited):
            self._mismatches.look()
        self.session.report(report)

    def _on_job_state(self, job_state: JobState) -> None:
        cause = job_state.cause
        is_ours = cause and cause.kind is FailureKind.ABSENT and cause.host == self._node.host
        self._stall_watch.missed_pid = cause.pid if cause and is_ours else 0
        for listener in self.listeners:
            listener.on_job_state(job_state)

    def _on_say(self, reason: Reason) -> None:
        self._output.say_reason(reason)
        for listener in self.listeners:
            listener.on_say(reason)

    def _on_checkpoint_news(self, news: SaveStatus | Rollback) -> None:
        if isinstance(news, Rollback):
            self._output.say(str(news))
        for listener in self.listeners:
            listener.on_checkpoint_news(news)

    async def _inspect(self, request: str) -> None:
        workers = list(self.worker_group.workers.values())
        self._report(e.Inspected(request, await stacks.grouped(workers), failures.collectives_of(workers)))

    def _load(self) -> asyncio.Task[None]:
        """Returns the task that gets the fork server ready, which it starts unless one is under way."""

        async def load() -> None:
            await self._spawner.load()
            self._report(e.Loaded())

        if self._loading is None or self._loading.done():
            self._loading = self._spawn(load())
        return self._loading

    async def _prepare(self, order: e.PrepareWorkers) -> None:
        """Gets ready for the next generation, unless a later order has taken this one's place.

        It is never cancelled, so that we lose track of no process half-way through its start.
        """
        if order.for_replacements:
            await asyncio.sleep(order.delay)
        async with self._preparing:
            if self._wanted is not order:
                return
            await self.worker_group.wait_for_dismissed(self._store.pids)
            if not order.for_replacements:  # A recovery keeps the store, and uses a new prefix in it.
                self._store.end_if_used()
            if self._wanted is order:
                await asyncio.wait([self._load()])
            if self._wanted is not order:
                return
            if order.for_replacements:
                placement = await self._placement(order.for_replacements, order.job_state)
                await self.worker_group.start_replacements(placement)
            store = await self._store.prepare(order.restarts, wanted=order.hosts_store)
            self._report(e.Prepared(order.ticket, store))

    async def _start(self, order: e.Start) -> None:
        if not order.assignment.is_recovery:
            self.worker_group.halt(e.Keep.SURVIVORS)
            await self.worker_group.wait_for_dismissed(self._store.pids)
        self._store.use(order.assignment)
        self._has_had_peers = order.assignment.world_size > len(order.assignment.local_ranks)
        await self.worker_group.start_generation(await self._placement(order.assignment, order.job_state))

    async def _finish(self, outcome: Outcome) -> None:
        self._wanted, self.outcome = None, outcome
        self.shutdown.job_has_ended()
        for listener in self.listeners:
            listener.on_finish()
        if self._loading:
            self._loading.cancel()
        await self.shutdown.let_workers_end()
        if (save := await self._kind_of_last_save()) is None:
            self.worker_group.last_saves.settings = None
        async with self._preparing:
            self.worker_group.halt(e.Keep.NONE, outcome.status, save=save)
            await self.worker_group.wait_for_dismissed(self._store.pids)
        self._report(e.Stopped())
        await self._store.ended()
        for task in self._work:
            task.cancel()

    async def _kind_of_last_save(self) -> LastSaveKind | None:
        """Returns why this node saves as it ends, or None if the job goes on and others keep the state."""
        give_up, group = time.monotonic() + ANSWER_TO_LEAVING, self.worker_group
        while (settings := group.last_saves.settings) and (job_state := self.session.job_state):
            if job_state.outcome:
                return LastSaveKind.JOB_ENDS
            if not self.session.is_member:
                if not (job_state.recovering or (settings.is_resumable and self._has_had_peers)):
                    break
                has_share = self.history.required_size.workers or not job_state.recovering
                has_stopped = any(each.has_stopped for each in group.workers.values())
                return LastSaveKind.ONLY_HELPS if has_share and not has_stopped else None
            if time.monotonic() > give_up:
                break
            await asyncio.sleep(last_saves.POLL)
        return LastSaveKind.JOB_GOES_ON

    def _recoverable_processes(self) -> list[Process]:
        """Returns the workers and the store of a job that can recover, even before a worker has connected."""
        group = self.worker_group
        workers: list[Process] = list(group.workers.values()) if group.uses_library else []
        return [*workers, self._store.process] if workers and self._store.process else workers

    async def _placement(self, assignment: Assignment, job_state: JobState) -> NodePlacement:
        """Returns this node's placement, on the interface of --local-addr or else of the rendezvous."""
        chosen: list[str] = []
        if self._node.address:
            with log.suppress(Unreachable):
                resolved = await Resolver(self._node.address).resolve()
                chosen = [address for address in resolved if not addresses.is_loopback(address)]
        interface = next(filter(None, map(addresses.interface_of, [*chosen, assignment.address])), None)
        return NodePlacement(assignment, job_state, interface)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs work in the background until the job ends. An error in it makes this node leave."""
        task = self._tasks.create_task(self._guard(work))
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it began.
        return task

    async def _guard(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except (LauncherError, OSError) as error:
            reason = Code.AGENT_FAILED(node=self._node.name, error=error)
            self._report(e.Leave(Outcome(LAUNCHER_FAILED, reason)))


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
