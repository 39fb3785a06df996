"""What the reaper and the fork server have in common: they fork on request, and report each exit."""

import fcntl
import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator

from reconvene import log
from reconvene._compat.linux import PR_SET_PDEATHSIG, PR_SET_PTRACER, prctl
from reconvene.ipc import untyped

# Schedulers signal every process of a job. The agent alone decides what that means for ours.
BLOCKED_SIGNALS = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
# The descriptor on which an fork server finds its link, and a store its listening socket.
HANDED_OVER = 3
# Of a fork that waits to become a worker.
STANDBY_NAME = "reconvene-ahead"


class Parent:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self.workers: list[int] = []
        """The pids of those that live, the oldest first."""
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        self._former_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._former_wakeup = signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)

    def requests(
        self, patience: Callable[[], float | None] = lambda: None
    ) -> Iterator[tuple[untyped.Message, list[int]]]:
        """Until the agent is gone. An empty one means that none came within `patience`."""
        with log.suppress(EOFError):
            while True:
                readable = select.select([self._agent, self._woken], [], [], patience())[0]
                if self._woken in readable:
                    self._woken.recv(4096)
                    self.reap()
                else:
                    yield untyped.receive(self._agent) if readable else ({}, [])

    def reap(self) -> None:
        with log.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                self.workers = [pid for pid in self.workers if pid != found[0]]
                self.tell({"exited": found[0], "code": os.waitstatus_to_exitcode(found[1])})

    def tell(self, message: untyped.Message) -> None:
        with log.suppress(ConnectionError):  # `requests` ends next.
            untyped.send(self._agent, message)

    def fork(self, request: untyped.Message, descriptors: list[int]) -> bool:
        """True in the child, which has its own session, and the descriptors where the request wants them."""
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            self.tell({"error": error.strerror})
        else:
            if pid == 0:
                self.leave(parent)
                self.take_up(request, descriptors)
                return True
            self.announce(pid, request)
        for descriptor in descriptors:
            os.close(descriptor)
        return False

    def announce(self, pid: int, request: untyped.Message) -> None:
        if "local_rank" in request:
            self.workers.append(pid)
        self.tell({"pid": pid})

    def leave(self, parent: int) -> None:
        """In a new child."""
        os.setsid()
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        signal.set_wakeup_fd(self._former_wakeup)
        signal.signal(signal.SIGCHLD, self._former_handler or signal.SIG_DFL)
        for ours in (self._agent, self._woken, self._wake):
            ours.close()

    def take_up(self, request: untyped.Message, descriptors: list[int]) -> None:
        # In a fork that was made ahead, they may have arrived on each other's targets.
        above = max(request["targets"], default=0) + 1
        moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
        for descriptor in descriptors:
            os.close(descriptor)
        for descriptor, target in zip(moved, request["targets"], strict=True):
            os.dup2(descriptor, target)
            os.close(descriptor)
        if cpus := request.get("cpus"):
            _bind_threads(cpus)
        if not request["signals_blocked"]:
            prctl(PR_SET_PTRACER, request["agent"])  # Or Yama would keep the agent's py-spy from our stack.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, BLOCKED_SIGNALS)


def _bind_threads(cpus: list[int]) -> None:
    """Binds every thread, since a library's fork handler may have started some. Later ones inherit it."""
    try:
        for thread in os.listdir("/proc/self/task"):
            with log.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
    except OSError as error:  # The job's control group has lost these CPUs since they were chosen.
        print(f"reconvene: --numa-binding leaves a worker unbound: {error.strerror}", file=sys.stderr)
