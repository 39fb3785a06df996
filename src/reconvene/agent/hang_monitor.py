"""`--hang-timeout`: whether this node's workers still make progress. The coordinator judges the job."""

import asyncio
import signal
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from reconvene import log
from reconvene.agent import stacks
from reconvene.agent.worker import Worker
from reconvene.agent.worker_group import WorkerGroup
from reconvene.membership import events as e

LOOKS = 20
SHORTEST_PAUSE = 0.25
# For a worker that waited in the hung generation to come free.
RECOVERY_GRACE = 2.0
# Of one core. Threads that only poll use less.
COMPUTING = 0.1


@dataclass
class _Signs:
    counter: object = None
    place: object = None
    cpu_time: float = 0.0
    idle: float = 0.0


async def watch(worker_group: WorkerGroup, timeout: float, report: Callable[[e.Report], None]) -> None:
    """It counts looks and not seconds, so a pause of the whole machine blames no one."""
    pause, paused_for = max(timeout / LOOKS, SHORTEST_PAUSE), 0.0
    known: dict[tuple[Worker, int], _Signs] = {}
    while True:
        await asyncio.sleep(pause)
        generation = worker_group.generation
        living = [(worker, worker.generation) for worker in worker_group.workers.values() if worker.alive]
        known = {key: known.get(key) or _Signs() for key in living}
        signs = {worker: each for (worker, _), each in known.items()}
        await _look(signs, pause)
        paused_for = 0.0 if generation else paused_for + pause
        if generation:
            idle = [each.idle for worker, each in signs.items() if worker.generation == generation]
            report(e.Stalled(generation, timeout if idle and min(idle) >= timeout else 0.0))
        elif not worker_group.generation:
            for worker, each in signs.items():
                if worker.is_parked or worker.at_gate or worker.dismissed:
                    each.idle = 0.0
                elif each.idle >= timeout and paused_for > RECOVERY_GRACE:
                    worker.killed_for = f"without progress for {timeout:g} s"
                    await _kill(worker_group, worker)


async def _kill(worker_group: WorkerGroup, worker: Worker) -> None:
    savers = [worker] if worker_group.last_saves.is_sole_holder(worker, worker_group.workers.values()) else []
    async with worker_group.last_saves.order(savers, ends_job=False):
        if worker.alive:
            worker.child.signal_group(signal.SIGKILL)


async def _look(signs: dict[Worker, _Signs], elapsed: float) -> None:
    """One that has never beaten makes progress while it reads, writes or computes, or its stack moves."""
    quiet = []
    for worker, each in signs.items():
        beats = worker.status_file.pulse.beats
        counter = beats or _sum_over(worker, _bytes_moved)
        each.idle += elapsed
        # The storage has its own deadline, and its own message.
        if counter != each.counter or (worker.status and worker.status.waits_for_storage):
            each.counter, each.place, each.idle = counter, None, 0.0
        elif not beats or worker.status_file.has_ended:  # Unloading torch can take seconds, and cannot beat.
            quiet.append(worker)
    for worker, glimpse in (await stacks.glimpse(quiet)).items():
        each, cpu_time = signs[worker], _sum_over(worker, _cpu_time)
        # Waiting for a GPU spins, and so does an endless loop in Python.
        is_computing = cpu_time - each.cpu_time > COMPUTING * elapsed and not (
            glimpse.is_waiting or glimpse.holds_gil
        )
        if each.place is not None and (is_computing or each.place != glimpse.exact):
            each.idle = 0.0
        each.place, each.cpu_time = glimpse.exact, cpu_time


def _sum_over(worker: Worker, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    with log.suppress(psutil.Error):
        process = psutil.Process(worker.child.pid)
        for each in (process, *process.children(recursive=True)):
            with log.suppress(psutil.Error, AttributeError):  # Only Linux counts bytes.
                total += measure(each)
    return total


def _bytes_moved(process: psutil.Process) -> float:
    counters = process.io_counters()
    return counters.read_chars + counters.write_chars


def _cpu_time(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])
