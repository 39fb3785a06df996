"""Watches this node's workers for a stall, and keeps the deadlines of waits for a busy one.

It measures time by counting its own looks, so that a pause of the whole machine blames no worker.
"""

import asyncio
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from reconvene.agent import failures, stacks
from reconvene.agent.progress import WorkerProgress
from reconvene.agent.worker import Worker, awaited_from_peers
from reconvene.agent.worker_group import WorkerGroup
from reconvene.ipc.worker_protocol import DEFAULT_GROUP_TIMEOUT, WorkerRole
from reconvene.membership import events as e
from reconvene.membership import stalls
from reconvene.membership.model import FailureKind, NodeStall

USUAL_STEPS = 10
LOOKS_PER_LIMIT = 20
# Stacks are read after this share of the limit without a cheaper sign, as each reading starts processes.
STACKS_AFTER = 0.75
SHORTEST_PAUSE = 0.25
# How long a worker that waited in the hung generation has to come free, before it can be killed for that.
RECOVERY_GRACE = 2.0


class StallWatch:
    """Reports when no worker here makes progress. In a pause it kills those that hold the job up too long."""

    def __init__(
        self, group: WorkerGroup, hang_timeout: float | None, report: Callable[[e.Report], None]
    ) -> None:
        self._group = group
        self._hang_timeout = hang_timeout or float("inf")
        self._report = report
        self._known: dict[tuple[Worker, int], WorkerProgress] = {}
        self._group_timeout = DEFAULT_GROUP_TIMEOUT
        self._paused_for = 0.0
        self._waited: dict[tuple[Worker, int, str, int], float] = {}
        self.missed_pid = 0
        """The worker for which a peer has already waited the group's timeout, before this pause."""

    async def run(self) -> None:
        """Looks at the workers again and again, and four times as often while it reads their stacks."""
        pause, took, is_quiet = SHORTEST_PAUSE, 0.0, False
        while True:
            await asyncio.sleep(max(pause - took, pause / 2))
            generation, began = self._group.generation, time.monotonic()
            watched = self._count(pause)
            limit = min(self._hang_timeout, self._stall_limit(watched) if generation else self._group_timeout)
            for each in watched:
                each.sample_torch_threads(limit * (1 - STACKS_AFTER))
            quiet = [each for each in watched if each.idle >= limit * STACKS_AFTER]
            # One worker's progress is the node's, so the others are read only if one has shown none.
            is_quiet, was_quiet = len(quiet) == len(watched), is_quiet
            if generation and not (is_quiet and was_quiet):
                quiet = sorted(quiet, key=lambda each: each.idle)[:1] if is_quiet else []
            asked = {each.worker: each for each in quiet if each.needs_stack()}
            for worker, dump in (await stacks.dump(list(asked))).items():
                asked[worker].take(dump)
            if generation and generation == self._group.generation:
                self._report_stall(generation, watched)
                self._end_long_waits(watched, pause)
            elif not (generation or self._group.generation):
                self._end_long_pause(watched)
            is_in_doubt = any(limit * STACKS_AFTER <= each.idle < limit for each in asked.values())
            shortest = min(self._hang_timeout, self._group_timeout, stalls.STALL_AFTER)
            pause = max(shortest / LOOKS_PER_LIMIT, SHORTEST_PAUSE) / (4 if is_in_doubt else 1)
            took = time.monotonic() - began

    def _count(self, elapsed: float) -> list[WorkerProgress]:
        """Reads the cheapest signs, and returns the workers on which the job's progress depends."""
        generation, workers = self._group.generation, self._group.workers.values()
        living = [(worker, worker.generation) for worker in workers if worker.alive]
        self._known = {key: self._known.get(key) or WorkerProgress(key[0]) for key in living}
        since_halt = time.monotonic() - self._group.paused_at  # A pause begins between two looks.
        self._paused_for = 0.0 if generation else min(self._paused_for + elapsed, since_halt)
        if timeouts := [each.status.timeout for each in workers if each.status and each.status.timeout]:
            self._group_timeout = max(timeouts)
        for each in self._known.values():
            each.count(elapsed)
            if not generation and (each.worker.waits_for_orders or each.worker.is_initializing):
                each.idle = 0.0
        return [each for each in self._known.values() if generation in (None, each.worker.generation)]

    def _stall_limit(self, watched: list[WorkerProgress]) -> float:
        return max([stalls.STALL_AFTER, *(round(USUAL_STEPS * each.usual_step) for each in watched)])

    def _report_stall(self, generation: int, watched: list[WorkerProgress]) -> None:
        idle, limit = min((each.idle for each in watched), default=0.0), self._stall_limit(watched)
        statuses = [each.worker.status for each in watched if each.worker.status]
        is_hung = idle >= self._hang_timeout and not any(status.waits_for_storage for status in statuses)
        # A Dask cluster that has nothing to do is in order.
        is_serving = any(status.role is not WorkerRole.PEER for status in statuses)
        stall = None
        if idle >= limit and not is_serving:
            stall = NodeStall(float(limit), only_waits=all(each.is_done for each in watched))
        self._report(e.Stalled(generation, self._hang_timeout if is_hung else 0.0, stall))

    def _end_long_waits(self, watched: list[WorkerProgress], elapsed: float) -> None:
        """Reports a timeout for each worker that has waited the group's timeout at a return or at a stop."""
        earlier, self._waited = self._waited, {}
        for worker in (each.worker for each in watched):
            status = worker.status
            if not (status and (awaited := awaited_from_peers(status))) or self._group.is_saving:
                continue
            key = (worker, worker.generation, awaited, status.finishes)
            self._waited[key] = earlier[key] + elapsed if key in earlier else 0.0
            if earlier.get(key, 0.0) < self._group_timeout <= self._waited[key]:
                text = f"waited {self._group_timeout:g} s for all ranks to {awaited}"
                failure = replace(failures.of_connection(worker, text), kind=FailureKind.TIMEOUT)
                self._report(e.WorkerFailed(self._group.ticket, failure))

    def _end_long_pause(self, watched: list[WorkerProgress]) -> None:
        if self._paused_for <= RECOVERY_GRACE:
            return
        for each in watched:
            worker = each.worker
            if worker.alive and not worker.is_dismissed and (why := self._why_to_kill(each)):
                worker.killed_for = why
                worker.child.signal_group(signal.SIGKILL)

    def _why_to_kill(self, progress: WorkerProgress) -> str:
        worker, timeout = progress.worker, self._group_timeout
        if worker.waits_for_orders or worker.is_initializing or worker.killed_for:
            return ""
        if progress.idle >= self._hang_timeout:
            return f"stalled for {self._hang_timeout:g} s"
        is_ready = worker.is_in_function and not worker.has_rank
        if is_ready or (worker.status and worker.status.waits_for_storage):
            return ""
        # A new worker has to load what the others have loaded side by side, which no timeout has covered.
        if not worker.has_rank and progress.idle < timeout:
            timeout = max(timeout, DEFAULT_GROUP_TIMEOUT)
        if worker.has_rank and worker.child.pid == self.missed_pid:
            return "still busy after a peer had given up waiting"
        if min(self._paused_for, progress.age) >= timeout:
            return f"busy for longer than the group's timeout of {timeout:g} s"
        return ""
