"""Forks made ahead of need, since forks and their page faults would take half of a restart or a recovery."""

import os
import signal
import socket
from collections.abc import Callable

from reconvene import log
from reconvene._compat.linux import PR_SET_NAME, prctl
from reconvene.forkserver import pages
from reconvene.forkserver.parent import BLOCKED_SIGNALS, STANDBY_NAME, Parent
from reconvene.ipc import untyped

MAX_FORKS = 17
# After the last request, so that they do not compete with a start that is under way.
IDLE = 0.3
BETWEEN_FORKS = 0.03
ANSWER_DEADLINE = 2.0


class Standby:
    def __init__(self, parent: Parent, wanted: int) -> None:
        self._parent = parent
        self._wanted = min(wanted, MAX_FORKS)
        self._lines: dict[int, socket.socket] = {}
        """By pid."""
        self._pause = IDLE

    @property
    def wanted_in(self) -> float | None:
        return self._pause if len(self._lines) < self._wanted else None

    def fork(self, get_ready: Callable[[], None]) -> untyped.Message | None:
        """Returns a request only in the child, once that has been given one and is set up for it."""
        parent = os.getpid()
        ours, theirs = socket.socketpair()
        try:
            pid = os.fork()
        except OSError as error:
            log.swallowed(error)
            ours.close()
            theirs.close()
            self._wanted = 0  # Then each request is tried as it comes.
            return None
        if pid:
            theirs.close()
            self._lines[pid], self._pause = ours, BETWEEN_FORKS
            return None
        ours.close()
        self.close()
        self._parent.leave(parent)
        return self._await_request(theirs, get_ready)

    def hand_over(self, request: untyped.Message, descriptors: list[int]) -> bool:
        """False if there is none, or it has died. A single one is kept for a worker."""
        self._pause = IDLE
        if not self._lines or (self._wanted == 1 and "local_rank" not in request):
            return False
        pid = next(iter(self._lines))  # The oldest is the likeliest to be ready.
        with self._lines.pop(pid) as line:
            try:
                line.settimeout(ANSWER_DEADLINE)
                untyped.send(line, request, descriptors)
                untyped.receive(line)
            except TimeoutError as error:
                log.swallowed(error)
                os.kill(pid, signal.SIGKILL)  # Or it could yet become the same rank as the one after it.
                self._give_up_the_rest()
                return False
            except (EOFError, OSError) as error:
                log.swallowed(error)
                return False
        self._parent.announce(pid, request)
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()

    def _give_up_the_rest(self) -> None:
        """They may be frozen too, and each would cost another deadline."""
        for pid, line in self._lines.items():
            with log.suppress(OSError):
                line.send(b"")  # Fails for one that has died, whose pid may be another's by now.
                os.kill(pid, signal.SIGKILL)
        self.close()

    def _await_request(self, line: socket.socket, get_ready: Callable[[], None]) -> untyped.Message:
        with open("/proc/self/comm", "rb") as file:
            name = file.read().rstrip(b"\n")
        prctl(PR_SET_NAME, STANDBY_NAME.encode())
        get_ready()
        if self._parent.workers:
            pages.touch_like(self._parent.workers[0])
        try:
            with line:
                request, descriptors = untyped.receive(line)  # For as long as the job needs no one.
                while signal.sigtimedwait(
                    BLOCKED_SIGNALS, 0
                ):  # They were for the job's processes of that time.
                    pass
                prctl(PR_SET_NAME, name)
                untyped.send(line, {})
        except (EOFError, OSError) as error:
            log.swallowed(error)
            os._exit(0)
        self._parent.take_up(request, descriptors)
        return request
