"""A scheduler that sees its workers off before it closes, whoever asks it to."""

import asyncio
import logging
from collections.abc import Callable

import distributed
from distributed.core import Status

from reconvene import log
from reconvene.dask import ucx
from reconvene.dask.settings import CLOSE_DEADLINE
from reconvene.text import short_list

DISMISS = "reconvene-dismiss"
LOOK_EVERY = 0.005

logger = logging.getLogger("distributed.scheduler")


class Scheduler(distributed.Scheduler, ucx.StopsListenersLast):
    on_closing: Callable[[], None] = staticmethod(lambda: None)
    _ending: asyncio.Future[None] | None = None

    async def close(self, timeout: float | None = None, reason: str = "unknown") -> None:
        self._ending = self._ending or asyncio.ensure_future(self._end(reason))
        await asyncio.shield(self._ending)

    async def _end(self, reason: str) -> None:
        if self.status is Status.running:
            self.on_closing()
            # Or each worker that leaves would be a loss of data, and an error.
            for client in list(self.clients.values()):
                self.client_releases_keys([task.key for task in client.wants_what], client.client_key)
            await self._dismiss_workers()
        try:
            await asyncio.wait_for(super().close(reason=reason), CLOSE_DEADLINE)
        except TimeoutError as error:
            log.swallowed(error)
            logger.warning("reconvene: the scheduler did not close within %g s", CLOSE_DEADLINE)
        await self.see_last_calls_out()

    async def _dismiss_workers(self) -> None:
        """Also those that arrive meanwhile."""
        give_up, dismissed = self.loop.time() + CLOSE_DEADLINE, set[str]()
        while self.workers:
            for address in self.stream_comms.keys() - dismissed:
                dismissed.add(address)
                self.worker_send(address, {"op": DISMISS})
            if self.loop.time() > give_up:
                slow = short_list(sorted(self.workers))
                logger.warning("reconvene: %s did not close within %g s", slow, CLOSE_DEADLINE)
                return
            await asyncio.sleep(LOOK_EVERY)
