"""Name lookups that never hold up the event loop, the next try, or the exit."""

import asyncio
import socket
import threading

from reconvene import log
from reconvene.net.addresses import parse_ip
from reconvene.net.errors import Unreachable

LOOKUP_DEADLINE = 0.7
MAX_PENDING = 32

# The addresses, or why there are none.
Answer = list[str] | str


class Resolver:
    """Looks one name up, again and again. A slow answer is not lost: it serves the next call."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._pending = 0
        self._answer: Answer | None = None
        self._answered = asyncio.Event()

    async def resolve(self) -> list[str]:
        """Returns the name's addresses. Raises Unreachable if it has none, or if DNS is slow to answer."""
        if parse_ip(self._host):
            return [self._host]
        if self._host.lower() == "localhost":
            return ["127.0.0.1"]
        if not isinstance(self._answer, list):
            self._start_lookup()
            with log.suppress(TimeoutError):
                async with asyncio.timeout(LOOKUP_DEADLINE):
                    await self._answered.wait()
        answer, self._answer = self._answer, None
        if isinstance(answer, list):
            return answer
        raise Unreachable(answer or "name not found (no answer from the DNS resolver)")

    def _start_lookup(self) -> None:
        self._answered.clear()
        if self._pending < MAX_PENDING:
            self._pending += 1
            # Not the loop's executor, whose threads are joined at exit.
            threading.Thread(target=self._look_up, args=[asyncio.get_running_loop()], daemon=True).start()

    def _look_up(self, loop: asyncio.AbstractEventLoop) -> None:
        answer: Answer
        try:
            found = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
            answer = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        except OSError as error:
            answer = f"name not found (DNS: {error.strerror})"
        with log.suppress(RuntimeError):  # The loop has ended meanwhile.
            loop.call_soon_threadsafe(self._on_answer, answer)

    def _on_answer(self, answer: Answer) -> None:
        self._pending -= 1
        if not isinstance(self._answer, list):
            self._answer = answer
        self._answered.set()
