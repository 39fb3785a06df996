"""Asks an agent about its job: on this machine by a Unix socket, or anywhere as a holder of its key."""

import asyncio
import os
import re
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from reconvene import log
from reconvene._compat.linux import process_behind
from reconvene.membership.followers import STACKS_DEADLINE
from reconvene.membership.messages import PeerMessage
from reconvene.net.channel import Channel
from reconvene.net.connections import request
from reconvene.net.errors import Unreachable

T = TypeVar("T")

ANSWER_DEADLINE = 3.0


class Query(PeerMessage, frozen=True):
    """A request for the job's status, and maybe for its workers' stacks, or else for its events."""

    stacks: bool = False
    events: bool = False

    @property
    def deadline(self) -> float:
        """Returns how long the answer may take. A stack request may have to wait for an earlier one."""
        return ANSWER_DEADLINE + 2 * STACKS_DEADLINE if self.stacks else ANSWER_DEADLINE


Answerer = Callable[[Channel, Query], Awaitable[None]]


def local_name(secret: str) -> str:
    """Returns this agent's socket name, which needs no file. The secret keeps others from taking it first."""
    return f"\0reconvene-status-{os.geteuid()}-{os.getpid()}-{secret}"


def local_agents() -> dict[str, int]:
    """Returns the pids of this user's agents in this network namespace, by their sockets' names."""
    with log.suppress(OSError):
        table = Path("/proc/net/unix").read_text(errors="replace")
        found = re.findall(rf" @(reconvene-status-{os.geteuid()}-(\d+)-\w+)$", table, re.MULTILINE)
        return {f"\0{name}": int(pid) for name, pid in found}
    return {}


def is_own_user(connection: socket.socket) -> bool:
    """Tells whether the process at the other end of a Unix socket belongs to this user."""
    return process_behind(connection)[1] == os.geteuid()


async def dial_local(name: str) -> Channel:
    """Connects to one of this user's agents. Raises Unreachable if it is gone, or is another user's."""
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
    """Sends a query, returns the answer, and closes the channel."""
    try:
        answer: T = await request(channel, query, expected, deadline)
        return answer
    finally:
        channel.abort()
