"""A client that never reconnects, and closes once however many want that."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import distributed
from distributed import Security
from distributed.utils import LoopRunner
from tornado.ioloop import IOLoop

from reconvene import log
from reconvene.dask import ucx
from reconvene.dask.settings import CLOSE_DEADLINE


class Client(distributed.Client):
    """Our scheduler never comes back, so its loss is this client's end."""

    _closing: asyncio.Future[None] | None = None

    async def _start(self, *arguments: Any, **options: Any) -> Any:
        ucx.prepare_for(self._start_arg)
        return await super()._start(*arguments, **options)

    async def _reconnect(self) -> None:
        self.scheduler_comm = None  # Which ends `_handle_report`.

    async def _handle_report(self) -> None:
        await super()._handle_report()
        if self._closing is None:
            for state in list(self.futures.values()):
                state.cancel(reason="scheduler-connection-lost", msg="The scheduler has ended.")
            self._closing = asyncio.ensure_future(super()._close(fast=True))

    async def _close(self, fast: bool = False) -> None:
        self._closing = self._closing or asyncio.ensure_future(super()._close(fast))
        await asyncio.shield(self._closing)
        self.status = "closed"  # `close` writes "closing" from the user's thread, at any moment.


@contextlib.contextmanager
def event_loop() -> Iterator[IOLoop]:
    runner = LoopRunner()
    runner.start()
    try:
        yield runner.loop
    finally:
        runner.stop(CLOSE_DEADLINE)


@contextlib.contextmanager
def connected(address: str, security: Security, loop: IOLoop, **options: Any) -> Iterator[Client]:
    client = Client(address, loop=loop, security=security, **options)
    try:
        yield client
    finally:
        # Also after the user's own `close`, or one that the scheduler's end has begun.
        with log.suppress(TimeoutError):
            client.close(CLOSE_DEADLINE)
