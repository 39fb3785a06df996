"""Connects from every node to every other, on ports that the system picks, as Gloo and NCCL do."""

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
from reconvene.doctor.node import NodeReport
from reconvene.text import count, short_list

DEADLINE = 5.0
MAX_CONCURRENT = 64
MAX_LISTED = 8
# In bytes. The first is more than any packet. The second goes only to the next node, and is timed.
SMALL_PAYLOAD, LARGE_PAYLOAD = 128 * 1024, 16 * 1024 * 1024
# Each piece of so many bytes is acknowledged, so a link that does not carry all in time has a speed too.
PIECE = 32 * 1024
# A link is slow if a usual one is this many times as fast, and it is below what any gigabit link carries.
SLOW_FACTOR, SLOW_SPEED = 10, 50e6
_SIZE = struct.Struct("!I")
_STALLED = "it connects, but large packets are lost"


class LinkReport(Struct, frozen=True):
    """What one node has found of its links to the others."""

    failed: dict[int, str]  # The reason, by the index of the node that it could not reach.
    speed: float | None  # In bytes a second, to the next node.


async def serve(listener: socket.socket, index: int) -> asyncio.Server:
    """Starts to answer the other nodes' probes, as the node with this index."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), log.suppress(OSError, EOFError, asyncio.CancelledError):
            async with asyncio.timeout(3 * DEADLINE):
                writer.write(_greeting(index))
                size = min(_SIZE.unpack(await reader.readexactly(_SIZE.size))[0], LARGE_PAYLOAD)
                received = 0
                while received < size and (data := await reader.read(size - received)):
                    earlier, received = received, received + len(data)
                    writer.write(bytes(received // PIECE - earlier // PIECE))

    return await asyncio.start_server(handle, sock=listener, limit=SMALL_PAYLOAD, backlog=socket.SOMAXCONN)


def _greeting(index: int) -> bytes:
    """Returns the bytes, of fixed length, by which a probe knows that it has reached the right node."""
    return f"reconvene {os.environ['MASTER_PORT']:>5} {index:>5}".encode()


async def probe_all(nodes: Sequence[NodeReport], own: int) -> LinkReport:
    """Probes every other node that listens, and measures the speed to the next one."""
    slots = asyncio.Semaphore(MAX_CONCURRENT)

    async def probe(index: int) -> str:
        async with slots:
            return (await _probe(nodes[index], index, SMALL_PAYLOAD))[0]

    others = [index % len(nodes) for index in range(own + 1, own + len(nodes))]
    others = [index for index in others if nodes[index].port]
    reasons = await asyncio.gather(*map(probe, others))
    failed = {index: why for index, why in zip(others, reasons, strict=True) if why}
    following, began = (own + 1) % len(nodes), time.monotonic()
    if following not in others or following in failed:
        return LinkReport(failed, None)
    _, arrived = await _probe(nodes[following], following, LARGE_PAYLOAD)
    return LinkReport(failed, max(arrived, PIECE) / (time.monotonic() - began))


async def _probe(node: NodeReport, index: int, size: int) -> tuple[str, int]:
    """Sends a node this many bytes. Returns what went wrong, if anything did, and how many have arrived."""
    greeting, timeout_means, arrived = _greeting(index), "no answer", 0
    try:
        async with asyncio.timeout(DEADLINE):
            reader, writer = await asyncio.open_connection(node.address, node.port)
            try:
                if await reader.readexactly(len(greeting)) != greeting:
                    return "another program answers at that address", 0
                timeout_means = _STALLED
                writer.write(_SIZE.pack(size) + bytes(size))
                while arrived < size:
                    await reader.readexactly(1)
                    arrived += PIECE
            finally:
                writer.transport.abort()
    except TimeoutError as error:
        log.swallowed(error)
        return timeout_means, arrived
    except (OSError, EOFError) as error:
        number = getattr(error, "errno", None)
        return os.strerror(number).lower() if number else "it hung up", arrived
    return "", arrived


def diagnose(nodes: Sequence[NodeReport], reports: Sequence[LinkReport]) -> Iterator[Finding]:
    """Yields the broken and the slow links. A node whose links all fail one way is named in their place."""
    broken = {(source, to): why for source, each in enumerate(reports) for to, why in each.failed.items()}
    for index, node in enumerate(nodes):
        for end, wording in ((1, "no node can reach {}"), (0, "{} can reach no node")):
            reasons = [why for link, why in broken.items() if link[end] == index]
            if len(nodes) > 2 and len(reasons) == len(nodes) - 1:
                where = f"between {node.host} and the rest"
                yield _broken_link(wording.format(_describe(node)), reasons[0], where)
                broken = {link: why for link, why in broken.items() if index not in link}
    for (source, to), why in list(broken.items())[:MAX_LISTED]:
        ends = f"from {nodes[source].host} to {nodes[to].host}"
        yield _broken_link(f"{nodes[source].host} cannot reach {_describe(nodes[to])}", why, ends)
    if len(broken) > MAX_LISTED:
        yield Finding("links", Grade.ERROR, f"{count(len(broken) - MAX_LISTED, 'more link')} failed")
    if speeds := {index: each.speed for index, each in enumerate(reports) if each.speed}:
        yield from _compare_speeds(nodes, speeds)


def _compare_speeds(nodes: Sequence[NodeReport], speeds: dict[int, float]) -> Iterator[Finding]:
    usual = sorted(speeds.values())[3 * len(speeds) // 4]  # Not the median: one slow node slows two links.
    slow = [
        f"{nodes[index].host} to {nodes[(index + 1) % len(nodes)].host} at {format_speed(speed)}"
        for index, speed in speeds.items()
        if speed < min(usual / SLOW_FACTOR, SLOW_SPEED)
    ]
    if slow:
        text = f"slow: {short_list(slow)}, where {format_speed(usual)} is usual"
        yield Finding("links", Grade.WARNING, text, "check those cables, ports and interfaces' speeds")
    pairs = count(len(nodes) * (len(nodes) - 1) // 2, "pair")
    yield Finding("links", Grade.OK, f"{pairs} of nodes, both ways; neighbours at {format_speed(usual)}")


def format_speed(speed: float) -> str:
    """Returns a speed in bytes a second as text, in MB/s."""
    return f"{speed / 1e6:,.0f} MB/s" if speed >= 1e7 else f"{speed / 1e6:.1f} MB/s"


def _broken_link(text: str, why: str, where: str) -> Finding:
    fix = f"allow TCP on all ports {where}, or choose another network with --local-addr"
    if why == _STALLED:
        fix = f"lower the MTU {where}"
    return Finding("links", Grade.ERROR, f"{text}: {why}", fix)


def _describe(node: NodeReport) -> str:
    return f"{node.host} at {node.address}"
