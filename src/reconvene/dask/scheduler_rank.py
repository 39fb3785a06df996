"""Rank 0 of a Dask job, which runs the scheduler on an event loop in the background."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

import dask
from distributed import Security
from distributed.core import Status
from distributed.utils import sync
from tornado.ioloop import IOLoop

from reconvene.console import say
from reconvene.constants import REMINDER
from reconvene.dask import ucx
from reconvene.dask.membership import Membership
from reconvene.dask.scheduler import POLL, Scheduler
from reconvene.dask.settings import ClusterSettings
from reconvene.net.addresses import Endpoint

# After waiting this long for the workers, rank 0 says so.
FIRST_REMINDER = 10.0
# Dask's other pages show logs and stacks to anyone, and it serves them even without its dashboard.
ROUTES = "distributed.scheduler.http.routes"
NUMBERS_ONLY = ("distributed.http.scheduler.prometheus", "distributed.http.health")
# Announcements are numbered, as a later cluster of the same script may get the same port.
_numbers = itertools.count(1)


@contextlib.contextmanager
def scheduling(
    membership: Membership, settings: ClusterSettings, security: Security, loop: IOLoop
) -> Iterator[str]:
    """Runs a scheduler for as long as the block lasts, and yields its address once all workers are there."""
    rank = _SchedulerRank(membership, settings, security)
    try:
        address = sync(loop, rank.start)
        with membership.on_each_assignment(lambda: loop.add_callback(rank.listen_on_new_address)):
            sync(loop, rank.await_workers)
            yield address
    finally:
        sync(loop, rank.close)  # The scheduler keeps the deadlines.


class _SchedulerRank:
    """Runs the scheduler, and announces its address to the other ranks."""

    def __init__(self, membership: Membership, settings: ClusterSettings, security: Security) -> None:
        self._membership = membership
        self._settings = settings
        self._security = security
        self._scheduler: Scheduler | None = None
        self._host = membership.assignment.address

    async def start(self) -> str:
        """Starts the scheduler, and returns its address."""
        options = {"dashboard_address": str(Endpoint(self._host, 0)), "dashboard": False}
        if "dashboard_address" in self._settings.scheduler_options:
            del options["dashboard"]
        ucx.prepare_for(address := self._settings.any_port_on(self._host))
        options |= self._settings.scheduler_options
        with dask.config.set({} if options.get("dashboard", True) else {ROUTES: list(NUMBERS_ONLY)}):
            self._scheduler = scheduler = Scheduler(
                on_closing=lambda: self._membership.agent.update_status(announcement=""),
                host=address,
                security=self._security,
                **options,
            )
        await scheduler
        self._announce(scheduler)
        return scheduler.address

    async def listen_on_new_address(self) -> None:
        """Follows a change of this rank's address, as from loopback when a second host joins."""
        scheduler, host = self._scheduler, self._membership.assignment.address
        if scheduler and scheduler.status is Status.running and host != self._host:
            self._host = host
            await scheduler.listen(
                self._settings.any_port_on(host),
                allow_offload=False,
                **self._security.get_listen_args("scheduler"),
            )
            self._announce(scheduler)

    async def await_workers(self) -> None:
        """Waits until every other rank's worker is there. Raises TimeoutError."""
        scheduler, timeout = self._scheduler, self._settings.timeout
        assert scheduler
        give_up, say_at = scheduler.loop.time() + timeout, scheduler.loop.time() + FIRST_REMINDER
        while (here := len(scheduler.running)) < (wanted := self._membership.world_size - 1):
            if scheduler.loop.time() > give_up:
                raise TimeoutError(
                    f"only {here} of {wanted} Dask workers came within {timeout:g} s; every rank must call "
                    f"connect(), and be able to reach {scheduler.listeners[-1].contact_address}"
                )
            if scheduler.loop.time() > say_at:
                say_at += REMINDER
                say(f"waiting for Dask workers: {here} of {wanted} are here")
            await asyncio.sleep(POLL)

    async def close(self) -> None:
        """Closes the scheduler, if it was made."""
        if self._scheduler:
            await self._scheduler.close(reason="reconvene-close")

    def _announce(self, scheduler: Scheduler) -> None:
        announcement = f"{next(_numbers)} {scheduler.listeners[-1].contact_address}"
        self._membership.agent.update_status(announcement=announcement)
