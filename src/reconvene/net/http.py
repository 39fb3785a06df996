"""A small HTTP server for health checks and the dashboard, with limits on callers, sizes and time."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

from reconvene import log
from reconvene.errors import UsageError
from reconvene.net import addresses

MAX_REQUEST = 8192
MAX_CALLERS = 64
DEADLINE = 5.0
REPLY_DEADLINE = 60.0  # A large job's page may go through a slow tunnel.


class Request(NamedTuple):
    """A request's path, its Host header and its query. All are empty if it was malformed."""

    path: str = ""
    host: str = ""
    query: str = ""


class Response(NamedTuple):
    """The answer to a request, after which its connection is closed."""

    body: bytes
    content_type: str = "application/json"
    status: HTTPStatus = HTTPStatus.OK


def listen(host: str | None, port: int, purpose: str) -> socket.socket:
    """Returns a listening socket, or raises a UsageError that says what it was for."""
    try:
        return addresses.listen(host, port)
    except OSError as error:
        where = addresses.Endpoint(host, port) if host else f"port {port}"
        raise UsageError(f"cannot {purpose} on {where}: {error.strerror}") from None


async def serve(listener: socket.socket, respond: Callable[[Request], Awaitable[Response]]) -> None:
    """Answers one request on each connection, whatever its method, until cancelled."""
    callers: dict[asyncio.StreamWriter, None] = {}

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(callers) >= MAX_CALLERS:  # The oldest makes room, so idle callers cannot get a pod killed.
            oldest = next(iter(callers))
            del callers[oldest]
            oldest.transport.abort()
        callers[writer] = None
        try:
            with log.suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
                async with asyncio.timeout(DEADLINE):
                    head = await reader.readuntil(b"\r\n\r\n")
                async with asyncio.timeout(REPLY_DEADLINE):
                    writer.write(await _reply_to(head, respond))
                    writer.close()
                    await writer.wait_closed()
        finally:
            callers.pop(writer, None)
            if not writer.is_closing() or writer.transport.get_write_buffer_size():
                writer.transport.abort()

    server = await asyncio.start_server(handle, sock=listener, limit=MAX_REQUEST)
    with contextlib.closing(server):
        await asyncio.Event().wait()


async def _reply_to(head: bytes, respond: Callable[[Request], Awaitable[Response]]) -> bytes:
    import h11  # Most agents serve no HTTP, and should not wait for this.

    connection, request, wants_body = h11.Connection(h11.SERVER), Request(), True
    connection.receive_data(head)
    with log.suppress(h11.RemoteProtocolError):  # A sloppy health check must not get a pod killed.
        if isinstance(event := connection.next_event(), h11.Request):
            path, _, query = event.target.decode("latin-1").partition("?")
            request = Request(path, dict(event.headers).get(b"host", b"").decode("latin-1"), query)
            wants_body = event.method != b"HEAD"
    body, content_type, status = await respond(request)
    headers = [
        ("Content-Type", content_type),
        ("Content-Length", str(len(body))),
        ("X-Content-Type-Options", "nosniff"),
        ("Referrer-Policy", "no-referrer"),  # The dashboard's address holds a secret.
        ("Cache-Control", "no-store"),
        ("Connection", "close"),
    ]
    reply = connection.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
    return reply + body if wants_body else reply
