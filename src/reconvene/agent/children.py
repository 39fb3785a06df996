"""The agent's side of the spawn protocol, by which it asks for processes and hears of their end."""

import asyncio
import collections
import functools
import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import psutil

from reconvene import log
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, prctl, process_identity
from reconvene.agent import inheritance, kept_servers
from reconvene.errors import LauncherError
from reconvene.forkserver import reaper
from reconvene.ipc import framing
from reconvene.ipc import spawn_protocol as protocol
from reconvene.ipc.commands import python_command
from reconvene.ipc.folder_list import FolderList

logger = log.get_logger(__name__)

ANSWER_DEADLINE = 60.0
SEND_DEADLINE = 10.0
SHELL = "/bin/sh"
# The reaper's parent. Its commands are in variables, so that `pkill -f` for reconvene or Python spares it.
_GUARD = 'trap : HUP INT QUIT TERM USR1 USR2; eval "$REAPER" || eval "exec $NEXT"'


@dataclass(frozen=True)
class Child:
    """A process that the reaper or the fork server has started."""

    pid: int
    exit_code: asyncio.Future[int]

    async def wait(self) -> int:
        """Waits for the exit code. Cancelling this does not affect others who wait."""
        return await asyncio.shield(self.exit_code)

    def signal(self, signum: int) -> None:
        """Signals the process, but not its group, unless it has ended."""
        if not self.exit_code.done():
            with log.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, signum)

    def signal_group(self, signum: int) -> bool:
        """Signals the process's group, which must still be ours, and tells whether any of it is left."""
        try:
            os.killpg(self.pid, signum)
        except (ProcessLookupError, PermissionError) as error:
            log.swallowed(error)
            self.signal(signum)  # It may be too young to have a group.
            return not self.exit_code.done()
        return True


# The reply to one request, or None if the connection was closed before it came.
_Answer = asyncio.Future[protocol.Reply | Child | None]


class ParentGone(LauncherError):
    """The reaper or the fork server has ended, or does not answer."""


class ParentConnection:
    """The agent's connection to the reaper or to a fork server."""

    def __init__(self, name: str, connection: socket.socket) -> None:
        self._name = name
        self._socket = connection
        self._socket.settimeout(SEND_DEADLINE)
        self._loop = asyncio.get_running_loop()
        self._answers: collections.deque[_Answer] = collections.deque()
        self._children: dict[int, Child] = {}
        self._has_ended = asyncio.Event()
        self.gone = False
        self._loop.add_reader(connection, self._read)

    async def ask(
        self,
        request: protocol.ReaperRequest | protocol.ServerRequest,
        descriptors: Iterable[int] = (),
        deadline: float | None = ANSWER_DEADLINE,
    ) -> protocol.Reply | Child:
        """Sends a request and returns its reply, with a Child for `ChildStarted`. Raises ParentGone."""
        answer: _Answer = self._loop.create_future()
        logger.debug("to the %s: %s", self._name, type(request).__name__)  # Its fields hold variables.
        try:
            framing.send(self._socket, request, list(descriptors))
            self._answers.append(answer)
            async with asyncio.timeout(deadline):
                if reply := await asyncio.shield(answer):
                    return reply
        except OSError as error:
            log.swallowed(error)
            self.close()
        raise self._gone()

    async def spawn(
        self, request: protocol.Execute | protocol.ForkRequest, descriptors: Iterable[int]
    ) -> Child:
        """Starts a process, which gets these descriptors under the numbers in the request's `targets`."""
        reply = await self.ask(request, descriptors)
        if isinstance(reply, protocol.ForkFailed):
            raise LauncherError(f"cannot start a process: {reply.error}")
        assert isinstance(reply, Child)
        return reply

    async def watch(self) -> None:
        """Waits until the process has ended by itself, and then raises ParentGone."""
        await self._has_ended.wait()
        raise self._gone()

    def detach(self) -> socket.socket:
        """Returns the connection for another agent, and closes this one's use of it."""
        connection = self._socket.dup()
        self.close()
        return connection

    def close(self) -> None:
        """Closes the connection, fails the open requests, and counts all children as killed."""
        if self.gone:
            return
        self.gone = True
        self._loop.remove_reader(self._socket)
        self._socket.close()
        while self._answers:
            self._answers.popleft().set_result(None)
        for child in self._children.values():
            child.exit_code.set_result(-signal.SIGKILL)  # The kernel kills them with their parent.

    def _gone(self) -> ParentGone:
        return ParentGone(f"the {self._name} process has ended or does not answer")

    def _read(self) -> None:
        reply: protocol.Reply
        try:
            reply, _ = framing.receive(self._socket, protocol.Reply)
        except (EOFError, TimeoutError) as error:
            log.swallowed(error)
            self._has_ended.set()  # First, so that this is the job's cause, and not its children's deaths.
            self.close()
            return
        logger.debug("from the %s: %.100s", self._name, reply)
        match reply:
            case protocol.ChildExited(pid, code):
                if child := self._children.pop(pid, None):
                    child.exit_code.set_result(code)
            case protocol.ChildStarted(pid):  # Noted at once, as its exit may be the next message.
                self._children[pid] = Child(pid, self._loop.create_future())
                self._answers.popleft().set_result(self._children[pid])
            case _:
                self._answers.popleft().set_result(reply)


class Reaper(ParentConnection):
    """The agent's connection to a reaper, which it has started or has taken from an earlier launch."""

    def __init__(
        self,
        connection: socket.socket,
        pid: int,
        folders: FolderList,
        process: subprocess.Popen[bytes] | None,
    ) -> None:
        super().__init__("reaper", connection)
        self.pid = pid
        """The ancestor of all that the reaper starts."""
        self.folders = folders
        """The folders that the reaper removes if the agent is killed."""
        self._process = process
        self._identity = process_identity(pid)
        self._is_kept = False

    @classmethod
    def start(cls, environment: Mapping[str, str], *, may_be_kept: bool) -> Self:
        """Starts one. If it may be kept, it gets no stream, folder or secret of ours to hold on to."""
        folders, streams = FolderList(), subprocess.DEVNULL if may_be_kept else None
        if may_be_kept:
            environment = inheritance.reapers_variables(environment)
        ours, theirs = socket.socketpair()
        sender, delivery = socket.socketpair()
        with theirs, sender, delivery:
            # If it were inherited, the shell would keep it open, and hide the reaper's death.
            socket.send_fds(sender, [b"\0"], [theirs.fileno()])
            descriptors = (delivery.fileno(), folders.descriptor)
            command = python_command(reaper.main, *descriptors)
            if os.path.exists(SHELL):  # A minimal container has none.
                take_over = python_command(reaper.take_over, folders.descriptor)
                environment = {**environment, "REAPER": shlex.join(command), "NEXT": shlex.join(take_over)}
                command = [SHELL, "-c", _GUARD]
            process = subprocess.Popen(
                command,
                stdin=streams,
                stdout=streams,
                stderr=streams,
                cwd="/" if may_be_kept else None,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,
                preexec_fn=functools.partial(prctl, PR_SET_CHILD_SUBREAPER, 1),
            )
        return cls(ours, process.pid, folders, process)

    @classmethod
    def taken(cls, handover: kept_servers.Handover) -> Self:
        """Returns the connection to one that was kept."""
        return cls(handover.reaper, handover.reaper_pid, FolderList(handover.folders), None)

    async def keep(self, request: protocol.KeepServer, descriptors: Iterable[int]) -> str:
        """Has it stay for a later launch. Returns why it cannot, or else ""."""
        reply = await self.ask(request, descriptors)
        assert isinstance(reply, protocol.Resting)
        self._is_kept = not reply.problem
        return reply.problem

    async def sweep(self, keep: Iterable[int]) -> list[int]:
        """Ends all descendants but these. Returns those that cannot be killed."""
        reply = await self.ask(protocol.Sweep(list(keep)))
        assert isinstance(reply, protocol.Swept)
        return reply.survivors

    def adopt(self, pid: int) -> Child:
        """Returns a living process that is the reaper's child, perhaps as an orphan."""
        return self._children.setdefault(pid, Child(pid, self._loop.create_future()))

    def process_groups(self) -> dict[int, list[psutil.Process]]:
        """Returns all descendants, by their process group."""
        groups: dict[int, list[psutil.Process]] = {}
        with log.suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                with log.suppress(ProcessLookupError):
                    groups.setdefault(os.getpgid(process.pid), []).append(process)
        return groups

    def dismiss(self) -> None:
        """Has the reaper end whatever is left, and waits for it to exit, unless it is kept."""
        if self._is_kept:
            os.close(self.folders.descriptor)  # The next launch may be writing its own list there.
        else:
            self.folders.close()
        self.close()
        if self._process and self._is_kept:
            self._process.returncode = 0  # Or `subprocess` would warn that it still runs.
        elif self._process:
            with log.suppress(subprocess.TimeoutExpired):
                self._process.wait(ANSWER_DEADLINE)
        elif self._identity and not self._is_kept:
            kept_servers.wait_until_ended([self._identity], ANSWER_DEADLINE)
