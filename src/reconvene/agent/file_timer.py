"""Serves torch's FileTimerClient: a worker whose timer runs out is signalled."""

import asyncio
import os
import time
from collections.abc import Callable

import msgspec
import psutil

from reconvene import log

MAX_TIMERS = 10_000
MAX_REQUEST = 4096


class TimerRequest(msgspec.Struct):
    """A line that a worker writes to the pipe, to set or release a timer."""

    pid: int
    scope_id: str
    expiration_time: float
    """Epoch seconds. Negative releases the timer."""
    signal: int = 0


class FileTimerServer:
    """The named pipe and its timers. It signals only descendants of the given process."""

    def __init__(self, folder: str, ancestor: int, say: Callable[[str], None]) -> None:
        self._ancestor = ancestor
        self._say = say
        self.path = os.path.join(folder, "timers")
        os.mkfifo(self.path, 0o600)
        self._pipe = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        self._unfinished = b""
        self._timers: dict[tuple[int, str], asyncio.TimerHandle] = {}
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    def close(self) -> None:
        """Stops reading timers from the named pipe."""
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)

    def _read(self) -> None:
        *lines, rest = (self._unfinished + os.read(self._pipe, 16 * MAX_REQUEST)).split(b"\n")
        self._unfinished = rest[-MAX_REQUEST:]
        for line in lines:
            with log.suppress(msgspec.DecodeError):
                self._take(msgspec.json.decode(line, type=TimerRequest))

    def _take(self, request: TimerRequest) -> None:
        key = (request.pid, request.scope_id)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if request.expiration_time >= 0 and len(self._timers) < MAX_TIMERS:
            delay = request.expiration_time - time.time()
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self._expire, request)

    def _expire(self, request: TimerRequest) -> None:
        del self._timers[request.pid, request.scope_id]
        with log.suppress(psutil.Error, OSError, ValueError):
            process = psutil.Process(request.pid)
            if request.signal > 0 and self._ancestor in (parent.pid for parent in process.parents()):
                self._say(f"the timer {request.scope_id!r} of pid {request.pid} ran out")
                process.send_signal(request.signal)
