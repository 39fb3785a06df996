"""Kills what would hold a recovery up for ever. A worker that is merely busy is left alone."""

import asyncio
import signal
from collections.abc import Callable, Iterable

import psutil

from reconvene import log
from reconvene.agent.worker import Process, Worker
from reconvene.constants import HEARTBEAT

# A worker that is being freed has this long, even if the job evicts sooner.
FREEING_DEADLINE = 5.0


async def kill_frozen(processes: Callable[[], Iterable[Process]], silence: float) -> None:
    """It counts looks and not seconds, so a pause of the whole machine blames no one."""
    while True:
        await asyncio.sleep(HEARTBEAT)
        for process in processes():
            freeing = isinstance(process, Worker) and process.status is not None and process.status.freeing
            frozen = _is_stopped(process)
            process.suspicions = process.suspicions + 1 if frozen or freeing else 0
            if process.alive and process.suspicions * HEARTBEAT >= (silence if frozen else FREEING_DEADLINE):
                process.killed_for = (
                    f"frozen for {silence:g} s" if frozen else "stuck in a group that had ended"
                )
                process.child.signal_group(signal.SIGKILL)


def _is_stopped(process: Process) -> bool:
    """By a signal. A debugger's stop is another state."""
    pid = process.pid if isinstance(process, Worker) else process.child.pid
    with log.suppress(psutil.Error):
        return process.alive and psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
