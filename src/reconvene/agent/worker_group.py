"""This node's workers and store, from one generation to the next."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Callable, Sequence

from reconvene import log
from reconvene._compat import linux
from reconvene._compat.cgroups import MemoryKills
from reconvene.agent import failures
from reconvene.agent.children import ParentGone, Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.history import History
from reconvene.agent.last_saves import LastSaves
from reconvene.agent.logs import AttemptLogs, LogFolder
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.agent.stopping import Stopping
from reconvene.agent.worker import Process, Worker, summarize
from reconvene.agent.worker_server import WorkerServer
from reconvene.config.node import NodeConfig
from reconvene.ipc import worker_protocol as to_worker
from reconvene.ipc.status_file import STATUS_FILE_VARIABLE
from reconvene.ipc.status_reader import StatusReader
from reconvene.ipc.worker_protocol import LINK_VARIABLE, JoinMode, RankAssignment, WorkerRole, WorkerStatus
from reconvene.membership import events as e
from reconvene.membership.model import Assignment, LoopStage, WorkerSummary
from reconvene.rendezvous.links import Spawn
from reconvene.text import short_list


class WorkerGroup:
    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        spawner: Spawner,
        reaper: Reaper,
        log_folder: LogFolder,
        output: Output,
        spawn: Spawn,
        report: Callable[[e.Report], None],
    ) -> None:
        self._config = config
        self._environment = environment
        self._spawner = spawner
        self._reaper = reaper
        self._log_folder = log_folder
        self._output = output
        self._spawn = spawn
        self._report = report
        self.worker_server = WorkerServer()
        self.workers: dict[int, Worker] = {}
        """By local rank, until they are dismissed."""
        self.summary = WorkerSummary()
        self.ticket = 0
        self.has_checkpoint = False
        self.is_saving = False
        """All workers have stopped at one commit, and have been told to save it."""
        self.stop_signal: int = signal.SIGTERM
        self.generation: int | None = None
        """The one that runs, if any."""
        self.memory_kills = MemoryKills()
        self.history = History(output.say)
        self.last_saves = LastSaves(config.shutdown_timeout, output.say)
        self._announcement = ""
        self._concluded = self._completed = self._is_hurried = False
        self._unreported = 0
        self._refill: tuple[Assignment, str | None] | None = None
        self._stopping: dict[asyncio.Task[None], tuple[Stopping, Sequence[Worker]]] = {}
        self._logs: list[AttemptLogs] = []
        self._signals_during_start: set[int] = set()

    def halt(
        self, keep: e.Keep, exit_status: int | None = None, *, saves: bool = True, ends_job: bool = False
    ) -> None:
        """Ends the generation. With `saves`, the workers that are not kept first save their last commit.

        With a status, workers that wait for orders exit with it, so their own clean-up runs.
        """
        self.generation = self._refill = None
        self.is_saving = False
        self._note_conclusion()
        self.history.look_at(self.workers.values())
        leaving = [worker for worker in self.workers.values() if not worker.is_kept(keep)]
        for worker in leaving:
            worker.dismissed = True
            del self.workers[worker.local_rank]
        for worker in self.workers.values():
            if worker.is_placed:
                worker.line.send(to_worker.Interrupt())
        if leaving:
            stopping = Stopping(leaving, self._reaper, self._output.say)
            saved = self.last_saves.order(self.last_saves.savers(leaving) if saves else [], ends_job=ends_job)
            status = 128 + self.stop_signal if exit_status is None else exit_status
            self._stopping[self._spawn(self._see_off(stopping, leaving, saved, status))] = (stopping, leaving)
        self._call_roll()

    async def settle(self, spare: Sequence[int]) -> None:
        """Until the dismissed are gone. If no worker is left, neither is anything that they started."""
        had_leavers = bool(self._stopping or self._logs)
        # What a dead worker leaves behind does not hold its replacement up.
        while waiting := [
            task
            for task, (_, group) in self._stopping.items()
            if not self.workers or any(w.alive for w in group)
        ]:
            await asyncio.wait(waiting)
        if had_leavers and not self.workers:
            with log.suppress(ParentGone):
                if survivors := await self._reaper.sweep([*self._spawner.own_pids, *spare]):
                    self._output.say(f"even SIGKILL did not end pid {short_list(survivors)}")
            self._close_unused_logs()

    async def refill(self, assignment: Assignment, interface: str | None) -> None:
        self._refill = (assignment, interface)
        await self._fill(assignment, interface)
        for worker in self.workers.values():
            self._let_through_gate(worker)

    async def start(self, assignment: Assignment, interface: str | None) -> None:
        self.generation, self._refill, self._completed = assignment.generation, None, False
        self._unreported = len(assignment.local_ranks)
        if not assignment.heals:
            await self._fill(assignment, interface)
        for local_rank in assignment.local_ranks:
            if (worker := self.workers.get(local_rank)) and worker.generation != assignment.generation:
                self._place(worker, assignment, interface)
        self._call_roll()

    def advance(self, stage: LoopStage) -> None:
        self.is_saving = stage is LoopStage.SAVED
        self._tell_working(to_worker.SaveAtStop() if self.is_saving else to_worker.StopAtCommit())

    def release(self) -> None:
        self._tell_working(to_worker.AllowReturn())

    def post(self, announcement: str) -> None:
        self._announcement = announcement
        for worker in self.workers.values():
            worker.line.send(to_worker.Announcement(announcement))

    def forward(self, signum: int) -> None:
        """Not to their groups, where it would kill DataLoader workers or run their copy of the handler."""
        self._signals_during_start.add(signum)
        for worker in self.workers.values():
            worker.child.signal(signum)

    def hurry(self) -> None:
        self.last_saves.are_skipped = self._is_hurried = True
        for stopping, _ in self._stopping.values():
            stopping.signal(signal.SIGKILL)

    async def watch(self, process: Process) -> None:
        """Report how it ends, however long it runs."""
        exit_code = await process.child.wait()
        ticket, generation = self.ticket, self.generation
        if process.dismissed:
            return
        worker = process if isinstance(process, Worker) else None
        working = worker is not None and worker.generation == generation
        self._note_conclusion()
        is_failure = exit_code or not working or (worker and worker.role is WorkerRole.HELPER)
        if is_failure and not self._concluded:
            interrupted = worker is not None and worker.is_placed and not working
            memory = self.memory_kills.evidence()
            failure = await failures.describe(
                process, exit_code, self._output, memory, interrupted=interrupted
            )
            process.reported = True
            self._call_roll()
            self._report(e.WorkerFailed(ticket, failure))
        self._call_roll()
        if working and generation and generation == self.generation:
            self._unreported -= 1
            if not self._unreported:
                self._report(e.WorkersExited(generation))

    async def _fill(self, assignment: Assignment, interface: str | None) -> None:
        empty = [local_rank for local_rank in assignment.local_ranks if local_rank not in self.workers]
        if empty:
            self._logs.append(logs := AttemptLogs(self._config, self._log_folder, self._output, assignment))
        for local_rank in empty:
            self._signals_during_start.clear()
            worker = self.workers[local_rank] = await self._start_worker(
                local_rank, assignment, interface, logs
            )
            for signum in self._signals_during_start:  # It may have run long before we heard its pid.
                worker.child.signal(signum)
            if assignment.heals:
                self._send_alone(worker, assignment, interface)
            else:
                self._place(worker, assignment, interface)
            if self._announcement:
                worker.line.send(to_worker.Announcement(self._announcement))
            worker.line.listen(functools.partial(self._hear, worker))
            self._spawn(self.watch(worker))

    async def _start_worker(
        self, local_rank: int, assignment: Assignment, interface: str | None, logs: AttemptLogs
    ) -> Worker:
        own = logs.of_worker(local_rank)
        line, status_file = self.worker_server.add(), StatusReader()
        line.send(to_worker.Welcome(self._config.spec.checkpoint_signal or 0))
        variables = self._environment.of_worker(assignment, local_rank, interface)
        variables |= {"TORCHELASTIC_ERROR_FILE": own.error_file, LINK_VARIABLE: line.variable}
        variables[STATUS_FILE_VARIABLE] = status_file.variable
        try:
            child = await self._spawner.start_worker(local_rank, variables, own.descriptors)
        except BaseException:
            status_file.close()
            raise
        finally:
            for descriptor in own.descriptors.values():
                os.close(descriptor)
        rank, attempt = assignment.rank_of(local_rank), assignment.restarts
        return Worker(
            rank,
            local_rank,
            attempt,
            child,
            own.stderr,
            own.error_file,
            line=line,
            logs=logs,
            status_file=status_file,
            stdout=own.stdout,
        )

    def _place(self, worker: Worker, assignment: Assignment, interface: str | None) -> None:
        worker.generation, worker.attempt = assignment.generation, assignment.restarts
        self._send_place(
            JoinMode.HEAL if assignment.heals else JoinMode.FORM_GROUP, worker, assignment, interface
        )

    def _send_alone(self, worker: Worker, assignment: Assignment, interface: str | None) -> None:
        worker.alone, worker.generation = True, 0
        self._send_place(JoinMode.PLACEHOLDER, worker, assignment, interface)

    def _send_place(
        self, mode: JoinMode, worker: Worker, assignment: Assignment, interface: str | None
    ) -> None:
        worker.rank = assignment.rank_of(worker.local_rank)
        variables = self._environment.of_worker(assignment, worker.local_rank, interface)
        neighbours = {assignment.rank_of(each): assignment.slots[each] for each in assignment.local_ranks}
        generation = assignment.generation + (mode is JoinMode.PLACEHOLDER)
        slot, meeting = assignment.slots[worker.local_rank], self._config.rendezvous
        address = meeting.local_address or assignment.address
        history = self.history
        history.enter(assignment.run)
        place = RankAssignment(
            generation=generation,
            slot=slot,
            variables=variables,
            neighbours=neighbours,
            address=address,
            secret=meeting.workers_secret,
            run=assignment.run,
            agent_pid=os.getpid(),
            agent=linux.process_identity(os.getpid()),
            reached=history.reached,
            folder=history.folder,
            folder_is_finished=history.folder_is_finished,
        )
        worker.line.send(to_worker.Assign(mode, place))

    def _let_through_gate(self, worker: Worker) -> None:
        """One that never got past `rc.init`, while others did."""
        if self._refill and worker.at_gate and not worker.is_placed:
            self._send_alone(worker, *self._refill)

    def _hear(self, worker: Worker, status: WorkerStatus) -> None:
        earlier, worker.status = worker.status, status
        self.has_checkpoint |= status.has_checkpoint
        self.history.hear(earlier, status)
        worker.is_exiting &= bool(status.parts_to_save)
        if status.exit_requests > (earlier.exit_requests if earlier else 0):
            self._spawn(self.last_saves.judge(worker, status.exit_signal, self.workers.values))
        if worker.dismissed:
            if status.finishes > (earlier.finishes if earlier else 0):
                worker.line.send(
                    to_worker.AllowReturn()
                )  # It has caught our signal, and has its grace to end in.
            return
        is_news = status.broken and not (earlier and earlier.broken)
        if is_news and status.generation == worker.generation == self.generation:
            self._report(e.WorkerFailed(self.ticket, failures.of_connection(worker, status.broken)))
        self._let_through_gate(worker)
        self._call_roll()

    def _tell_working(self, order: to_worker.ToWorker) -> None:
        for worker in self.workers.values():
            if worker.generation == self.generation:
                worker.line.send(order)

    def _note_conclusion(self) -> None:
        self._concluded |= any(worker.has_concluded for worker in self.workers.values())
        self._completed |= any(worker.has_completed for worker in self.workers.values())

    def _call_roll(self) -> None:
        workers = self.workers.values()
        roll = summarize(workers, self.generation, concluded=self._concluded, completed=self._completed)
        if roll != self.summary:
            self.summary = roll
            self._report(e.SummaryChanged(roll))

    async def _see_off(
        self,
        stopping: Stopping,
        workers: Sequence[Worker],
        saved: contextlib.AbstractAsyncContextManager[None],
        exit_status: int,
    ) -> None:
        try:
            async with saved:
                parked = [worker for worker in workers if worker.alive and worker.is_parked]
                for worker in parked:
                    worker.line.send(to_worker.Exit(exit_status))
                stopping.signal(self.stop_signal, but=parked)
                if self._is_hurried:
                    stopping.signal(signal.SIGKILL)
            await stopping.wait(self.stop_signal, self._config.shutdown_timeout)
        finally:
            self._stopping = {task: each for task, each in self._stopping.items() if each[0] is not stopping}
        self.history.look_at(workers)
        for worker in workers:
            self.worker_server.remove(worker.line)
            worker.status_file.close()
        if self.workers:
            self._close_unused_logs()

    def _close_unused_logs(self) -> None:
        leavers = (worker for _, group in self._stopping.values() for worker in group)
        used = [worker.logs for worker in (*self.workers.values(), *leavers)]
        for logs in [logs for logs in self._logs[: -1 if self.workers else None] if logs not in used]:
            self._logs.remove(logs)
            logs.close()
