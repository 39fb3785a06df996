"""A fork made ahead of need, since the fork and its page faults would take half of a recovery."""

import os
import signal
import socket
from collections.abc import Callable

from reconvene.processes import link
from reconvene.processes.parent import PR_SET_NAME, SHIELDED, Parent, prctl
from reconvene.processes.warm import pages

# After the last request, so that the fork does not compete with a recovery that is under way.
IDLE = 0.3
ANSWER_DEADLINE = 2.0


class Standby:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._pid = 0
        self._line: socket.socket | None = None

    @property
    def wanted_in(self) -> float | None:
        return None if self._line else IDLE

    def fork(self, get_ready: Callable[[], None]) -> link.Message | None:
        """Returns a request only in the child, once that has been given one and is set up for it."""
        parent = os.getpid()
        ours, theirs = socket.socketpair()
        try:
            self._pid = os.fork()
        except OSError:
            ours.close()  # Then each request is tried as it comes.
        if ours.fileno() < 0 or self._pid:
            theirs.close()
            self._line = ours
            return None
        ours.close()
        self._parent.leave(parent)
        with open("/proc/self/comm", "rb") as file:
            name = file.read().rstrip(b"\n")
        prctl(PR_SET_NAME, b"reconvene-spare")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # For the keeper's sweep.
        get_ready()
        if self._parent.workers:
            pages.touch_like(self._parent.workers[0])
        try:
            with theirs:
                request, descriptors = link.receive(theirs)
                signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
                link.send(theirs, {})
        except (EOFError, OSError):
            os._exit(0)
        prctl(PR_SET_NAME, name)
        self._parent.take_up(request, descriptors)
        return request

    def hand_over(self, request: link.Message, descriptors: list[int]) -> bool:
        """False if there is none, or it has died."""
        line, self._line = self._line, None
        if line is None:
            return False
        try:
            with line:
                line.settimeout(ANSWER_DEADLINE)
                link.send(line, request, descriptors)
                link.receive(line)
        except (EOFError, OSError):
            return False
        self._parent.announce(self._pid, request)
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def close(self) -> None:
        if self._line:
            self._line.close()
