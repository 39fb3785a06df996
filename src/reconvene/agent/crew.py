"""This node's processes in one generation."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass

from reconvene.agent import failures
from reconvene.agent.children import Child, Keeper
from reconvene.agent.environment import Environment
from reconvene.agent.logs import AttemptLogs
from reconvene.agent.output import Output
from reconvene.agent.starter import Starter
from reconvene.agent.streams import Stream
from reconvene.membership import events as e
from reconvene.membership.model import STORE_RANK, Assignment, Failure, Node, signal_name
from reconvene.membership.wording import some

# A process in an uninterruptible wait outlasts even SIGKILL.
KILL_DEADLINE = 10.0
WORTH_SAYING = 3.0
# Nothing announces the end of a process group.
GROUP_POLL = 0.005


@dataclass(frozen=True)
class Process:
    rank: int
    child: Child
    stderr: Stream | None
    error_file: str = ""


class Crew:
    def __init__(self, node: Node, assignment: Assignment, logs: AttemptLogs, output: Output) -> None:
        self._node = node
        self._assignment = assignment
        self._logs = logs
        self._output = output
        self._workers: list[Process] = []
        self._stopping: list[Process] = []
        self._store: Process | None = None

    async def start_store(self, starter: Starter, listener: socket.socket) -> None:
        stderr = Stream()
        pipe = self._output.pipe_to(stderr)
        try:
            self._store = Process(STORE_RANK, await starter.start_store(listener, pipe), stderr)
        finally:
            os.close(pipe)

    async def start_workers(self, starter: Starter, environment: Environment, interface: str | None) -> None:
        for local_rank in range(self._node.workers):
            logs = self._logs.of_worker(local_rank)
            variables = environment.of_worker(self._assignment, local_rank, interface, logs.error_file)
            try:
                child = await starter.start_worker(local_rank, variables, logs.descriptors)
            finally:
                for descriptor in logs.descriptors.values():
                    os.close(descriptor)
            rank = self._assignment.first_rank + local_rank
            self._workers.append(Process(rank, child, logs.stderr, logs.error_file))

    async def watch(self, report: Callable[[e.Report], None]) -> None:
        """Report how each process ends, for as long as the training takes."""
        generation = self._assignment.generation

        async def watch_one(process: Process) -> None:
            if exit_code := await process.child.wait():
                report(e.WorkerFailed(generation, await self._describe(process, exit_code)))

        async with asyncio.TaskGroup() as group:
            if self._store:
                group.create_task(watch_one(self._store))
            await asyncio.wait([group.create_task(watch_one(worker)) for worker in self._workers])
            report(e.WorkersExited(generation))

    def forward(self, signum: int) -> None:
        """Not to their groups, where it would kill DataLoader workers or run their copy of the handler."""
        for worker in self._workers:
            worker.child.signal(signum)

    def kill(self) -> None:
        for worker in self._stopping:
            worker.child.signal_group(signal.SIGKILL)

    async def stop(self, signum: int, grace: float, keeper: Keeper) -> None:
        """The grace is for each worker's whole group, as a shell wrapper ends before its script does."""
        self._stopping = [worker for worker in self._workers if not worker.child.exit_code.done()]
        orphaned = [w for w in self._workers if w.child.exit_code.done() and w.child.exit_code.result()]
        if orphaned := [worker for worker in orphaned if worker.child.signal_group(0)]:
            # The number of a group that has ended may be another job's by now.
            ours = keeper.process_groups()
            self._stopping += [worker for worker in orphaned if worker.child.pid in ours]
        for worker in self._stopping:
            worker.child.signal_group(signum)
        name = signal_name(signum)
        if not await self._ended(min(grace, WORTH_SAYING)) and grace > WORTH_SAYING:
            self._output.say(f"waiting up to {grace:g} s for {self._living()} to end after {name}")
            await self._ended(grace - WORTH_SAYING)
        if self._stopping:
            self._output.say(f"killing {self._living()}: {name} was {grace:g} s ago")
            self.kill()
            await self._ended(KILL_DEADLINE)
        if self._store:
            self._store.child.signal(signal.SIGKILL)

    def close_logs(self) -> None:
        self._logs.close()

    async def _ended(self, within: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within):
                while True:
                    self._stopping = [worker for worker in self._stopping if worker.child.signal_group(0)]
                    if not self._stopping:
                        break
                    await asyncio.sleep(GROUP_POLL)
        return not self._stopping

    def _living(self) -> str:
        return f"rank {some([worker.rank for worker in self._stopping])}"

    async def _describe(self, process: Process, exit_code: int) -> Failure:
        printed = await failures.last_lines(self._output, process.stderr) if process.stderr else None
        recorded = failures.recorded_error(process.error_file)
        return Failure(
            rank=process.rank,
            local_rank=process.rank - self._assignment.first_rank,
            host=self._node.host,
            pid=process.child.pid,
            exit_code=exit_code,
            detail=recorded or printed or "",
            error_file=process.error_file.encode(errors="replace").decode() if recorded else "",
            maybe_consequence=process is self._store
            or failures.may_follow_from_a_peer(exit_code, recorded or printed),
        )
