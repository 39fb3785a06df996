"""Connects a Dask client to one of our schedulers, and closes it afterwards."""

import contextlib
from collections.abc import Iterator

from distributed import Security
from tornado.ioloop import IOLoop

from reconvene import log
from reconvene._compat.dask import ClosingClient
from reconvene.dask import ucx
from reconvene.dask.settings import CLOSE_DEADLINE


class Client(ClosingClient):
    """A client of one of our schedulers, which never come back. Dask shows the name of this class."""

    def before_start(self, address: str) -> None:
        """Starts UCX if the scheduler uses it."""
        ucx.prepare_for(address)


@contextlib.contextmanager
def connected(address: str, security: Security, loop: IOLoop) -> Iterator[Client]:
    """Yields a client of the scheduler at this address, and closes it afterwards."""
    client = Client(address, loop=loop, security=security)
    try:
        yield client
    finally:
        # Also after the user's own `close`, or one that the scheduler's end has begun.
        with log.suppress(TimeoutError):
            client.close(CLOSE_DEADLINE)
