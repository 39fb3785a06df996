"""Just enough HTTP for probes and one page, from an agent's own loop and with bounds on all of it."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from reconvene import log
from reconvene.errors import UsageError
from reconvene.net import addresses

MAX_REQUEST = 8192
MAX_CALLERS = 64
DEADLINE = 5.0


class Request(NamedTuple):
    path: str
    host: str


class Response(NamedTuple):
    body: bytes
    kind: str = "application/json"
    status: HTTPStatus = HTTPStatus.OK


def listen(host: str | None, port: int, purpose: str) -> socket.socket:
    try:
        return addresses.listen(host, port)
    except OSError as error:
        where = addresses.Endpoint(host, port) if host else f"port {port}"
        raise UsageError(f"cannot {purpose} on {where}: {error.strerror}") from None


async def serve(listener: socket.socket, respond: Callable[[Request], Response]) -> None:
    """Until cancelled."""
    callers: dict[asyncio.StreamWriter, None] = {}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(callers) >= MAX_CALLERS:  # The oldest makes room, so idle callers cannot get a pod killed.
            del callers[oldest := next(iter(callers))]
            oldest.transport.abort()
        callers[writer] = None
        try:
            with log.suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
                async with asyncio.timeout(DEADLINE):
                    head = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
                    writer.write(_encoded(respond(_parsed(head)), with_body=not head.startswith("HEAD ")))
                    writer.close()
                    await writer.wait_closed()
        finally:
            callers.pop(writer, None)
            if not writer.is_closing() or writer.transport.get_write_buffer_size():
                writer.transport.abort()

    server = await asyncio.start_server(answer, sock=listener, limit=MAX_REQUEST)
    with contextlib.closing(server):
        await asyncio.Event().wait()


def _parsed(head: str) -> Request:
    path, host = re.match(r"\S+ ([^\s?]*)", head), re.search(r"\nhost:[ \t]*(\S*)", head, re.IGNORECASE)
    return Request(path[1] if path else "", host[1] if host else "")


def _encoded(response: Response, *, with_body: bool) -> bytes:
    lines = [
        f"HTTP/1.1 {response.status.value} {response.status.phrase}",
        f"Content-Type: {response.kind}",
        f"Content-Length: {len(response.body)}",
        "X-Content-Type-Options: nosniff",
        "Cache-Control: no-store",
        "Connection: close",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + response.body * with_body
