"""Calls from every node to every other, on ports that the system picks, as Gloo and NCCL make them."""

import asyncio
import contextlib
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct

from reconvene import log
from reconvene.doctor.findings import Finding, Grade
from reconvene.doctor.node import Node
from reconvene.text import count, short_list

DEADLINE = 5.0
AT_ONCE = 64
MAX_LISTED = 8
# The first is more than any packet. The second goes only to the next node, and is timed.
SMALL, LARGE = 128 * 1024, 16 * 1024 * 1024
# A link is slow if a usual one is this many times as fast, and it is below what any gigabit link carries.
SLOW, SLOW_AT_MOST = 10, 50e6
_SIZE = struct.Struct("!I")
_STALLED = "it connects, but large packets are lost"


class Calls(Struct, frozen=True):
    """Of one node."""

    failed: dict[int, str]
    """Why, by the node called."""
    speed: float | None
    """In bytes a second, to the next node."""


async def answer(listener: socket.socket, name: bytes) -> asyncio.Server:
    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), log.suppress(OSError, EOFError, asyncio.CancelledError):
            async with asyncio.timeout(3 * DEADLINE):
                writer.write(name)
                left = min(_SIZE.unpack(await reader.readexactly(_SIZE.size))[0], LARGE)
                while left > 0 and (data := await reader.read(left)):
                    left -= len(data)
                writer.write(b"!")

    return await asyncio.start_server(attend, sock=listener, limit=SMALL, backlog=socket.SOMAXCONN)


def name_of(index: int) -> bytes:
    return f"reconvene {os.environ['MASTER_PORT']:>5} {index:>5}".encode()


async def call_all(nodes: Sequence[Node], own: int) -> Calls:
    room = asyncio.Semaphore(AT_ONCE)

    async def call(index: int) -> str:
        async with room:
            return await _call(nodes[index], index, SMALL)

    others = [index % len(nodes) for index in range(own + 1, own + len(nodes))]
    others = [index for index in others if nodes[index].port]
    failed = {
        index: why for index, why in zip(others, await asyncio.gather(*map(call, others)), strict=True) if why
    }
    following, began = (own + 1) % len(nodes), time.monotonic()
    if following not in others or following in failed:
        return Calls(failed, None)
    await _call(nodes[following], following, LARGE)
    return Calls(failed, LARGE / (time.monotonic() - began))


async def _call(node: Node, index: int, size: int) -> str:
    """What went wrong, if anything."""
    stage = "no answer"
    try:
        async with asyncio.timeout(DEADLINE):
            reader, writer = await asyncio.open_connection(node.address, node.port)
            try:
                if await reader.readexactly(len(name := name_of(index))) != name:
                    return "another program answers at that address"
                stage = _STALLED
                writer.write(_SIZE.pack(size) + bytes(size))
                await reader.readexactly(1)
            finally:
                writer.transport.abort()
    except TimeoutError as error:
        log.swallowed(error)
        return stage
    except (OSError, EOFError) as error:
        number = getattr(error, "errno", None)
        return os.strerror(number).lower() if number else "it hung up"
    return ""


def judge(nodes: Sequence[Node], calls: Sequence[Calls]) -> Iterator[Finding]:
    """A node whose every link fails one way is named in place of those links."""
    broken = {
        (caller, called): why for caller, each in enumerate(calls) for called, why in each.failed.items()
    }
    for index, node in enumerate(nodes if len(nodes) > 2 else ()):
        for end, text in ((1, "no node can reach {}"), (0, "{} can reach no node")):
            links = [link for link in broken if link[end] == index]
            if len(links) == len(nodes) - 1:
                why = broken[links[0]]
                yield _broken(f"{text.format(_named(node))}: {why}", why, f"between {node.host} and the rest")
                broken = {link: why for link, why in broken.items() if index not in link}
    for (caller, called), why in list(broken.items())[:MAX_LISTED]:
        ends = f"from {nodes[caller].host} to {nodes[called].host}"
        yield _broken(f"{nodes[caller].host} cannot reach {_named(nodes[called])}: {why}", why, ends)
    if len(broken) > MAX_LISTED:
        yield Finding("links", Grade.ERROR, f"{count(len(broken) - MAX_LISTED, 'more link')} failed")
    if speeds := [each.speed for each in calls if each.speed]:
        usual = sorted(speeds)[3 * len(speeds) // 4]  # Not the median: one slow node slows two links.
        slow = [
            f"{nodes[index].host} to {nodes[(index + 1) % len(nodes)].host} at most {rate(each.speed)}"
            for index, each in enumerate(calls)
            if each.speed and each.speed < min(usual / SLOW, SLOW_AT_MOST)
        ]
        if slow:
            text = f"slow: {short_list(slow)}, where {rate(usual)} is usual"
            yield Finding("links", Grade.WARNING, text, "check those cables, ports and interfaces' speeds")
        pairs = count(len(nodes) * (len(nodes) - 1) // 2, "pair")
        yield Finding("links", Grade.OK, f"{pairs} of nodes, both ways; neighbours at {rate(usual)}")


def rate(speed: float) -> str:
    return f"{speed / 1e6:,.0f} MB/s" if speed >= 1e7 else f"{speed / 1e6:.1f} MB/s"


def _broken(text: str, why: str, where: str) -> Finding:
    mend = f"allow TCP on all ports {where}, or choose another network with --local-addr"
    return Finding("links", Grade.ERROR, text, f"lower the MTU {where}" if why == _STALLED else mend)


def _named(node: Node) -> str:
    return f"{node.host} at {node.address}"
