"""What the reaper and the fork server have in common: they fork on request, and report each exit."""

import fcntl
import os
import re
import select
import signal
import socket

from reconvene import console, log
from reconvene._compat import pydevd
from reconvene._compat.linux import PR_SET_PDEATHSIG, PR_SET_PTRACER, prctl, thread_ids
from reconvene.ipc import framing
from reconvene.ipc.spawn_protocol import ChildExited, ChildStarted, ForkFailed, Reply, Spawn

# Schedulers signal every process of a job. The agent alone decides what that means for ours.
BLOCKED_SIGNALS = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
# The descriptor on which a fork server or a saver finds its agent, and a store its listening socket.
HANDED_OVER = 3
# The name of a pre-forked process, until it becomes a worker or a store.
PREFORK_NAME = "reconvene-ahead"
# A line of `console.say` or of the debug log. The agent shows no other output of a fork server or a store.
OWN_LINE = re.compile(rb"(?:^reconvene: |%b).*\n" % re.escape(log.PREFIX.encode()), re.MULTILINE)


class Parent:
    """This process as the parent of what the agent asks for."""

    def __init__(self, agent: socket.socket) -> None:
        pydevd.stop_following()
        self.agent = agent
        self.workers: list[int] = []  # The pids of those that run, the oldest first.
        self._pid = os.getpid()
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        self._former_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._former_wakeup = signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)

    def wait_for_request(self, timeout: float | None = None) -> bool:
        """Reports exits until the agent's socket is readable. Returns False after `timeout` with no event."""
        while self._woken in (readable := select.select([self.agent, self._woken], [], [], timeout)[0]):
            self._woken.recv(4096)
            self.reap()
        return bool(readable)

    def reap(self) -> None:
        """Tells the agent of each child that has ended."""
        with log.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                self.workers = [pid for pid in self.workers if pid != found[0]]
                self.reply(ChildExited(found[0], os.waitstatus_to_exitcode(found[1])))

    def reply(self, message: Reply, descriptors_to_close: list[int] | None = None) -> None:
        """Sends a message to the agent, and closes the descriptors that came with its request."""
        with log.suppress(ConnectionError):  # The next read tells that the agent is gone.
            framing.send(self.agent, message)
        for descriptor in descriptors_to_close or ():
            os.close(descriptor)

    def reply_started(self, pid: int, request: Spawn, descriptors_to_close: list[int]) -> None:
        """Tells the agent which child has taken its request."""
        if request.is_worker:
            self.workers.append(pid)
        self.reply(ChildStarted(pid), descriptors_to_close)

    def fork(self, request: Spawn, descriptors: list[int]) -> bool:
        """Forks and replies to the request. Returns True only in the child, which is set up as was asked."""
        try:
            pid = os.fork()
        except OSError as error:
            self.reply(ForkFailed(str(error.strerror)), descriptors)
            return False
        if pid:
            self.reply_started(pid, request, descriptors)
            return False
        self.detach_child()
        set_up_child(request, descriptors)
        return True

    def detach_child(self) -> None:
        """Gives a new child a session of its own, has it die with its parent, and undoes `__init__` in it."""
        os.setsid()
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != self._pid:
            os._exit(1)
        signal.set_wakeup_fd(self._former_wakeup)
        signal.signal(signal.SIGCHLD, self._former_handler or signal.SIG_DFL)
        for ours in (self.agent, self._woken, self._wake):
            ours.close()


def set_up_child(request: Spawn, descriptors: list[int]) -> None:
    """Gives this process the descriptors, the CPUs and the signal mask that the request asks for."""
    # In a pre-forked process they may have arrived on each other's targets.
    above = max(request.targets, default=0) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, target in zip(moved, request.targets, strict=True):
        os.dup2(descriptor, target)
        os.close(descriptor)
    if request.cpus:
        _bind_threads(request.cpus)
    if request.is_worker:
        prctl(PR_SET_PTRACER, request.agent_pid)  # Or Yama would keep the agent's py-spy from our stack.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, BLOCKED_SIGNALS)


def _bind_threads(cpus: tuple[int, ...]) -> None:
    """Binds every thread, since a library's fork handler may have started some. Later ones inherit it."""
    try:
        for thread in thread_ids():
            with log.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)
    except OSError as error:  # The job's control group has lost these CPUs since they were chosen.
        console.say(f"--numa-binding leaves a worker unbound: {error.strerror}")
