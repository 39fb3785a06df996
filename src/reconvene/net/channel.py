"""Typed messages over one connection.

A frame is a four-byte big-endian length and that much MessagePack. An empty frame is a goodbye.

A channel ends once, for one reason, and stays ended: `closed` turns true first, and from then on
every call raises that reason. Only what the peer sent before it ended can still be received.
"""

import asyncio
import functools
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any, cast

import msgspec

from reconvene import log
from reconvene.net.addresses import plain
from reconvene.net.errors import Broken, ChannelClosed, ClosedByPeer, ClosedHere, EndOfStream, FrameTooLarge

MAX_FRAME = 1024 * 1024
MAX_UNSENT = 8 * MAX_FRAME
READ_AHEAD = 64 * 1024
# Closing on unread bytes resets the connection and can destroy our last message, so we let the peer close.
LINGER = 2.0
# Seconds. Firewalls forget a connection that is idle for a few minutes.
KEEP_ALIVE = 30

_HEADER = struct.Struct("!I")


@functools.cache
def _decoder(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(expected)


class Channel(asyncio.Protocol):
    """One reader at a time. Sending never waits."""

    near: str
    far: str
    _transport: asyncio.Transport

    def __init__(self, on_connect: Callable[["Channel"], None] | None = None) -> None:
        self._on_connect = on_connect
        self._buffer = bytearray()
        self._wanted = 0
        self._ending: ChannelClosed | None = None
        self._changed = asyncio.Event()
        self._released = asyncio.Event()
        self._linger: asyncio.TimerHandle | None = None

    @property
    def closed(self) -> bool:
        return self._ending is not None

    def send(self, message: msgspec.Struct) -> None:
        payload = msgspec.msgpack.encode(message)
        if len(payload) > MAX_FRAME:
            raise FrameTooLarge(f"a message of {len(payload)} bytes is over the limit of {MAX_FRAME}")
        self.write(_HEADER.pack(len(payload)) + payload)

    async def receive(self, expected: Any, limit: int = MAX_FRAME) -> Any:
        """The next message, of this type or union. It has no deadline of its own; cancelling is safe."""
        (size,) = _HEADER.unpack(await self.peek(_HEADER.size))
        if size == 0:
            raise self._end(ClosedByPeer("it closed the connection"))
        if size > limit:
            raise self._end(Broken(f"it announced a frame of {size} bytes, over the limit of {limit}"))
        frame = await self.read(_HEADER.size + size)
        try:
            return _decoder(expected).decode(frame[_HEADER.size :])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise self._end(Broken(f"it sent a malformed message: {error}")) from None

    def write(self, data: bytes) -> None:
        if self._ending or self._transport.is_closing():
            raise self._lost(None)
        if self._transport.get_write_buffer_size() + len(data) > MAX_UNSENT:
            raise self._end(Broken(f"it left {MAX_UNSENT} bytes unread"))
        self._transport.write(data)

    async def peek(self, size: int) -> bytes:
        self._wanted = size
        while len(self._buffer) < size:
            if self._ending:
                raise self._settle(self._ending)
            self._transport.resume_reading()
            self._changed.clear()
            await self._changed.wait()
        return bytes(self._buffer[:size])

    async def read(self, size: int) -> bytes:
        data = await self.peek(size)
        del self._buffer[:size]
        return data

    async def read_some(self) -> bytes:
        await self.peek(1)
        return await self.read(len(self._buffer))

    async def start_tls(self, context: ssl.SSLContext, *, server_side: bool) -> None:
        if self._buffer or self._ending:
            raise self._end(Broken("it did not start TLS"))
        loop = asyncio.get_running_loop()
        try:
            secured = await loop.start_tls(self._transport, self, context, server_side=server_side)
        except BaseException:
            self.abort()
            self._released.set()  # The TLS layer has the connection, and tells us nothing more.
            raise
        if secured is None:
            raise self._end(Broken("it hung up during the TLS handshake"))
        self._transport = secured

    def keep_alive(self) -> None:
        """Has the kernel probe this connection while it is idle, which sends no data."""
        with log.suppress(OSError, AttributeError):  # It has ended, or this is not Linux.
            connection = self._transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEP_ALIVE)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEP_ALIVE)

    def close(self) -> None:
        """Say goodbye, after all that was sent. What was not received yet is dropped."""
        self._buffer.clear()
        if not self._ending:
            self._settle(ClosedHere("we closed the connection"))
            if not self._transport.is_closing():
                self._transport.write(_HEADER.pack(0))
                self._transport.resume_reading()
                with log.suppress(OSError):
                    if self._transport.can_write_eof():
                        self._transport.write_eof()
            self._linger = asyncio.get_running_loop().call_later(LINGER, self._transport.abort)

    def abort(self) -> None:
        """Drop the connection now, with whatever was not sent yet."""
        self._end(ClosedHere("we closed the connection"))

    async def wait_closed(self) -> None:
        """Until the socket is released: at most LINGER after `close`."""
        await self._released.wait()

    def _end(self, reason: ChannelClosed) -> ChannelClosed:
        self._buffer.clear()
        if not self._released.is_set():
            self._transport.abort()
        return self._settle(reason)

    def _lost(self, error: Exception | None, kind: type[Broken] = Broken) -> ChannelClosed:
        if self._goodbye_is_buffered():
            return self._settle(ClosedByPeer("it closed the connection"))
        why = getattr(error, "reason", None) or getattr(error, "strerror", None)
        return self._settle(kind(f"the connection broke ({why or 'no goodbye'})"))

    def _settle(self, reason: ChannelClosed) -> ChannelClosed:
        """The first reason stands."""
        self._ending = self._ending or reason
        self._changed.set()
        return self._ending.with_traceback(None)

    def _goodbye_is_buffered(self) -> bool:
        offset = 0
        while offset + _HEADER.size <= len(self._buffer):
            (size,) = _HEADER.unpack_from(self._buffer, offset)
            if size == 0:
                return True
            offset += _HEADER.size + size
        return False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        ends = map(transport.get_extra_info, ("sockname", "peername"))
        self.near, self.far = (plain(end[0]) if isinstance(end, tuple) else "?" for end in ends)
        if self._on_connect:
            self._on_connect(self)

    def data_received(self, data: bytes) -> None:
        if self._ending:
            return
        self._buffer += data
        if len(self._buffer) >= max(READ_AHEAD, self._wanted):
            self._transport.pause_reading()
        self._changed.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._released.set()
        if self._linger:
            self._linger.cancel()
        self._lost(error, Broken if error else EndOfStream)
