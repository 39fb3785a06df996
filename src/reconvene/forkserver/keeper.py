"""The reaper between two launches with `--keep-warm`, when it holds a fork server for the next agent."""

import os
import select
import signal
import socket
import time
from collections.abc import Sequence

from reconvene import log
from reconvene._compat.linux import process_behind
from reconvene.forkserver.parent import BLOCKED_SIGNALS
from reconvene.ipc import framing, kept_folder
from reconvene.ipc.spawn_protocol import KeepServer, ServerOffer, Take, Taken

# How often it looks for a stop signal, for its fork server's death, and whether its socket was removed.
POLL = 0.25
# How long one caller may keep the others waiting.
CALLER_DEADLINE = 1.0


class Keeper:
    """Listens in the private folder until it is closed. Raises OSError if it cannot."""

    def __init__(self, request: KeepServer, folder: int) -> None:
        self._request = request
        self._ends_at = _now() + request.seconds
        name = f"{request.key}-{os.getpid()}"
        self._path, draft = (kept_folder.address(folder, each) for each in (name, f".{name}"))
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(draft)
            os.chmod(draft, 0o600)
            self._listener.listen()
            os.rename(draft, self._path)  # Only now, as a socket that refuses a call is taken for a dead one.
        except OSError:
            self._listener.close()
            raise
        while signal.sigtimedwait(BLOCKED_SIGNALS, 0):
            pass  # They were meant for the job.

    def wait_for_agent(self, descriptors: Sequence[int]) -> socket.socket | None:
        """Returns the connection to an agent that has taken these, or None once it is time to end."""
        while (left := self._ends_at - _now()) > 0:
            is_called = select.select([self._listener], [], [], min(left, POLL))[0]
            if self._must_end():
                break
            if is_called and (agent := self._answer(descriptors)):
                return agent
        return None

    def close(self) -> None:
        """Removes the socket, so that no second launch can have the same fork server."""
        with log.suppress(OSError):
            os.unlink(self._path)
        self._listener.close()

    def _must_end(self) -> bool:
        if signal.sigtimedwait(BLOCKED_SIGNALS, 0) or not os.path.exists(self._path):
            return True
        with log.suppress(ChildProcessError):
            return os.waitpid(self._request.server_pid, os.WNOHANG)[0] != 0
        return True

    def _answer(self, descriptors: Sequence[int]) -> socket.socket | None:
        """Tells a caller what is kept here. Most only ask, and hang up."""
        caller, _ = self._listener.accept()
        with log.suppress(EOFError, OSError, ValueError):
            if process_behind(caller)[1] == os.geteuid():
                caller.settimeout(CALLER_DEADLINE)
                framing.send(caller, ServerOffer(self._request, self._ends_at - _now()))
                framing.receive(caller, Take)
                os.unlink(self._path)  # It fails if someone is first, who is about to kill us.
                framing.send(caller, Taken(), descriptors)
                caller.settimeout(None)
                return caller
        caller.close()
        return None


def _now() -> float:
    """Returns a time that goes on while a laptop sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
