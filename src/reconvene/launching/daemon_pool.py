"""The caller's side of resident agents. One that has served a job waits for the next."""

import atexit
import codecs
import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator

from reconvene import log
from reconvene.console import STDERR, STDOUT
from reconvene.ipc.commands import python_calling
from reconvene.launching.rank_protocol import now

CHUNK = 1024 * 1024
MAX_IDLE = 2
# Beyond the job's own grace.
EXIT_DEADLINE = 30.0


class CallerConsole:
    """Where the ranks' output goes: to the caller's `sys.stdout` and `sys.stderr`, as a notebook needs."""

    def __init__(self) -> None:
        self._decoders = {each: codecs.getincrementaldecoder("utf-8")("replace") for each in (STDOUT, STDERR)}

    def write(self, which: int, data: bytes) -> None:
        stream = sys.stdout if which == STDOUT else sys.stderr
        with log.suppress(AttributeError, OSError, ValueError):  # A closed console stops no job.
            stream.flush()
            if binary := getattr(stream, "buffer", None):
                binary.write(data)
            else:
                stream.write(self._decoders[which].decode(data))
            stream.flush()

    def retried(self, why: str) -> None:
        self.write(STDERR, f"reconvene: {why}\n".encode(errors="backslashreplace"))


class DaemonProcess:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        with theirs:
            # A new interpreter, and no fork: the caller's threads and CUDA state do not matter.
            self._process = subprocess.Popen(
                python_calling("reconvene.cli.daemon_entry", f"main({theirs.fileno()})"),
                pass_fds=[theirs.fileno()],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._process.stdout and self._process.stderr
        self.pipes = {STDOUT: self._process.stdout, STDERR: self._process.stderr}
        for pipe in self.pipes.values():
            os.set_blocking(pipe.fileno(), False)
        self.is_fit = True
        """For another job."""
        self.grace = 0.0
        _all.add(self)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def pass_on(self, which: int, console: CallerConsole) -> bool:
        """One read empties a full pipe. False once it has ended."""
        with log.suppress(BlockingIOError):
            if not (data := os.read(self.pipes[which].fileno(), CHUNK)):
                return False
            console.write(which, data)
        return True

    def dismiss(self, console: CallerConsole) -> None:
        """It stops its job and exits. If we are interrupted meanwhile, its reaper kills what is left."""
        try:
            with log.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self._await_silence(console, self.grace + EXIT_DEADLINE)
        finally:
            self._process.kill()
            self._process.wait()
            try:
                self._await_silence(console, EXIT_DEADLINE)
            finally:
                self.let_go()

    def let_go(self) -> None:
        self._process.returncode = self._process.returncode or 0  # In a fork it is not ours to wait for.
        self.socket.close()
        for pipe in self.pipes.values():
            pipe.close()
        _all.discard(self)

    def _await_silence(self, console: CallerConsole, within: float) -> None:
        """The reaper holds the pipes too, and is the last to end."""
        give_up, waiting = now() + within, select.poll()
        unfinished = {pipe.fileno(): which for which, pipe in self.pipes.items()}
        for descriptor in unfinished:
            waiting.register(descriptor, select.POLLIN)
        while unfinished and (left := give_up - now()) > 0:
            for descriptor, _ in waiting.poll(1000 * left):
                if not self.pass_on(unfinished[descriptor], console):
                    waiting.unregister(descriptor)
                    del unfinished[descriptor]


_lock = threading.Lock()
_idle: list[DaemonProcess] = []
_all: weakref.WeakSet[DaemonProcess] = weakref.WeakSet()


@contextlib.contextmanager
def borrowed(console: CallerConsole, *, shared: bool = True) -> Iterator[DaemonProcess]:
    resident = (_take_idle(console) if shared else None) or DaemonProcess()
    try:
        yield resident
    except BaseException:
        resident.is_fit = False
        raise
    finally:
        with _lock:
            if is_kept := shared and resident.is_fit and len(_idle) < MAX_IDLE:
                _idle.append(resident)
        if not is_kept:
            resident.dismiss(console)


@atexit.register
def dismiss_idle() -> None:
    console = CallerConsole()
    while resident := _take_idle(console):
        resident.dismiss(console)


def _take_idle(console: CallerConsole) -> DaemonProcess | None:
    while True:
        with _lock:
            resident = _idle.pop() if _idle else None
        if resident is None or resident.is_alive:
            return resident
        resident.dismiss(console)


def _forget_in_child() -> None:
    """A fork of the caller must neither use its agents nor keep them alive."""
    global _lock
    _lock = threading.Lock()
    for resident in list(_all):
        resident.let_go()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_in_child)
