"""The tasks that keep looking at this node's workers: for frozen ones, for a hang, and for their profiles.

They measure time by counting their own looks, so that a pause of the whole machine blames no worker.
"""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import psutil

from reconvene import log
from reconvene.agent import stacks
from reconvene.agent.worker import Process, Worker
from reconvene.agent.worker_group import WorkerGroup
from reconvene.constants import HEARTBEAT, PROFILE_WINDOW
from reconvene.membership import events as e

# A worker has this long to get out of a group that has ended, even if the job evicts nodes sooner.
FREEING_DEADLINE = 5.0
LOOKS_PER_HANG_TIMEOUT = 20
SHORTEST_PAUSE = 0.25
# How long a worker that waited in the hung generation has to come free, before it can be killed for that.
RECOVERY_GRACE = 2.0
# The share of one core above which a worker computes. Threads that only poll use less.
COMPUTING = 0.1


async def report_profiles(group: WorkerGroup, report: Callable[[e.Report], None]) -> None:
    """Reports where the workers spend their time, and keeps the count of out-of-memory kills current."""
    while True:
        for _ in range(round(PROFILE_WINDOW / HEARTBEAT)):
            await asyncio.sleep(HEARTBEAT)
            group.memory_kills.look()
        if group.generation:
            working = (worker for worker in group.workers.values() if worker.generation == group.generation)
            profiles = {worker.rank: profile for worker in working if (profile := worker.status_file.profile)}
            report(e.Profiled(group.generation, profiles))


async def kill_stuck(processes: Callable[[], Iterable[Process]], frozen_timeout: float) -> None:
    """Kills the processes that would hold a recovery up for ever. One that is merely busy is left alone."""
    looks = Counter[Process]()
    while True:
        await asyncio.sleep(HEARTBEAT)
        earlier, looks = looks, Counter()
        for process in processes():
            if _is_frozen(process):
                deadline, why = frozen_timeout, f"frozen for {frozen_timeout:g} s"
            elif isinstance(process, Worker) and process.status and process.status.is_aborting:
                deadline, why = FREEING_DEADLINE, "stuck in a group that had ended"
            else:
                continue
            looks[process] = earlier[process] + 1
            if process.alive and looks[process] * HEARTBEAT >= deadline:
                process.killed_for = why
                process.child.signal_group(signal.SIGKILL)


def _is_frozen(process: Process) -> bool:
    """Tells whether a signal has stopped it. A debugger's stop is another state."""
    with log.suppress(psutil.Error):
        return process.alive and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    return False


@dataclass
class _SignsOfLife:
    """What the last look at a worker found, and for how many seconds that has not changed."""

    counter: object = None
    stack: object = None
    cpu_time: float = 0.0
    idle: float = 0.0


async def watch_for_hangs(group: WorkerGroup, timeout: float, report: Callable[[e.Report], None]) -> None:
    """Carries out --hang-timeout. In a generation the coordinator judges, and between two this does."""
    pause, paused_for = max(timeout / LOOKS_PER_HANG_TIMEOUT, SHORTEST_PAUSE), 0.0
    known: dict[tuple[Worker, int], _SignsOfLife] = {}
    while True:
        await asyncio.sleep(pause)
        generation = group.generation
        living = [(worker, worker.generation) for worker in group.workers.values() if worker.alive]
        known = {key: known.get(key) or _SignsOfLife() for key in living}
        signs = {worker: each for (worker, _), each in known.items()}
        await _look(signs, pause)
        paused_for = 0.0 if generation else paused_for + pause
        if generation:
            idle = [each.idle for worker, each in signs.items() if worker.generation == generation]
            report(e.Stalled(generation, timeout if idle and min(idle) >= timeout else 0.0))
        elif not group.generation:
            for worker, each in signs.items():
                if worker.waits_for_orders or worker.is_initializing or worker.is_dismissed:
                    each.idle = 0.0
                elif each.idle >= timeout and paused_for > RECOVERY_GRACE:
                    worker.killed_for = f"without progress for {timeout:g} s"
                    if worker.alive:
                        worker.child.signal_group(signal.SIGKILL)


async def _look(signs: dict[Worker, _SignsOfLife], elapsed: float) -> None:
    """Updates the signs. Without heartbeats, progress is reading, writing, computing or a moving stack."""
    quiet = []
    for worker, each in signs.items():
        beats = worker.status_file.heartbeats.beats
        counter = beats or _sum_over(worker, _bytes_moved)
        each.idle += elapsed
        # The storage has its own deadline, and its own message.
        if counter != each.counter or (worker.status and worker.status.waits_for_storage):
            each.counter, each.stack, each.idle = counter, None, 0.0
        elif not beats or worker.status_file.has_ended:  # Unloading torch can take seconds, and cannot beat.
            quiet.append(worker)
    for worker, dump in (await stacks.dump(quiet)).items():
        each, cpu_time = signs[worker], _sum_over(worker, _cpu_time)
        # Waiting for a GPU spins, and so does an endless loop in Python.
        may_be_spinning = dump.is_waiting or dump.holds_gil
        is_computing = cpu_time - each.cpu_time > COMPUTING * elapsed and not may_be_spinning
        if each.stack is not None and (is_computing or each.stack != dump.frames):
            each.idle = 0.0
        each.stack, each.cpu_time = dump.frames, cpu_time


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
