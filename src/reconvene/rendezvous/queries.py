"""Asking an agent about its job: on this machine by a Unix socket, or anywhere as a holder of its token."""

import asyncio
import os
import re
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from reconvene import log
from reconvene.membership import stack_request
from reconvene.membership.messages import PeerMessage
from reconvene.net.addresses import process_behind
from reconvene.net.channel import Channel
from reconvene.net.errors import Unreachable

T = TypeVar("T")

ANSWER_DEADLINE = 3.0


class Query(PeerMessage, frozen=True):
    stacks: bool = False

    @property
    def deadline(self) -> float:
        """An stack request may have to wait for the one before it."""
        return ANSWER_DEADLINE + 2 * stack_request.DEADLINE * self.stacks


Answerer = Callable[[Channel, Query], Awaitable[None]]


def local_name(secret: str) -> str:
    """Abstract, so no file is left behind. The secret keeps another user from taking it first."""
    return f"\0reconvene-status-{os.geteuid()}-{os.getpid()}-{secret}"


def local_agents() -> dict[str, int]:
    """This user's, in this network namespace: the pid by the socket's name."""
    with log.suppress(OSError):
        table = Path("/proc/net/unix").read_text(errors="replace")
        found = re.findall(rf" @(reconvene-status-{os.geteuid()}-(\d+)-\w+)$", table, re.MULTILINE)
        return {f"\0{name}": int(pid) for name, pid in found}
    return {}


def is_own_user(connection: socket.socket) -> bool:
    return process_behind(connection)[1] == os.geteuid()


async def dial_local(name: str) -> Channel:
    loop, connection = asyncio.get_running_loop(), socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(name)
        if not is_own_user(connection):
            raise PermissionError(0, "another user owns its socket")
    except OSError as error:
        connection.close()
        raise Unreachable(str(error.strerror).lower()) from None
    return (await loop.create_unix_connection(Channel, sock=connection))[1]


async def ask(channel: Channel, query: Query, expected: type[T], deadline: float) -> T:
    """Closes the channel."""
    try:
        channel.send(query)
        async with asyncio.timeout(deadline):
            answer: T = await channel.receive(expected)
        return answer
    except TimeoutError:
        raise Unreachable(f"no answer within {deadline:g} s") from None
    finally:
        channel.abort()
