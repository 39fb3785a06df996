"""Dials and accepts connections between agents, each of which starts with the handshake."""

import asyncio
import os
import resource
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct

from reconvene import log
from reconvene.net.channel import Channel
from reconvene.net.credentials import Credentials
from reconvene.net.errors import ChannelClosed, Refused, Rejected, Unreachable
from reconvene.net.handshake import DEADLINE, MAGIC, shake_hands

logger = log.get_logger(__name__)

CONNECT_DEADLINE = 0.9
MAX_HANDSHAKES = 512
ENOUGH_DESCRIPTORS = 65_536

Handler = Callable[[Channel], Awaitable[None]]


def allow_many_connections() -> None:
    """Raises the soft limit on descriptors, as the usual 1,024 are too few for a large job's coordinator."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = ENOUGH_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, ENOUGH_DESCRIPTORS)
    if 0 <= soft < wanted:
        with log.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def connect(hosts: Sequence[str], port: int) -> Channel:
    """Tries all of a name's addresses at once, and returns the first to connect, or raises Unreachable."""
    loop = asyncio.get_running_loop()
    attempts = [loop.create_task(loop.create_connection(Channel, host, port)) for host in hosts]
    chosen = None
    failure = Unreachable("no answer (the host is down, or a firewall drops the port)")
    try:
        async with asyncio.timeout(CONNECT_DEADLINE):
            for attempt in asyncio.as_completed(attempts):
                try:
                    _, chosen = await attempt
                    return chosen
                except OSError as error:
                    kind = Refused if isinstance(error, ConnectionRefusedError) else Unreachable
                    failure = kind((os.strerror(error.errno) if error.errno else str(error)).lower())
    except TimeoutError as error:
        log.swallowed(error)
    finally:
        for task in attempts:
            is_connected = not task.cancel() and not task.cancelled() and not task.exception()
            if is_connected and task.result()[1] is not chosen:
                task.result()[1].abort()
    raise failure


async def dial(hosts: Sequence[str], port: int, service: bytes, credentials: Credentials) -> Channel:
    """Connects and shakes hands, and returns the channel. Raises Unreachable or Rejected."""
    channel = await connect(hosts, port)
    await shake_hands(channel, service, credentials, calling=True)
    logger.debug("connected to %s, port %d", channel.far, port)
    return channel


async def request(channel: Channel, question: Struct, expected: Any, deadline: float) -> Any:
    """Sends a message, and returns the answer. Raises Unreachable if none comes within so many seconds."""
    channel.send(question)
    try:
        async with asyncio.timeout(deadline):
            return await channel.receive(expected)
    except TimeoutError:
        raise Unreachable(f"no answer within {deadline:g} s") from None


async def serve(
    listener: socket.socket,
    service: bytes,
    credentials: Credentials,
    handle: Handler,
    *,
    expected: int = 0,
    on_rejected: Callable[[str], None] | None = None,
    handle_foreign: Handler | None = None,
) -> None:
    """Runs a handler for each caller until cancelled, then closes the listener and every channel.

    Beyond the `expected` callers, at most MAX_HANDSHAKES are in the handshake at a time. The oldest makes
    room for the newest. A caller that speaks another protocol goes to `handle_foreign`, if that is given.
    """
    accepted: asyncio.Queue[Channel] = asyncio.Queue()
    handshaking: dict[Channel, None] = {}

    async def choose_handler(channel: Channel) -> Handler:
        try:
            async with asyncio.timeout(DEADLINE):
                is_foreign = await channel.peek(1) != MAGIC[:1]
            if is_foreign and handle_foreign:
                return handle_foreign
            await shake_hands(channel, service, credentials, calling=False)
            return handle
        finally:
            handshaking.pop(channel, None)

    async def run_handler(channel: Channel) -> None:
        try:
            handler = await choose_handler(channel)
            await handler(channel)
        except Rejected as error:
            log.swallowed(error)
            if on_rejected:
                on_rejected(f"{channel.far}: {error}")
        except (ChannelClosed, Unreachable, TimeoutError) as error:
            log.swallowed(error)
            channel.abort()
        finally:
            channel.close()

    def on_connect(channel: Channel) -> None:
        if len(handshaking) >= MAX_HANDSHAKES + expected:
            oldest = next(iter(handshaking))
            del handshaking[oldest]
            logger.info("dropping %s, the oldest of too many handshakes", oldest.far)
            oldest.abort()
        handshaking[channel] = None
        accepted.put_nowait(channel)

    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Channel(on_connect), sock=listener, backlog=socket.SOMAXCONN)
    try:
        async with asyncio.TaskGroup() as handlers:
            while True:
                handlers.create_task(run_handler(await accepted.get()))
    finally:
        server.close()
        for channel in list(handshaking):
            channel.abort()
