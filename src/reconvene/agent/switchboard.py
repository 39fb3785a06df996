"""The Unix socket on which workers that call `rc.init` reach their agent."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import sys
from collections.abc import Callable

import msgspec

from reconvene.processes import link
from reconvene.processes.status import Order, Status
from reconvene.wire.addresses import process_behind

HELLO_DEADLINE = 10.0
MAX_MESSAGE = 256 * 1024


class Line:
    """To one worker. Orders wait here until it calls."""

    def __init__(self, address: str) -> None:
        self.key = secrets.token_hex(16)
        self.variable = f"{address}/{self.key}" if address else ""
        self.caller: int | None = None
        """The process that called, which a shell wrapper may have started."""
        self._status: Status | None = None
        self._listener: Callable[[Status], None] = lambda _: None
        self._writer: asyncio.StreamWriter | None = None
        self._held: list[bytes] = []

    def send(self, order: Order, value: object = None) -> None:
        frame = link.frame({order: msgspec.to_builtins(value)})
        if self._writer is None:
            self._held.append(frame)
        elif not self._writer.is_closing():
            self._writer.write(frame)

    def listen(self, listener: Callable[[Status], None]) -> None:
        """A worker can be heard before its parent has told us that it exists."""
        self._listener = listener
        if self._status:
            listener(self._status)

    def hear(self, status: Status) -> None:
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


class Switchboard:
    def __init__(self) -> None:
        # An abstract name leaves no file behind. Only Linux has those, and recovery needs Linux anyway.
        self._address = f"reconvene-{secrets.token_hex(8)}" if sys.platform == "linux" else ""
        self._expected: dict[str, Line] = {}
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        if self._address:
            self._server = await asyncio.start_unix_server(
                self._attend, f"\0{self._address}", backlog=socket.SOMAXCONN
            )

    def close(self) -> None:
        if self._server:
            self._server.close()

    def add(self) -> Line:
        line = Line(self._address)
        self._expected[line.key] = line
        return line

    def remove(self, line: Line) -> None:
        self._expected.pop(line.key, None)
        line.close()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = (EOFError, OSError, ValueError, msgspec.ValidationError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            pid, user = process_behind(writer.get_extra_info("socket"))
            if os.geteuid() not in (0, user):
                return
            async with asyncio.timeout(HELLO_DEADLINE):
                hello = msgspec.convert(await _receive(reader), dict[str, str])
            if line := self._expected.pop(hello.get("key", ""), None):
                line.caller = pid
                line.connect(writer)
                while True:  # For as long as the worker lives.
                    line.hear(msgspec.convert(await _receive(reader), Status))


async def _receive(reader: asyncio.StreamReader) -> object:
    (size,) = link.HEADER.unpack(await reader.readexactly(link.HEADER.size))
    if size > MAX_MESSAGE:
        raise ValueError("too long")
    return json.loads(await reader.readexactly(size))
