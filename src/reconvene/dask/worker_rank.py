"""Every other rank: a Dask worker for each scheduler that rank 0 announces, until the job ends."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import dask.system
import distributed
from distributed import Security
from distributed.comm.addressing import get_address_host
from distributed.compatibility import asyncio_run
from distributed.config import get_loop_factory
from distributed.system import MEMORY_LIMIT

from reconvene import console, log
from reconvene.dask import ucx
from reconvene.dask.membership import Membership
from reconvene.dask.scheduler import DISMISS
from reconvene.dask.settings import CLOSE_DEADLINE, Settings, quietly
from reconvene.net.addresses import Endpoint, is_loopback

# If the scheduler has died, that should be the job's news, and not our exit.
SCHEDULERS_HEAD_START = 1.0


class Worker(distributed.Worker, ucx.StopsListenersLast):
    """Dask logs an error if a worker closes in the middle of a heartbeat."""

    on_registering: Callable[[], None] = staticmethod(lambda: None)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.dismissed: asyncio.Future[None] = asyncio.Future()
        self._beats: set[asyncio.Task[Any] | None] = set()
        self._is_leaving = False
        super().__init__(*arguments, **options)
        self.stream_handlers[DISMISS] = lambda: self.dismissed.set_result(None)

    async def _register_with_scheduler(self) -> None:
        self.on_registering()
        await super()._register_with_scheduler()

    async def heartbeat(self) -> None:
        if not self._is_leaving:
            self._beats.add(beat := asyncio.current_task())
            try:
                await super().heartbeat()
            finally:
                self._beats.discard(beat)

    async def leave(self) -> None:
        self._is_leaving = True
        with log.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_DEADLINE / 2):
                if beats := set(filter(None, self._beats)):
                    await asyncio.wait(beats)
                await self.close(executor_wait=False, reason="reconvene-close")
        await self.see_last_calls_out()


def serve(post: Membership, settings: Settings, security: Security) -> int:
    """The status to exit with. It exits at once if a task still runs, which Python would wait for."""
    with quietly():
        servant = _Servant(post, settings, security)
        status: int = asyncio_run(servant.run(), loop_factory=get_loop_factory())
    if servant.has_left_tasks:
        exit_now(status)
    return status


def exit_now(status: int) -> NoReturn:
    console.flush()
    os._exit(status)


class _Servant:
    def __init__(self, post: Membership, settings: Settings, security: Security) -> None:
        self._post = post
        self._link = post.link
        self._settings = settings
        self._security = security
        self._news = asyncio.Event()
        self._served = ""
        self.has_left_tasks = False

    async def run(self) -> int:
        threading.Thread(target=self._relay_news, args=[asyncio.get_running_loop()], daemon=True).start()
        timeout = self._settings.timeout
        if not await self._until(self._has_new_scheduler, timeout):
            raise TimeoutError(f"rank 0 did not call connect() within {timeout:g} s")
        # Between clusters there is no deadline: rank 0 does as it likes, and the job ends with it.
        while await self._until(self._has_new_scheduler) and not self._is_over:
            self._served = self._link.announcement
            if self._served and not await self._work(self._served):
                await self._until(lambda: False, SCHEDULERS_HEAD_START)
                break
        return self._link.exit_status or 0

    @property
    def _is_over(self) -> bool:
        return self._link.exit_status is not None

    def _has_new_scheduler(self) -> bool:
        """One on another host's loopback will move, now that this host has joined."""
        if (announcement := self._link.announcement) in ("", self._served):
            return False
        return is_loopback(self._post.assignment.address) or not is_loopback(
            get_address_host(announcement.split()[1])
        )

    async def _work(self, announcement: str) -> bool:
        """False if Dask itself closed the worker, as for `client.restart`. Then a new process is wanted."""
        host = self._post.assignment.address
        ucx.prepare_for(scheduler := announcement.split()[1])
        worker = Worker(scheduler, security=self._security, **self._options(host))
        # Not once it has started: the scheduler lists it before that, and from then on its death is free.
        worker.on_registering = lambda: self._link.update_status(progressed=True)
        starting = asyncio.ensure_future(worker)
        starting.add_done_callback(lambda _: self._news.set())
        await self._until(lambda: starting.done() or self._link.announcement != announcement)
        if not starting.done():  # Its scheduler has gone before it could register.
            starting.cancel()
            await asyncio.wait([starting])
            await worker.leave()
            self._served = ""
            return True
        self._link.update_status(progressed=not starting.exception())
        starting.result()
        finished, dismissed = ends = [asyncio.ensure_future(worker.finished()), worker.dismissed]
        for end in ends:
            end.add_done_callback(lambda _: self._news.set())
        await self._until(
            lambda: finished.done() or dismissed.done() or self._post.assignment.address != host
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
        """Or until the job is over. False after the timeout."""
        with log.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (self._is_over or condition()):
                    self._news.clear()
                    await self._news.wait()
            return True
        return False

    def _relay_news(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._post.changed, log.suppress(RuntimeError):  # The loop has closed.
            while True:
                loop.call_soon_threadsafe(self._news.set)
                self._post.changed.wait()
