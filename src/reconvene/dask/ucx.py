"""Starting UCX, also on a host with no GPU, and stopping its listeners."""

import asyncio
import ctypes
import functools
import importlib
import logging
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed.core import Server

from reconvene import log

_POOL_SIZES = ("distributed-ucxx.rmm.pool-size", "distributed.rmm.pool-size")
LAST_CALLS = 3.0
LOOK_EVERY = 0.005

logger = logging.getLogger("distributed.comm")


def prepare_for(address: str) -> None:
    """In the event loop, before anything listens there or calls it."""
    if address.startswith("ucx://"):
        _start()


@functools.cache
def _start() -> None:
    """It can take seconds, which Dask would count against its first connection, and then drop that."""
    # A job has one environment, and a pool size in it must not fail the ranks that have no GPU.
    if drops_pool := any(dask.config.get(key, None) for key in _POOL_SIZES) and not _has_gpu():
        logger.warning("reconvene: there is no GPU here, so this process gets no RMM pool")
    with dask.config.set(dict.fromkeys(_POOL_SIZES if drops_pool else ())):
        importlib.import_module("distributed_ucxx.ucxx").init_once()
    _finish_handshakes(importlib.import_module("ucxx"))


def _finish_handshakes(ucxx: Any) -> None:
    """On a busy machine UCX and Dask each drop a call after some 5 s, and the listener logs an error."""
    call = ucxx.create_endpoint
    patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))

    def call_to_the_end(*arguments: Any, **options: Any) -> asyncio.Future[Any]:
        return asyncio.shield(call(*arguments, **{"connect_timeout": patience, **options}))

    ucxx.create_endpoint = call_to_the_end
    ucxx.create_listener = functools.partial(ucxx.create_listener, connect_timeout=patience)


class StopsListenersLast(Server):
    """UCX logs an error if a listener stops while it takes a call. A closed server hangs up on that."""

    def _stop_listeners(self) -> None:
        if not any(map(_is_in_a_call, self.listeners)):
            super()._stop_listeners()

    async def see_last_calls_out(self) -> None:
        """After `close`. A caller that fell silent would hold its call for the whole connect timeout."""
        await self._calls_ended()
        for listener in filter(_is_in_a_call, self.listeners):
            _drop_calls(listener)
        await self._calls_ended()
        for listener in self.listeners:
            if getattr(listener, "ucxx_server", None):
                listener.stop()

    async def _calls_ended(self) -> None:
        with log.suppress(TimeoutError):
            async with asyncio.timeout(LAST_CALLS):
                while any(map(_is_in_a_call, self.listeners)):
                    await asyncio.sleep(LOOK_EVERY)


def _drop_calls(listener: Any) -> None:
    """UCX has no public way. In a release without this one, it only warns."""
    with log.suppress(AttributeError):
        for call in list(listener.ucxx_server._handler_tracker._futures):
            call.cancel()


def _is_in_a_call(listener: object) -> bool:
    return bool(getattr(getattr(listener, "ucxx_server", None), "active_clients", 0))


def _has_gpu() -> bool:
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError as error:
        log.swallowed(error)
        return False
    return not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0
