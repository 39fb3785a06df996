"""This node's workers, from one generation to the next."""

import asyncio
import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from reconvene import log
from reconvene._compat import linux
from reconvene._compat.cgroups import MemoryKills
from reconvene.agent import failures
from reconvene.agent.children import ParentGone, Reaper
from reconvene.agent.commit_files import CommitFileHolder
from reconvene.agent.environment import Environment, NodePlacement
from reconvene.agent.history import History
from reconvene.agent.last_saves import LastSaveKind, LastSaves
from reconvene.agent.logs import AttemptLogs, LogFolder
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.agent.termination import Termination
from reconvene.agent.worker import Process, Worker, WorkerEvent, WorkerState, summarize
from reconvene.agent.worker_server import WorkerServer
from reconvene.config.node import NodeConfig
from reconvene.errors import signal_status
from reconvene.ipc import worker_protocol as to_worker
from reconvene.ipc.status_file import STATUS_FILE_VARIABLE, StatusReader
from reconvene.ipc.worker_protocol import LINK_VARIABLE, JoinMode, RankAssignment, WorkerRole, WorkerStatus
from reconvene.membership import events as e
from reconvene.membership.model import Leaver, LoopStage, WorkerSummary
from reconvene.rendezvous.links import Spawn
from reconvene.text import short_list


class WorkerGroup:
    """Starts, interrupts and ends this node's workers, and reports what becomes of them."""

    def __init__(
        self,
        config: NodeConfig,
        environment: Environment,
        spawner: Spawner,
        reaper: Reaper,
        log_folder: LogFolder,
        output: Output,
        history: History,
        spawn: Spawn,
        report: Callable[[e.Report], None],
    ) -> None:
        self._config = config
        self._environment = environment
        self._spawner = spawner
        self._reaper = reaper
        self._log_folder = log_folder
        self._output = output
        self._history = history
        self._spawn = spawn
        self._report = report
        self.server = WorkerServer()
        self.commit_files = CommitFileHolder(config.workers)
        self.workers: dict[int, Worker] = {}
        """By local rank, until they are dismissed."""
        self.summary = WorkerSummary()
        self.ticket = 0
        """The number of the last `PrepareWorkers` order, which each report of a failure names."""
        self.uses_library = False
        """Whether the job's workers are known to connect to their agents, as `rc.init` has them do."""
        self.has_checkpoint = False
        self.is_saving = False
        """Whether all workers have stopped at one commit, and have been told to save it."""
        self.stop_signal: int = signal.SIGTERM
        self.generation: int | None = None
        """The number of the generation that runs, or None between two."""
        self.paused_at = time.monotonic()
        """The monotonic time at which the last generation ended, or before the first, the agent started."""
        self.memory_kills = MemoryKills()
        self.last_saves = LastSaves(spawner, self.commit_files, history, output.say)
        self._announcement = ""
        self._leader_succeeded = self._completed = self._is_hurried = self._is_leaving = False
        self._running_workers = 0
        self._for_replacements: NodePlacement | None = None
        self._terminations: dict[Termination, asyncio.Task[None]] = {}
        self._logs: list[AttemptLogs] = []
        self._signals_during_start: set[int] = set()

    def halt(self, keep: e.Keep, exit_status: int | None = None, *, save: LastSaveKind | None = None) -> None:
        """Ends the generation: it interrupts the workers that are kept, and begins to end the others.

        Before that, the last commit is saved if `save` says so, or if new workers could not go on from it. A
        worker that waits for orders gets no signal, but is told to exit with `exit_status`, so that its own
        clean-up runs.
        """
        if self.generation:
            self.paused_at = time.monotonic()
        self.generation = self._for_replacements = None
        self.is_saving = False
        self._note_successes()
        self._history.read_commits(self.workers.values())
        leaving = [worker for worker in self.workers.values() if not worker.is_kept(keep)]
        for worker in leaving:
            worker.apply(WorkerEvent.DISMISS)
            del self.workers[worker.local_rank]
        for worker in self.workers.values():
            if worker.has_rank:
                worker.apply(WorkerEvent.INTERRUPT)
                worker.connection.send(to_worker.Interrupt())
        settings = self.last_saves.settings
        if save is None and settings and leaving and not (settings.is_resumable or self.workers):
            save = LastSaveKind.JOB_GOES_ON
        if leaving or (save and settings):
            termination = Termination(leaving, self._reaper, self._output.say)
            saved = self.last_saves.order(leaving, save) if save else contextlib.nullcontext()
            self.last_saves.settings = None if save else settings
            status = signal_status(self.stop_signal) if exit_status is None else exit_status
            self._terminations[termination] = self._spawn(self._terminate(termination, saved, status))
        self._report_summary()

    def make_way_for_rank_0(self) -> None:
        """Ends the first worker during a recovery, while others keep the state. The next begins as rank 0."""
        if worker := self.workers.get(0):
            worker.gives_way = True
            self.halt(e.Keep.ALL)

    async def wait_for_dismissed(self, spared_pids: Sequence[int]) -> None:
        """Waits until the dismissed workers are gone. If none is left, so is all that they have started."""
        had_workers = bool(self._terminations or self._logs)
        # What a dead worker leaves behind does not hold its replacement up.
        while waiting := [
            task
            for termination, task in self._terminations.items()
            if not self.workers or any(worker.alive for worker in termination.workers)
        ]:
            await asyncio.wait(waiting)
        if had_workers and not self.workers:
            with log.suppress(ParentGone):
                if survivors := await self._reaper.sweep([*self._spawner.own_pids, *spared_pids]):
                    self._output.say(f"even SIGKILL did not end pid {short_list(survivors)}")
            self._close_unused_logs()

    async def start_replacements(self, placement: NodePlacement) -> None:
        """Starts a worker in each empty slot during a recovery, to be healed at the elastic function."""
        self._for_replacements = placement
        await self._fill_slots(placement)
        for worker in self.workers.values():
            self._send_past_init(worker)

    async def start_generation(self, placement: NodePlacement) -> None:
        """Gives each worker that takes part its rank. Unless they are healed, missing ones are started."""
        assignment = placement.assignment
        self.generation, self._for_replacements, self._completed = assignment.generation, None, False
        self._running_workers = len(assignment.local_ranks)
        if not assignment.is_recovery:
            await self._fill_slots(placement)
        mode = JoinMode.HEAL if assignment.is_recovery else JoinMode.FORM_GROUP
        for local_rank in assignment.local_ranks:
            if (worker := self.workers.get(local_rank)) and worker.generation != assignment.generation:
                self._assign(worker, placement, mode)
        self._report_summary()

    def advance(self, stage: LoopStage) -> None:
        """Has the generation's workers stop at one commit, or save the one at which they have stopped."""
        self.is_saving = stage is LoopStage.SAVED
        self.send_to_generation(to_worker.SaveAtStop() if self.is_saving else to_worker.StopAtCommit())

    def send_to_generation(self, message: to_worker.ToWorker) -> None:
        """Sends a message to each worker of the generation that runs."""
        for worker in self.workers.values():
            if worker.generation == self.generation:
                worker.connection.send(message)

    def announce(self, text: str) -> None:
        """Passes the leading worker's announcement on to all workers, also to those that start later."""
        self._announcement = text
        for worker in self.workers.values():
            worker.connection.send(to_worker.Announcement(text))

    def mind_leaver(self, leaver: Leaver | None) -> None:
        """Tells all workers of a rank that has left the elastic function, or that none has."""
        news = to_worker.PeerHasLeft()
        if leaver:
            news = to_worker.PeerHasLeft(
                leaver.generation, leaver.entry, leaver.commits, leaver.collectives, leaver.has_returned
            )
        for worker in self.workers.values():
            if worker.status:
                worker.connection.send(news)

    def announce_leaving(self) -> None:
        """Tells all workers that this node is being drained, also those that start later."""
        self._is_leaving = True
        for worker in self.workers.values():
            worker.connection.send(to_worker.NodeIsLeaving())

    def forward(self, signum: int) -> None:
        """Sends a signal to each worker, but not to its group, where it would kill DataLoader workers."""
        self._signals_during_start.add(signum)
        for worker in self.workers.values():
            worker.child.signal(signum)

    def hurry(self) -> None:
        """Kills the workers that are being ended, now and later, with no last save and no grace."""
        self.last_saves.are_skipped = self._is_hurried = True
        for termination in self._terminations:
            termination.signal(signal.SIGKILL)

    async def watch(self, process: Process) -> None:
        """Reports how a worker or the store ends, however long it runs."""
        exit_code = await process.child.wait()
        ticket, generation = self.ticket, self.generation
        if process.is_dismissed:
            return
        was_working = isinstance(process, Worker) and process.generation == generation
        is_helper = isinstance(process, Worker) and process.role is WorkerRole.HELPER
        self._note_successes()
        if (exit_code or not was_working or is_helper) and not self._leader_succeeded:
            failure = await failures.describe(process, exit_code, self._output, self.memory_kills.evidence())
            process.is_reported = True
            self._report_summary()
            self._report(e.WorkerFailed(ticket, failure))
        self._report_summary()
        if was_working and generation and generation == self.generation:
            self._running_workers -= 1
            if not self._running_workers:
                self._report(e.WorkersExited(generation))

    async def _fill_slots(self, placement: NodePlacement) -> None:
        assignment = placement.assignment
        if not (empty := [each for each in assignment.local_ranks if each not in self.workers]):
            return
        logs = AttemptLogs(self._config, self._log_folder, self._output, assignment)
        self._logs.append(logs)
        mode = JoinMode.PLACEHOLDER if assignment.is_recovery else JoinMode.FORM_GROUP
        for local_rank in empty:
            self._signals_during_start.clear()
            worker = self.workers[local_rank] = await self._start_worker(local_rank, placement, logs)
            for signum in self._signals_during_start:  # It may have run long before we heard its pid.
                worker.child.signal(signum)
            if self._is_leaving:
                worker.connection.send(to_worker.NodeIsLeaving())
            self._assign(worker, placement, mode)
            if self._announcement:
                worker.connection.send(to_worker.Announcement(self._announcement))
            worker.connection.listen(functools.partial(self._on_status, worker))
            self._spawn(self.watch(worker))

    async def _start_worker(self, local_rank: int, placement: NodePlacement, logs: AttemptLogs) -> Worker:
        own = logs.of_worker(local_rank)
        connection, status_file = self.server.add(), StatusReader()
        connection.send(to_worker.Welcome(self._config.spec.checkpoint_signal or 0))
        variables = self._environment.at_start(placement, local_rank) | {
            "TORCHELASTIC_ERROR_FILE": own.error_file,
            LINK_VARIABLE: connection.variable,
            STATUS_FILE_VARIABLE: status_file.variable,
        }
        try:
            child = await self._spawner.start_worker(local_rank, variables, own.descriptors)
        except BaseException:
            status_file.close()
            raise
        finally:
            for descriptor in own.descriptors.values():
                os.close(descriptor)
        return Worker(
            rank=placement.assignment.rank_of(local_rank),
            local_rank=local_rank,
            attempt=placement.assignment.restarts,
            child=child,
            stdout=own.stdout,
            stderr=own.stderr,
            error_file=own.error_file,
            connection=connection,
            logs=logs,
            status_file=status_file,
        )

    def _assign(self, worker: Worker, placement: NodePlacement, mode: JoinMode) -> None:
        assignment, history = placement.assignment, self._history
        worker.rank, generation = assignment.rank_of(worker.local_rank), assignment.generation
        worker.world_size = assignment.world_size
        self.uses_library |= assignment.keeps_slots
        if mode is not JoinMode.HEAL:
            worker.began_as_rank_0 = worker.rank == 0
        if mode is JoinMode.PLACEHOLDER:
            worker.apply(WorkerEvent.ASSIGN_PLACEHOLDER)
            worker.generation = 0
            generation += 1  # The one that it is going to join.
        else:
            worker.apply(WorkerEvent.ASSIGN)
            worker.generation, worker.attempt = generation, assignment.restarts
        history.enter(assignment.run)
        rank_assignment = RankAssignment(
            generation=generation,
            slot=assignment.slots[worker.local_rank],
            variables=self._environment.of_worker(placement, worker.local_rank),
            neighbours={assignment.rank_of(each): assignment.slots[each] for each in assignment.local_ranks},
            address=self._config.rendezvous.local_address or assignment.address,
            secret=placement.job_state.secret,
            run=assignment.run,
            agent_pid=os.getpid(),
            agent=linux.process_identity(os.getpid()),
            reached=history.reached,
            folder=history.folder,
            folder_is_finished=history.folder_is_finished,
            saves=history.saves,
            has_fixed_size=bool(history.required_size.workers),
            tenure=history.tenure,
        )
        worker.connection.send(to_worker.Assign(mode, rank_assignment))

    def _send_past_init(self, worker: Worker) -> None:
        """Treats a worker as a replacement if it never got past `rc.init`, while others did."""
        if self._for_replacements and worker.is_initializing and worker.state is WorkerState.IDLE:
            self._assign(worker, self._for_replacements, JoinMode.PLACEHOLDER)

    def _on_status(self, worker: Worker, status: WorkerStatus) -> None:
        if worker.status is None and status.role is WorkerRole.PEER:
            worker.connection.send(self.commit_files.paths(worker.local_rank))
        earlier, worker.status = worker.status or WorkerStatus(), status
        if status.left_generation >= worker.generation:
            worker.apply(WorkerEvent.LEAVE)
        self.uses_library = True
        self.has_checkpoint |= status.has_checkpoint
        self._history.update(earlier, status)
        if status.saver_settings:
            self.last_saves.settings = status.saver_settings if status.saver_settings.pickled else None
        if status.exit_requests > earlier.exit_requests:
            self._spawn(self.last_saves.answer_exit_request(worker))
        if worker.is_dismissed:
            if status.finishes > earlier.finishes:  # It has caught our signal, and has its grace to end in.
                worker.connection.send(to_worker.AllowReturn())
            self._report_summary()
            return
        has_just_lost_a_peer = status.lost_peer_error and not earlier.lost_peer_error
        if has_just_lost_a_peer and status.generation == worker.generation == self.generation:
            self._report(e.WorkerFailed(self.ticket, failures.of_connection(worker, status.lost_peer_error)))
        self._send_past_init(worker)
        self._report_summary()

    def _note_successes(self) -> None:
        for worker in self.workers.values():
            if worker.status and not worker.alive and worker.child.exit_code.result() == 0:
                self._leader_succeeded |= worker.role is WorkerRole.LEADER
                self._completed |= worker.status.has_returned

    def _report_summary(self) -> None:
        workers, history = self.workers.values(), self._history
        summary = summarize(
            workers, self.generation, leader_succeeded=self._leader_succeeded, completed=self._completed
        )
        summary = replace(
            summary,
            holds_commits=history.holds_commits,
            held_records=history.held_records,
            must_stay=history.must_stay,
            required_size=history.required_size,
        )
        if summary != self.summary:
            self.summary = summary
            self._report(e.SummaryChanged(summary))

    async def _terminate(
        self, termination: Termination, saved: contextlib.AbstractAsyncContextManager[None], exit_status: int
    ) -> None:
        workers = termination.workers
        try:
            async with saved:
                waiting = [worker for worker in workers if worker.alive and worker.waits_for_orders]
                for worker in waiting:
                    worker.connection.send(to_worker.Exit(exit_status))
                termination.signal(self.stop_signal, but=waiting)
                if self._is_hurried:
                    termination.signal(signal.SIGKILL)
            await termination.wait(self.stop_signal, self._config.shutdown_timeout)
        finally:
            del self._terminations[termination]
        self._history.read_commits(workers)
        for worker in workers:
            self.server.remove(worker.connection)
            worker.status_file.close()
        if self.workers:
            self._close_unused_logs()

    def _close_unused_logs(self) -> None:
        leaving = [worker for termination in self._terminations for worker in termination.workers]
        used = [worker.logs for worker in (*self.workers.values(), *leaving)]
        # The latest may be for workers that are still being started.
        for logs in self._logs[:-1] if self.workers else list(self._logs):
            if logs not in used:
                self._logs.remove(logs)
                logs.close()
