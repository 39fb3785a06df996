"""Typed messages over one connection.

A frame is a four-byte big-endian length and that much MessagePack. An empty frame is a goodbye.
After the handshake a frame is sealed with its number, so it cannot be read, changed, repeated or left out.

A channel ends once, for one reason, and stays ended: `closed` turns true first, and from then on
every call raises that reason. Only what the peer sent before it ended can still be received.
"""

import asyncio
import functools
import itertools
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any, cast

import msgspec

from reconvene import log
from reconvene._compat.linux import IS_LINUX
from reconvene.net.addresses import plain
from reconvene.net.errors import (
    Broken,
    ChannelClosed,
    ClosedByPeer,
    ClosedHere,
    EndOfStream,
    FrameTooLarge,
    Malformed,
)
from reconvene.net.sealing import MAC_SIZE, Cipher

MAX_FRAME = 1024 * 1024
MAX_UNSENT = 8 * MAX_FRAME
READ_AHEAD = 64 * 1024
SMALLEST_READ = 4096
# Closing on unread bytes resets the connection and can destroy our last message, so we let the peer close.
LINGER = 2.0
# Seconds. Firewalls forget a connection that is idle for a few minutes.
KEEP_ALIVE = 30

_HEADER = struct.Struct("!I")
_NUMBER = struct.Struct("!Q")


@functools.cache
def _decoder(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(expected)


class Channel(asyncio.BufferedProtocol):
    """One end of a connection. Only one task may read from it at a time, and sending never waits."""

    near: str  # Our address.
    far: str  # The peer's.
    _transport: asyncio.Transport

    def __init__(self, on_connect: Callable[["Channel"], None] | None = None) -> None:
        self._on_connect = on_connect
        self._buffer = bytearray()
        self._incoming = bytearray()
        self._wanted = 0
        self._ending: ChannelClosed | None = None
        self._changed = asyncio.Event()
        self._released = asyncio.Event()
        self._linger: asyncio.TimerHandle | None = None
        self.key: bytes | None = None  # The key that the peer has proved.
        self._sending: Cipher | None = None
        self._receiving: Cipher | None = None
        self._sent, self._received = (map(_NUMBER.pack, itertools.count()) for _ in range(2))

    @property
    def closed(self) -> bool:
        """Tells whether the channel has ended, for any reason."""
        return self._ending is not None

    def seal(self, proved: bytes, *, sending: bytes, receiving: bytes) -> None:
        """Seals all later frames, under one key for each direction. No other channel may have those."""
        self.key, self._sending, self._receiving = proved, Cipher(sending), Cipher(receiving)

    def send(self, message: msgspec.Struct) -> None:
        """Queues a message. Raises FrameTooLarge, which leaves the channel open, or ChannelClosed."""
        payload = msgspec.msgpack.encode(message)
        if len(payload) + MAC_SIZE > MAX_FRAME:
            raise FrameTooLarge(f"a message of {len(payload)} bytes is over the limit of {MAX_FRAME}")
        if self._sending:
            payload = self._sending.seal(next(self._sent), payload)
        self.write(_HEADER.pack(len(payload)) + payload)

    async def receive(self, expected: Any, limit: int = MAX_FRAME) -> Any:
        """Returns the next message, of this type or union. It has no deadline, and cancelling it is safe."""
        (size,) = _HEADER.unpack(await self.peek(_HEADER.size))
        if size == 0:
            raise self._abort_with(ClosedByPeer("it closed the connection"))
        if size > limit:
            raise self._abort_with(Broken(f"it announced a frame of {size} bytes, over the limit of {limit}"))
        frame = (await self.read(_HEADER.size + size))[_HEADER.size :]
        payload = self._receiving.open(next(self._received), frame) if self._receiving else frame
        if payload is None:
            raise self._abort_with(Broken("a message was changed on its way"))
        try:
            return _decoder(expected).decode(payload)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise self._abort_with(Malformed(f"it sent a malformed message: {error}")) from None

    def write(self, data: bytes) -> None:
        """Queues bytes outside any frame. A peer that leaves too many unread breaks the channel."""
        if self._ending or self._transport.is_closing():
            raise self._lost(None)
        if self._transport.get_write_buffer_size() + len(data) > MAX_UNSENT:
            raise self._abort_with(Broken(f"it left {MAX_UNSENT} bytes unread"))
        self._transport.write(data)

    async def peek(self, size: int) -> bytes:
        """Waits for this many bytes, and returns them without consuming them."""
        self._wanted = size
        while len(self._buffer) < size:
            if self._ending:
                raise self._set_ending(self._ending)
            self._transport.resume_reading()
            self._changed.clear()
            await self._changed.wait()
        return bytes(self._buffer[:size])

    async def read(self, size: int) -> bytes:
        """Waits for this many bytes, and consumes them."""
        data = await self.peek(size)
        del self._buffer[:size]
        return data

    async def read_some(self) -> bytes:
        """Waits for at least one byte, and consumes all that have arrived."""
        await self.peek(1)
        return await self.read(len(self._buffer))

    async def start_tls(self, context: ssl.SSLContext, *, server_side: bool) -> None:
        """Switches the connection to TLS, or ends it. No unencrypted byte may still be unread."""
        if self._buffer or self._ending:
            raise self._abort_with(Broken("it did not start TLS"))
        loop = asyncio.get_running_loop()
        try:
            secured = await loop.start_tls(self._transport, self, context, server_side=server_side)
        except BaseException:
            self.abort()
            self._released.set()  # The TLS layer has the connection, and tells us nothing more.
            raise
        if secured is None:
            raise self._abort_with(Broken("it hung up during the TLS handshake"))
        self._transport = secured

    def keep_alive(self) -> None:
        """Has the kernel probe this connection while it is idle, which sends no data."""
        if self._transport.is_closing() or not (connection := self._transport.get_extra_info("socket")):
            return
        with log.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if IS_LINUX:  # Other systems keep their own intervals.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEP_ALIVE)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEP_ALIVE)

    def close(self) -> None:
        """Says goodbye, after all that was sent. What was not received yet is dropped."""
        self._buffer.clear()
        if not self._ending:
            self._set_ending(ClosedHere("we closed the connection"))
            if not self._transport.is_closing():
                self._transport.write(_HEADER.pack(0))
                self._transport.resume_reading()
                with log.suppress(OSError):
                    if self._transport.can_write_eof():
                        self._transport.write_eof()
            self._linger = asyncio.get_running_loop().call_later(LINGER, self._transport.abort)

    def abort(self) -> None:
        """Drops the connection now, with whatever was not sent yet."""
        self._abort_with(ClosedHere("we closed the connection"))

    async def wait_closed(self) -> None:
        """Waits until the socket is released, which is at most LINGER after `close`."""
        await self._released.wait()

    def _abort_with(self, reason: ChannelClosed) -> ChannelClosed:
        self._buffer.clear()
        if not self._released.is_set():
            self._transport.abort()
        return self._set_ending(reason)

    def _lost(self, error: Exception | None, kind: type[Broken] = Broken) -> ChannelClosed:
        if self._goodbye_is_buffered():
            return self._set_ending(ClosedByPeer("it closed the connection"))
        why = getattr(error, "reason", None) or getattr(error, "strerror", None)
        return self._set_ending(kind(f"the connection broke ({why or 'no goodbye'})"))

    def _set_ending(self, reason: ChannelClosed) -> ChannelClosed:
        """Records why the channel has ended, unless it has a reason already, and returns the first one."""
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
        """Takes the new connection from asyncio, and notes the addresses of its ends."""
        self._transport = cast(asyncio.Transport, transport)
        ends = map(transport.get_extra_info, ("sockname", "peername"))
        self.near, self.far = (plain(end[0]) if isinstance(end, tuple) else "?" for end in ends)
        if self._on_connect:
            self._on_connect(self)

    def get_buffer(self, sizehint: int) -> bytearray:
        """Gives asyncio room to read into. Its own 256 KiB would be mapped and unmapped for each message."""
        self._incoming = bytearray(max(self._wanted - len(self._buffer), SMALLEST_READ))
        return self._incoming

    def buffer_updated(self, nbytes: int) -> None:
        """Keeps what asyncio has read, and pauses it while the reader is far behind."""
        data, self._incoming = self._incoming[:nbytes], bytearray()
        if self._ending:
            return
        self._buffer += data
        if len(self._buffer) >= max(READ_AHEAD, self._wanted):
            self._transport.pause_reading()
        self._changed.set()

    def connection_lost(self, error: Exception | None) -> None:
        """Ends the channel once asyncio has released its socket."""
        self._released.set()
        if self._linger:
            self._linger.cancel()
        self._lost(error, Broken if error else EndOfStream)
