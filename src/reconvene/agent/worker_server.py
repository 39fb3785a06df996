"""The Unix socket on which workers that call `rc.init` reach their agent."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Callable

from reconvene import log
from reconvene._compat.linux import IS_LINUX
from reconvene.ipc import framing
from reconvene.ipc.worker_protocol import Identify, ToWorker, Welcome, WorkerStatus
from reconvene.net.addresses import process_behind

HELLO_DEADLINE = 10.0
MAX_MESSAGE = 256 * 1024


class WorkerConnection:
    """To one worker. Orders wait here until it calls."""

    def __init__(self, address: str) -> None:
        self.key = secrets.token_hex(16)
        self.variable = f"{address}/{self.key}" if address else ""
        self.caller: int | None = None
        """The process that called, which a shell wrapper may have started."""
        self._status: WorkerStatus | None = None
        self._listener: Callable[[WorkerStatus], None] = lambda _: None
        self._writer: asyncio.StreamWriter | None = None
        self._held: list[bytes] = []

    def send(self, message: Welcome | ToWorker) -> None:
        frame = framing.frame(message)
        if self._writer is None:
            self._held.append(frame)
        elif not self._writer.is_closing():
            self._writer.write(frame)

    def listen(self, listener: Callable[[WorkerStatus], None]) -> None:
        """A worker can be heard before its parent has told us that it exists."""
        self._listener = listener
        if self._status:
            listener(self._status)

    def hear(self, status: WorkerStatus) -> None:
        self._status = status
        self._listener(status)

    def connect(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        writer.write(b"".join(self._held))

    def close(self) -> None:
        """The worker's own children may hold the other end open."""
        self._listener = lambda _: None
        if self._writer:
            self._writer.transport.abort()


class WorkerServer:
    def __init__(self) -> None:
        # An abstract name leaves no file behind. Only Linux has those, and recovery needs Linux anyway.
        self._address = f"reconvene-{secrets.token_hex(8)}" if IS_LINUX else ""
        self._expected: dict[str, WorkerConnection] = {}
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        if self._address:
            self._server = await asyncio.start_unix_server(
                self._attend, f"\0{self._address}", backlog=socket.SOMAXCONN
            )

    def close(self) -> None:
        if self._server:
            self._server.close()

    def add(self) -> WorkerConnection:
        line = WorkerConnection(self._address)
        self._expected[line.key] = line
        return line

    def remove(self, line: WorkerConnection) -> None:
        self._expected.pop(line.key, None)
        line.close()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = (EOFError, OSError, ValueError, asyncio.CancelledError)
        with contextlib.closing(writer), log.suppress(*ended):
            pid, user = process_behind(writer.get_extra_info("socket"))
            if os.geteuid() not in (0, user):
                return
            async with asyncio.timeout(HELLO_DEADLINE):
                hello = framing.decode(await _receive(reader), Identify)
            if line := self._expected.pop(hello.key, None):
                line.caller = pid
                line.connect(writer)
                while True:  # For as long as the worker lives.
                    line.hear(framing.decode(await _receive(reader), WorkerStatus))


async def _receive(reader: asyncio.StreamReader) -> bytes:
    (size,) = framing.HEADER.unpack(await reader.readexactly(framing.HEADER.size))
    if size > MAX_MESSAGE:
        raise ValueError("too long")
    return await reader.readexactly(size)
