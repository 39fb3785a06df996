"""Rank 0: the scheduler, on an event loop in the background."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from distributed import Security
from distributed.core import Status
from distributed.utils import sync
from tornado.ioloop import IOLoop

from reconvene.console import say
from reconvene.constants import REMINDER
from reconvene.dask import ucx
from reconvene.dask.membership import Membership
from reconvene.dask.scheduler import LOOK_EVERY, Scheduler
from reconvene.dask.settings import Settings
from reconvene.net.addresses import Endpoint

WORTH_SAYING = 10.0
# A later cluster of the same script may get the same port.
_numbers = itertools.count(1)


@contextlib.contextmanager
def leading(post: Membership, settings: Settings, security: Security, loop: IOLoop) -> Iterator[str]:
    """Yields the scheduler's address once all workers are there."""
    leader = _Leader(post, settings, security)
    try:
        address = sync(loop, leader.start)
        post.on_move = lambda: loop.add_callback(leader.listen_where_we_are)
        sync(loop, leader.await_workers)
        yield address
    finally:
        post.on_move = lambda: None
        sync(loop, leader.close)  # The scheduler keeps the deadlines.


class _Leader:
    def __init__(self, post: Membership, settings: Settings, security: Security) -> None:
        self._post = post
        self._settings = settings
        self._security = security
        self._scheduler: Scheduler | None = None
        self._host = post.assignment.address

    async def start(self) -> str:
        options = {"dashboard_address": str(Endpoint(self._host, 0)), "dashboard": False}
        if "dashboard_address" in self._settings.scheduler_options:
            del options["dashboard"]
        ucx.prepare_for(address := self._settings.any_port_on(self._host))
        self._scheduler = scheduler = Scheduler(
            host=address,
            security=self._security,
            **{**options, **self._settings.scheduler_options},
        )
        scheduler.on_closing = lambda: self._post.link.update_status(announcement="")
        await scheduler
        self._announce(scheduler)
        return scheduler.address

    async def listen_where_we_are(self) -> None:
        """A job that began within one host has only a loopback address, until another host joins."""
        scheduler, host = self._scheduler, self._post.assignment.address
        if scheduler and scheduler.status is Status.running and host != self._host:
            self._host = host
            await scheduler.listen(
                self._settings.any_port_on(host),
                allow_offload=False,
                **self._security.get_listen_args("scheduler"),
            )
            self._announce(scheduler)

    async def await_workers(self) -> None:
        scheduler, timeout = self._scheduler, self._settings.timeout
        assert scheduler
        give_up, say_at = scheduler.loop.time() + timeout, scheduler.loop.time() + WORTH_SAYING
        while (here := len(scheduler.running)) < (wanted := self._post.world_size - 1):
            if scheduler.loop.time() > give_up:
                raise TimeoutError(
                    f"only {here} of {wanted} Dask workers came within {timeout:g} s; every rank must call "
                    f"connect(), and be able to reach {scheduler.listeners[-1].contact_address}"
                )
            if scheduler.loop.time() > say_at:
                say_at += REMINDER
                say(f"waiting for Dask workers: {here} of {wanted} are here")
            await asyncio.sleep(LOOK_EVERY)

    async def close(self) -> None:
        if self._scheduler:
            await self._scheduler.close(reason="reconvene-close")

    def _announce(self, scheduler: Scheduler) -> None:
        self._post.link.update_status(
            announcement=f"{next(_numbers)} {scheduler.listeners[-1].contact_address}"
        )
