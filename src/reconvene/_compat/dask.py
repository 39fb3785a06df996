"""The private methods of Dask that our client, worker and scheduler override, and the insides of ucxx."""

# Dask's methods have no types.
# mypy: allow-untyped-calls

import asyncio
import functools
import importlib
from collections.abc import Callable
from typing import Any

import distributed
from distributed.core import Server

from reconvene._compat import available, require

require(distributed.Client, "_start", "_reconnect", "_handle_report", "_close", feature="reconvene.dask")
require(distributed.Worker, "_register_with_scheduler", feature="reconvene.dask")

_NOISY_CLOSE = "UCX may log an error as a cluster closes"


class ClosingClient(distributed.Client):
    """A client that closes when its scheduler is lost, never reconnects, and closes once however many ask."""

    _closing: asyncio.Future[None] | None = None

    def before_start(self, address: str) -> None:
        """Runs in the event loop before the client connects to the scheduler at this address."""

    async def _start(self, *arguments: Any, **options: Any) -> Any:
        require(self, "_start_arg", feature="reconvene.dask")
        self.before_start(self._start_arg)
        return await super()._start(*arguments, **options)

    async def _reconnect(self) -> None:
        self.scheduler_comm = None  # This ends `_handle_report`.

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


class RegisteringWorker(distributed.Worker):
    """A worker that calls `on_registering` just before its scheduler can list it."""

    def __init__(self, *arguments: Any, on_registering: Callable[[], None], **options: Any) -> None:
        self._on_registering = on_registering
        super().__init__(*arguments, **options)

    async def _register_with_scheduler(self) -> None:
        self._on_registering()
        await super()._register_with_scheduler()


class ListeningServer(Server):
    """A server whose subclass can keep its listeners open as it closes."""

    def keeps_listeners(self) -> bool:
        """Tells whether the listeners are to stay for now."""
        return False

    def _stop_listeners(self) -> None:
        if not self.keeps_listeners():
            super()._stop_listeners()


def start_ucx(connect_timeout: float) -> None:
    """Starts UCX, and lets each handshake run to its end.

    On a busy machine UCX and Dask each drop a connection after some 5 s, and the listener logs an error.
    """
    backend = importlib.import_module("distributed_ucxx.ucxx")
    require(backend, "init_once", feature="protocol='ucx'")
    backend.init_once()
    ucxx: Any = importlib.import_module("ucxx")
    require(ucxx, "create_endpoint", "create_listener", feature="protocol='ucx'")
    available(Server, "_stop_listeners", otherwise=_NOISY_CLOSE)
    connect = ucxx.create_endpoint

    def connect_to_the_end(*arguments: Any, **options: Any) -> asyncio.Future[Any]:
        return asyncio.shield(connect(*arguments, **{"connect_timeout": connect_timeout, **options}))

    ucxx.create_endpoint = connect_to_the_end
    ucxx.create_listener = functools.partial(ucxx.create_listener, connect_timeout=connect_timeout)


def ucx_server(listener: Any) -> Any:
    """Returns the ucxx listener behind one of Dask's, if that is for UCX and has not stopped."""
    if listener.prefix == "ucx://" and available(listener, "ucxx_server", otherwise=_NOISY_CLOSE):
        return listener.ucxx_server
    return None


def drop_ucx_connections(server: Any) -> None:
    """Cancels the connections that a ucxx listener is still accepting, for which it has no public way."""
    if available(server, "_handler_tracker._futures", otherwise="UCX may warn as a cluster closes"):
        for accepting in list(server._handler_tracker._futures):
            accepting.cancel()
