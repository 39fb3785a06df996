"""Starts UCX, also on a host with no GPU, and stops its listeners."""

import asyncio
import ctypes
import functools
import logging

import dask
from dask.utils import parse_timedelta

from reconvene import log
from reconvene._compat.dask import ListeningServer, drop_ucx_connections, start_ucx, ucx_server

_POOL_SIZES = ("distributed-ucxx.rmm.pool-size", "distributed.rmm.pool-size")
ACCEPT_DEADLINE = 3.0
POLL = 0.005

dask_logger = logging.getLogger("distributed.comm")


def prepare_for(address: str) -> None:
    """Starts UCX if the address needs it. Call it in the event loop, before the address is used."""
    if address.startswith("ucx://"):
        _start()


@functools.cache
def _start() -> None:
    """Starts UCX. Dask would count those seconds against its first connection, and then drop that."""
    # A job has one environment, and a pool size in it must not fail the ranks that have no GPU.
    overrides = {}
    if any(dask.config.get(key, None) for key in _POOL_SIZES) and not _has_gpu():
        dask_logger.warning("reconvene: there is no GPU here, so this process gets no RMM pool")
        overrides = dict.fromkeys(_POOL_SIZES)
    with dask.config.set(overrides):
        start_ucx(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


class StopsListenersLast(ListeningServer):
    """A server that lets UCX finish accepting a connection, as UCX logs an error if stopped during that."""

    def keeps_listeners(self) -> bool:
        """Tells whether a connection is being accepted. A closed server hangs up on it afterwards."""
        return any(map(_is_accepting, self.listeners))

    async def stop_ucx_listeners(self) -> None:
        """Stops the listeners that `close` has kept. A silent peer is not given its whole connect timeout."""
        await self._until_accepted()
        for listener in filter(_is_accepting, self.listeners):
            drop_ucx_connections(ucx_server(listener))
        await self._until_accepted()
        for listener in filter(ucx_server, self.listeners):
            listener.stop()

    async def _until_accepted(self) -> None:
        with log.suppress(TimeoutError):
            async with asyncio.timeout(ACCEPT_DEADLINE):
                while self.keeps_listeners():
                    await asyncio.sleep(POLL)


def _is_accepting(listener: object) -> bool:
    return bool((server := ucx_server(listener)) and server.active_clients)


def _has_gpu() -> bool:
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError as error:
        log.swallowed(error)
        return False
    return not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0
