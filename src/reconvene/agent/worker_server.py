"""The Unix socket on which workers that call `rc.init` reach their agent."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Callable

from reconvene import log
from reconvene._compat.linux import IS_LINUX, process_behind
from reconvene.ipc import framing
from reconvene.ipc.worker_protocol import Identify, ToWorker, Welcome, WorkerStatus

HELLO_DEADLINE = 10.0
MAX_MESSAGE = 256 * 1024


class WorkerConnection:
    """The agent's connection to one worker. Messages wait here until the worker connects."""

    def __init__(self, address: str) -> None:
        self.key = secrets.token_hex(16)
        self.variable = f"{address}/{self.key}" if address else ""
        self.pid: int | None = None
        """The id of the process that has connected."""
        self._status: WorkerStatus | None = None
        self._listener: Callable[[WorkerStatus], None] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._held: list[bytes] = []

    def send(self, message: Welcome | ToWorker) -> None:
        """Sends a message, or holds it for a worker that has yet to connect."""
        frame = framing.frame(message)
        if self._writer is None:
            self._held.append(frame)
        elif not self._writer.is_closing():
            self._writer.write(frame)

    def listen(self, listener: Callable[[WorkerStatus], None]) -> None:
        """Passes each status on, first any that came before the worker's parent told us of the worker."""
        self._listener = listener
        if self._status:
            listener(self._status)

    def receive(self, status: WorkerStatus) -> None:
        """Takes a status from the worker."""
        self._status = status
        if self._listener:
            self._listener(status)

    def connect(self, writer: asyncio.StreamWriter) -> None:
        """Takes the worker's stream, and sends it what was held."""
        self._writer = writer
        writer.write(b"".join(self._held))

    def close(self) -> None:
        """Hangs up, which the worker's exit does not if its own children hold the other end open."""
        self._listener = None
        if self._writer:
            self._writer.transport.abort()


class WorkerServer:
    """Accepts workers' connections, each of which proves with a key which worker it is."""

    def __init__(self) -> None:
        # An abstract name leaves no file behind. Only Linux has those, and recovery needs Linux anyway.
        self._address = f"reconvene-{secrets.token_hex(8)}" if IS_LINUX else ""
        self._expected: dict[str, WorkerConnection] = {}
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        """Listens on the abstract Unix socket, which exists only on Linux."""
        if self._address:
            self._server = await asyncio.start_unix_server(
                self._serve, f"\0{self._address}", backlog=socket.SOMAXCONN
            )

    def close(self) -> None:
        """Accepts no more workers. Those that are connected stay so."""
        if self._server:
            self._server.close()

    def add(self) -> WorkerConnection:
        """Returns the connection for a worker that is about to start."""
        connection = WorkerConnection(self._address)
        self._expected[connection.key] = connection
        return connection

    def remove(self, connection: WorkerConnection) -> None:
        """Closes a worker's connection, and no longer accepts its key."""
        self._expected.pop(connection.key, None)
        connection.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = (EOFError, OSError, ValueError, asyncio.CancelledError)
        with contextlib.closing(writer), log.suppress(*ended):
            pid, user = process_behind(writer.get_extra_info("socket"))
            if os.geteuid() not in (0, user):
                return
            async with asyncio.timeout(HELLO_DEADLINE):
                hello = framing.decode(await receive_frame(reader), Identify)
            if connection := self._expected.pop(hello.key, None):
                connection.pid = pid
                connection.connect(writer)
                while True:  # For as long as the worker lives.
                    connection.receive(framing.decode(await receive_frame(reader), WorkerStatus))


async def receive_frame(reader: asyncio.StreamReader) -> bytes:
    """Returns the body of the next message. Raises ValueError if it is too long."""
    (size,) = framing.HEADER.unpack(await reader.readexactly(framing.HEADER.size))
    if size > MAX_MESSAGE:
        raise ValueError("too long")
    return await reader.readexactly(size)
