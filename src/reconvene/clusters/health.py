"""An HTTP answer from the agent's own loop, for liveness and readiness probes.

It says 200 whether or not the job has formed. A Service may publish only ready pods, so a probe that
waited for peers would keep them from finding this one.
"""

import asyncio
import contextlib
import socket

import msgspec

from reconvene.agent.agent import Agent
from reconvene.errors import UsageError
from reconvene.wire import addresses

MAX_REQUEST = 8192
MAX_CALLERS = 64
DEADLINE = 5.0


def listen(port: int) -> socket.socket:
    try:
        return addresses.listen(None, port)
    except OSError as error:
        raise UsageError(f"cannot answer health checks on port {port}: {error.strerror}") from None


async def serve(listener: socket.socket, agent: Agent) -> None:
    callers: dict[asyncio.StreamWriter, None] = {}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(callers) >= MAX_CALLERS:  # The oldest makes room, so idle callers cannot get the pod killed.
            del callers[oldest := next(iter(callers))]
            oldest.close()
        callers[writer] = None
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
                async with asyncio.timeout(DEADLINE):
                    request = await reader.readuntil(b"\r\n\r\n")
                writer.write(_response(agent, with_body=not request.startswith(b"HEAD ")))
        finally:
            callers.pop(writer, None)
            writer.close()

    server = await asyncio.start_server(answer, sock=listener, limit=MAX_REQUEST)
    with contextlib.closing(server):
        await asyncio.Event().wait()  # Until the agent ends.


def _response(agent: Agent, *, with_body: bool) -> bytes:
    decree = agent.session.decree
    body = msgspec.json.encode(
        {
            "generation": decree.generation if decree else 0,
            "restarts": decree.restarts if decree else 0,
            "workers": sum(worker.alive for worker in agent.crew.workers.values()),
        }
    )
    head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Connection: close\r\n\r\n".encode() + body * with_body
