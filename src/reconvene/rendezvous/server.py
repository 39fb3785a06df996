"""Serves the directory in a process that is no agent, such as `reconvene serve`."""

import asyncio
import signal
import socket
from collections.abc import Callable

from reconvene.constants import MAX_NODES
from reconvene.net.connections import serve
from reconvene.net.credentials import Credentials
from reconvene.rendezvous.directory import SERVICE, DirectoryService


async def attend_all(listener: socket.socket) -> None:
    """Serves a new directory on this socket, until it is cancelled."""
    await serve(listener, SERVICE, Credentials(), DirectoryService().attend, expected=MAX_NODES)


async def serve_directory(listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serves a new directory until SIGTERM or SIGINT."""
    stopped = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stopped.set)
    async with asyncio.TaskGroup() as tasks:
        server = tasks.create_task(attend_all(listener))
        on_ready()
        await stopped.wait()
        server.cancel()
