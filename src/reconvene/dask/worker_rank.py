"""The ranks above 0 of a Dask job, which run a worker for each scheduler that rank 0 announces."""

import asyncio
import functools
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import dask.system
from distributed import Security
from distributed.comm.addressing import get_address_host
from distributed.system import MEMORY_LIMIT

from reconvene import console, log
from reconvene._compat.dask import RegisteringWorker
from reconvene.dask import event_loops, ucx
from reconvene.dask.membership import Membership
from reconvene.dask.scheduler import DISMISS
from reconvene.dask.settings import CLOSE_DEADLINE, ClusterSettings, quietly
from reconvene.net.addresses import Endpoint, is_loopback

# A worker that Dask has closed waits this long to exit, so that a dead scheduler is reported as the cause.
SCHEDULERS_HEAD_START = 1.0


class Worker(RegisteringWorker, ucx.StopsListenersLast):
    """A Dask worker that our scheduler can dismiss. Dask finds its settings by this name."""

    def __init__(self, scheduler: str, **options: Any) -> None:
        self.dismissed: asyncio.Future[None] = asyncio.Future()
        self._beats: set[asyncio.Task[Any] | None] = set()
        self._is_leaving = False
        super().__init__(scheduler, **options)
        self.stream_handlers[DISMISS] = lambda: self.dismissed.set_result(None)

    async def heartbeat(self) -> None:
        """Sends a heartbeat, unless the worker is leaving."""
        if not self._is_leaving:
            self._beats.add(beat := asyncio.current_task())
            try:
                await super().heartbeat()
            finally:
                self._beats.discard(beat)

    async def leave(self) -> None:
        """Closes the worker between two heartbeats, as Dask logs an error in the middle of one."""
        self._is_leaving = True
        with log.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_DEADLINE / 2):
                if beats := set(filter(None, self._beats)):
                    await asyncio.wait(beats)
                await self.close(executor_wait=False, reason="reconvene-close")
        await self.stop_ucx_listeners()


def serve(membership: Membership, settings: ClusterSettings, security: Security) -> int:
    """Works until the job ends, and returns the exit status. With a task left running, it exits at once."""
    with quietly():
        rank = _WorkerRank(membership, settings, security)
        status = event_loops.run(rank.run())
    if rank.has_left_tasks:
        exit_now(status)
    return status


def exit_now(status: int) -> NoReturn:
    """Exits at once, where Python would wait for the threads of tasks."""
    console.flush()
    os._exit(status)


class _WorkerRank:
    """Follows the job's announcements, with one Dask worker at a time."""

    def __init__(self, membership: Membership, settings: ClusterSettings, security: Security) -> None:
        self._membership = membership
        self._agent = membership.agent
        self._settings = settings
        self._security = security
        self._changed = asyncio.Event()
        self._served = ""
        self.has_left_tasks = False

    async def run(self) -> int:
        """Serves one scheduler after another, and returns the status to exit with."""
        threading.Thread(target=self._relay_changes, args=[asyncio.get_running_loop()], daemon=True).start()
        timeout = self._settings.timeout
        if not await self._until(self._has_new_scheduler, timeout):
            raise TimeoutError(f"rank 0 did not call connect() within {timeout:g} s")
        # Between clusters there is no deadline: rank 0 does as it likes, and the job ends with it.
        while await self._until(self._has_new_scheduler) and not self._is_over:
            self._served = self._agent.announcement
            if self._served and not await self._work(self._served):
                await self._until(lambda: False, SCHEDULERS_HEAD_START)
                break
        return self._agent.exit_status or 0

    @property
    def _is_over(self) -> bool:
        return self._agent.exit_status is not None

    def _has_new_scheduler(self) -> bool:
        """Tells whether a new scheduler is announced, other than on another host's loopback address."""
        if (announcement := self._agent.announcement) in ("", self._served):
            return False
        host = get_address_host(announcement.split()[1])
        return is_loopback(self._membership.assignment.address) or not is_loopback(host)

    async def _work(self, announcement: str) -> bool:
        """Serves one scheduler. Returns False if Dask closed the worker, which calls for a new process."""
        host = self._membership.assignment.address
        ucx.prepare_for(scheduler := announcement.split()[1])
        # The scheduler lists a worker before it has started, and from then on its death costs no restart.
        on_registering = functools.partial(self._agent.update_status, progressed=True)
        worker = Worker(
            scheduler, on_registering=on_registering, security=self._security, **self._options(host)
        )
        starting = asyncio.ensure_future(worker)
        starting.add_done_callback(lambda _: self._changed.set())
        await self._until(lambda: starting.done() or self._agent.announcement != announcement)
        if not starting.done():  # Its scheduler has gone before it could register.
            starting.cancel()
            await asyncio.wait([starting])
            await worker.leave()
            self._served = ""
            return True
        self._agent.update_status(progressed=not starting.exception())
        starting.result()
        finished, dismissed = ends = [asyncio.ensure_future(worker.finished()), worker.dismissed]
        for end in ends:
            end.add_done_callback(lambda _: self._changed.set())
        await self._until(
            lambda: finished.done() or dismissed.done() or self._membership.assignment.address != host
        )
        was_closed = finished.done()
        self.has_left_tasks |= bool(worker.active_threads)
        await worker.leave()
        if not dismissed.done():  # Our address has changed, and maybe the scheduler's has already.
            self._served = ""
        return not was_closed

    def _options(self, host: str) -> dict[str, Any]:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return {
            "name": f"{socket.gethostname()}-{os.getpid()}",
            "nthreads": max(dask.system.CPU_COUNT // neighbours, 1),
            "memory_limit": MEMORY_LIMIT // neighbours,
            "dashboard_address": str(Endpoint(host, 0)),
            "death_timeout": self._settings.timeout,
            **self._settings.worker_options,
            "host": self._settings.any_port_on(host),
        }

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Waits until the condition holds or the job is over. Returns False after the timeout."""
        with log.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (self._is_over or condition()):
                    self._changed.clear()
                    await self._changed.wait()
            return True
        return False

    def _relay_changes(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._membership.changed, log.suppress(RuntimeError):  # The loop has closed.
            while True:
                loop.call_soon_threadsafe(self._changed.set)
                self._membership.changed.wait()
