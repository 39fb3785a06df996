"""Keeps `init_method="tcp://MASTER:PORT"` working in the static form.

That port is our directory, and each generation's store has a port of its own. A caller that opens
as torch's store client does is passed through to the store.
"""

import asyncio

from reconvene import log
from reconvene.net.addresses import Endpoint
from reconvene.net.channel import Channel
from reconvene.net.connections import connect
from reconvene.net.errors import ChannelClosed
from reconvene.net.handshake import DEADLINE

# The VALIDATE query and its magic number.
STORE_GREETING = b"\x00" + (0x3C85F7CE).to_bytes(4, "little")


async def is_store_client(channel: Channel) -> bool:
    """Tells whether a caller opens as torch's store client does, without consuming its bytes."""
    async with asyncio.timeout(DEADLINE):
        return await channel.peek(len(STORE_GREETING)) == STORE_GREETING


async def relay(worker: Channel, store: Endpoint) -> None:
    """Passes bytes both ways until either end hangs up. The store ends with its generation."""
    upstream = await connect([store.host], store.port)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_copy(worker, upstream))
        tasks.create_task(_copy(upstream, worker))


async def _copy(source: Channel, target: Channel) -> None:
    try:
        with log.suppress(ChannelClosed):
            while True:
                target.write(await source.read_some())
    finally:
        target.abort()
