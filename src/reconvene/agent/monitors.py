"""The tasks that keep looking at this node's workers: for frozen ones, and for their profiles.

They measure time by counting their own looks, so that a pause of the whole machine blames no worker.
"""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable, Iterable

import psutil

from reconvene import log
from reconvene.agent.worker import Process, Worker
from reconvene.agent.worker_group import WorkerGroup
from reconvene.constants import HEARTBEAT, PROFILE_WINDOW
from reconvene.membership import events as e

# A worker has this long to get out of a group that has ended, even if the job evicts nodes sooner.
FREEING_DEADLINE = 5.0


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
