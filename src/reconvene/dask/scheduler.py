"""The scheduler of our clusters."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import distributed
from distributed.core import Status

from reconvene import log
from reconvene.dask import ucx
from reconvene.dask.settings import CLOSE_DEADLINE
from reconvene.text import short_list

DISMISS = "reconvene-dismiss"
POLL = 0.005

dask_logger = logging.getLogger("distributed.scheduler")


class Scheduler(distributed.Scheduler, ucx.StopsListenersLast):
    """A scheduler that dismisses its workers before it closes. Dask finds its settings by this name."""

    def __init__(self, on_closing: Callable[[], None], **options: Any) -> None:
        self._on_closing = on_closing
        self._ending: asyncio.Future[None] | None = None
        super().__init__(**options)

    async def close(self, timeout: float | None = None, reason: str = "unknown") -> None:
        """Closes the workers and then the scheduler, once however many ask."""
        self._ending = self._ending or asyncio.ensure_future(self._end(reason))
        await asyncio.shield(self._ending)

    async def _end(self, reason: str) -> None:
        if self.status is Status.running:
            self._on_closing()
            # Or each worker that leaves would be a loss of data, and an error.
            for client in list(self.clients.values()):
                self.client_releases_keys([task.key for task in client.wants_what], client.client_key)
            await self._dismiss_workers()
        try:
            await asyncio.wait_for(super().close(reason=reason), CLOSE_DEADLINE)
        except TimeoutError as error:
            log.swallowed(error)
            dask_logger.warning("reconvene: the scheduler did not close within %g s", CLOSE_DEADLINE)
        await self.stop_ucx_listeners()

    async def _dismiss_workers(self) -> None:
        """Tells all workers to close, also those that arrive meanwhile, and waits until they have."""
        give_up, dismissed = self.loop.time() + CLOSE_DEADLINE, set[str]()
        while self.workers:
            for address in self.stream_comms.keys() - dismissed:
                dismissed.add(address)
                self.worker_send(address, {"op": DISMISS})
            if self.loop.time() > give_up:
                slow = short_list(sorted(self.workers))
                dask_logger.warning("reconvene: %s did not close within %g s", slow, CLOSE_DEADLINE)
                return
            await asyncio.sleep(POLL)
