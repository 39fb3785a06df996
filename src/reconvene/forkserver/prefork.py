"""Forks processes before they are needed, so that a restart or a recovery does not wait for that."""

import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from reconvene import log
from reconvene._compat.linux import PR_SET_NAME, prctl
from reconvene.forkserver import prefault
from reconvene.forkserver.parent import BLOCKED_SIGNALS, PREFORK_NAME, Parent, set_up_child
from reconvene.ipc import framing
from reconvene.ipc.spawn_protocol import ChildStarted, ForkRequest

MAX_SIZE = 17
# Forking waits this long after the last request, so as not to compete with a start that is under way.
IDLE = 0.3
BETWEEN_FORKS = 0.03
ANSWER_DEADLINE = 2.0


class PreforkPool:
    """The fork server's idle children, each of which has called `prepare` and waits for one request."""

    def __init__(self, parent: Parent, size: int, prepare: Callable[[], None]) -> None:
        self._parent = parent
        self._size = min(size, MAX_SIZE)
        self._prepare = prepare
        self._connections: dict[int, socket.socket] = {}  # By pid.
        self._pause = IDLE

    @property
    def next_fork_in(self) -> float | None:
        """The seconds without a request after which to call `grow`, or None if the pool is full."""
        return self._pause if len(self._connections) < self._size else None

    def grow(self) -> ForkRequest | None:
        """Adds a process. Returns a request only in that process, once it is set up for one."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pid = os.fork()
            except OSError as error:
                log.swallowed(error)
                ours.close()
                self._size = 0  # Then each request is tried as it comes.
                return None
            if pid:
                self._connections[pid], self._pause = ours, BETWEEN_FORKS
                return None
            ours.close()
            self.close()
            self._parent.detach_child()
            request, descriptors = self._wait_for_request(theirs)
        set_up_child(request, descriptors)
        return request

    def hand_over(self, request: ForkRequest, descriptors: list[int]) -> bool:
        """Passes a request to a process of the pool, and tells whether one has taken it."""
        self._pause = IDLE
        if not self._connections or (self._size == 1 and not request.is_worker):
            return False  # A single one is kept for a worker.
        pid = next(iter(self._connections))  # The oldest is the likeliest to be ready.
        with self._connections.pop(pid) as connection:
            try:
                connection.settimeout(ANSWER_DEADLINE)
                framing.send(connection, request, descriptors)
                framing.receive(connection, ChildStarted)
            except (EOFError, OSError) as error:
                log.swallowed(error)
                if isinstance(error, TimeoutError):
                    os.kill(pid, signal.SIGKILL)  # Or it could yet become the same rank as the one after it.
                    self._kill_the_rest()
                return False
        self._parent.reply_started(pid, request, descriptors)
        return True

    def close(self) -> None:
        """Closes this process's connections to the pool."""
        while self._connections:
            self._connections.popitem()[1].close()

    def _kill_the_rest(self) -> None:
        """Empties the pool, since the others may be frozen too, and each would cost another deadline."""
        for pid, connection in self._connections.items():
            with log.suppress(OSError):
                connection.send(b"")  # Fails for one that has died, whose pid may be another's by now.
                os.kill(pid, signal.SIGKILL)
        self.close()

    def _wait_for_request(self, connection: socket.socket) -> tuple[ForkRequest, list[int]]:
        name = Path("/proc/self/comm").read_bytes().rstrip(b"\n")
        prctl(PR_SET_NAME, PREFORK_NAME.encode())
        self._prepare()
        if self._parent.workers:
            prefault.touch_pages_of(self._parent.workers[0])
        try:
            received: tuple[ForkRequest, list[int]] = framing.receive(connection, ForkRequest)
            while signal.sigtimedwait(BLOCKED_SIGNALS, 0):
                pass  # They were meant for the job's processes of that time.
            prctl(PR_SET_NAME, name)
            framing.send(connection, ChildStarted(os.getpid()))
        except (EOFError, OSError) as error:
            log.swallowed(error)
            os._exit(0)
        return received
