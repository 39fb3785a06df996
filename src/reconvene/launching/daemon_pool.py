"""The caller's side of agent daemons. One that has served a job waits for the next."""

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
from reconvene.agent.daemon_protocol import ToDaemon
from reconvene.console import STDERR, STDOUT
from reconvene.ipc import framing
from reconvene.ipc.commands import python_command
from reconvene.launching.rank_protocol import now

CHUNK = 1024 * 1024
MAX_IDLE = 2
# How long a daemon may take to exit, beyond its job's own grace.
EXIT_DEADLINE = 30.0


class CallerConsole:
    """Where the ranks' output goes: to the caller's `sys.stdout` and `sys.stderr`, as a notebook needs."""

    def __init__(self) -> None:
        self._decoders = {each: codecs.getincrementaldecoder("utf-8")("replace") for each in (STDOUT, STDERR)}

    def write(self, which: int, data: bytes) -> None:
        """Shows output that came on the stream STDOUT or STDERR."""
        stream = sys.stdout if which == STDOUT else sys.stderr
        with log.suppress(AttributeError, OSError, ValueError):  # A closed console stops no job.
            stream.flush()
            if binary := getattr(stream, "buffer", None):
                binary.write(data)
            else:
                stream.write(self._decoders[which].decode(data))
            stream.flush()

    def retried(self, why: str) -> None:
        """Reports that a group has failed to form, and is tried again."""
        self.write(STDERR, f"reconvene: {why}\n".encode(errors="backslashreplace"))


class DaemonProcess:
    """An agent daemon that this process has started, with its socket and its output."""

    def __init__(self) -> None:
        from reconvene.agent import daemon  # Not at the top, as ranks import this module and need no agent.

        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        with theirs:
            # A new interpreter, and no fork: the caller's threads and CUDA state do not matter.
            self._process = subprocess.Popen(
                python_command(daemon.main, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._process.stdout and self._process.stderr
        self.pipes = {STDOUT: self._process.stdout, STDERR: self._process.stderr}
        for pipe in self.pipes.values():
            os.set_blocking(pipe.fileno(), False)
        self.is_reusable = False
        """Whether its last job has ended, and left it fit for another."""
        _all.add(self)

    @property
    def is_alive(self) -> bool:
        """Tells whether its process still runs."""
        return self._process.poll() is None

    def send(self, message: ToDaemon) -> None:
        """Sends it a message, unless it is gone."""
        with log.suppress(ConnectionError):  # The next read finds that out.
            framing.send(self.socket, message)

    def pass_on(self, which: int, console: CallerConsole) -> bool:
        """Shows what one of its pipes holds, in one read. Returns False once that pipe has ended."""
        with log.suppress(BlockingIOError):
            if not (data := os.read(self.pipes[which].fileno(), CHUNK)):
                return False
            console.write(which, data)
        return True

    def dismiss(self, console: CallerConsole, grace: float = 0.0) -> None:
        """Has it stop its job and exit. If we are interrupted meanwhile, its reaper kills what is left."""
        try:
            with log.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self._drain(console, grace + EXIT_DEADLINE)
        finally:
            self._process.kill()
            self._process.wait()
            try:
                self._drain(console, EXIT_DEADLINE)
            finally:
                self.close()

    def close(self) -> None:
        """Closes our ends of its socket and pipes, and leaves its process alone."""
        self._process.returncode = self._process.returncode or 0  # In a fork it is not ours to wait for.
        self.socket.close()
        for pipe in self.pipes.values():
            pipe.close()
        _all.discard(self)

    def _drain(self, console: CallerConsole, within: float) -> None:
        """Shows output until both pipes have ended. The reaper holds them too, and is the last to end."""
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
def borrowed(console: CallerConsole, grace: float, *, shared: bool) -> Iterator[DaemonProcess]:
    """Lends an idle or a new daemon. Afterwards it is kept if it is `shared` and reusable, else dismissed."""
    daemon = (_take_idle(console) if shared else None) or DaemonProcess()
    daemon.is_reusable = False
    try:
        yield daemon
    finally:
        with _lock:
            if is_kept := shared and daemon.is_reusable and len(_idle) < MAX_IDLE:
                _idle.append(daemon)
        if not is_kept:
            daemon.dismiss(console, grace)


@atexit.register
def dismiss_idle() -> None:
    """Ends the daemons that wait for a job."""
    console = CallerConsole()
    while daemon := _take_idle(console):
        daemon.dismiss(console)


def _take_idle(console: CallerConsole) -> DaemonProcess | None:
    while True:
        with _lock:
            daemon = _idle.pop() if _idle else None
        if daemon is None or daemon.is_alive:
            return daemon
        daemon.dismiss(console)


def _forget_in_child() -> None:
    """Drops all daemons in a fork of the caller, which must neither use them nor keep them alive."""
    global _lock
    _lock = threading.Lock()
    for daemon in list(_all):
        daemon.close()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_in_child)
