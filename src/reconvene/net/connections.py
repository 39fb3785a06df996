"""Making and accepting connections that have shaken hands."""

import asyncio
import os
import resource
import socket
from collections.abc import Awaitable, Callable, Sequence

from reconvene import log
from reconvene.net.channel import Channel
from reconvene.net.errors import ChannelClosed, Refused, Rejected, Unreachable
from reconvene.net.handshake import DEADLINE, MAGIC, Credentials, shake_hands

CONNECT_DEADLINE = 0.9
MAX_HANDSHAKES = 512
ENOUGH_DESCRIPTORS = 65_536

Handler = Callable[[Channel], Awaitable[None]]


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is less than a large job's coordinator needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = ENOUGH_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, ENOUGH_DESCRIPTORS)
    if 0 <= soft < wanted:
        with log.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def connect(hosts: Sequence[str], port: int) -> Channel:
    """Try all of a name's addresses at once, and keep the first that connects."""
    loop = asyncio.get_running_loop()
    attempts = [loop.create_task(loop.create_connection(Channel, host, port)) for host in hosts]
    chosen = None
    obstacle = Unreachable("no answer (the host is down, or a firewall drops the port)")
    try:
        async with asyncio.timeout(CONNECT_DEADLINE):
            for attempt in asyncio.as_completed(attempts):
                try:
                    _, chosen = await attempt
                    return chosen
                except OSError as error:
                    kind = Refused if isinstance(error, ConnectionRefusedError) else Unreachable
                    obstacle = kind((os.strerror(error.errno) if error.errno else str(error)).lower())
    except TimeoutError as error:
        log.swallowed(error)
    finally:
        for task in attempts:
            connected = not task.cancel() and not task.cancelled() and not task.exception()
            if connected and task.result()[1] is not chosen:
                task.result()[1].abort()
    raise obstacle


async def dial(hosts: Sequence[str], port: int, service: bytes, credentials: Credentials) -> Channel:
    channel = await connect(hosts, port)
    await shake_hands(channel, service, credentials, calling=True)
    return channel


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
    """Run a handler for each caller until cancelled, then close the listener and every channel.

    Beyond the `expected` callers, at most MAX_HANDSHAKES are unproven at a time. The oldest makes
    room for the newest.
    """
    arrivals: asyncio.Queue[Channel] = asyncio.Queue()
    unproven: dict[Channel, None] = {}

    async def admit(channel: Channel) -> Handler:
        try:
            async with asyncio.timeout(DEADLINE):
                foreign = await channel.peek(1) != MAGIC[:1]
            if foreign and handle_foreign:
                return handle_foreign
            await shake_hands(channel, service, credentials, calling=False)
            return handle
        finally:
            unproven.pop(channel, None)

    async def attend(channel: Channel) -> None:
        try:
            await (await admit(channel))(channel)
        except Rejected as error:
            if on_rejected:
                on_rejected(f"{channel.far}: {error}")
        except (ChannelClosed, Unreachable, TimeoutError) as error:
            log.swallowed(error)
            channel.abort()
        finally:
            channel.close()

    def arrive(channel: Channel) -> None:
        if len(unproven) >= MAX_HANDSHAKES + expected:
            oldest = next(iter(unproven))
            del unproven[oldest]
            oldest.abort()
        unproven[channel] = None
        arrivals.put_nowait(channel)

    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Channel(arrive), sock=listener, backlog=socket.SOMAXCONN)
    try:
        async with asyncio.TaskGroup() as handlers:
            while True:
                handlers.create_task(attend(await arrivals.get()))
    finally:
        server.close()
        for channel in list(unproven):
            channel.abort()
