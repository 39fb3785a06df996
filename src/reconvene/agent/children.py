"""The agent's side of the reaper and the fork server: asking for processes, and hearing of their end."""

import asyncio
import collections
import os
import socket
import subprocess
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import psutil

from reconvene import log
from reconvene.errors import LauncherError
from reconvene.forkserver import reaper
from reconvene.ipc import untyped
from reconvene.ipc.commands import python_command

ANSWER_DEADLINE = 60.0
SEND_DEADLINE = 10.0


@dataclass(frozen=True)
class Child:
    pid: int
    exit_code: asyncio.Future[int]

    async def wait(self) -> int:
        return await asyncio.shield(self.exit_code)

    def signal(self, signum: int) -> None:
        """To it alone."""
        if not self.exit_code.done():
            with log.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, signum)

    def signal_group(self, signum: int) -> bool:
        """False if no process is left in the group. Only for a group that is known to be ours still."""
        try:
            os.killpg(self.pid, signum)
        except (ProcessLookupError, PermissionError) as error:
            log.swallowed(error)
            self.signal(signum)  # It may be too young to have a group.
            return not self.exit_code.done()
        return True


class ParentGone(LauncherError):
    pass


class ParentLink:
    """Answers come in the order of the requests. Exits come at any time."""

    def __init__(self, name: str, connection: socket.socket) -> None:
        self._name = name
        self._socket = connection
        self._socket.settimeout(SEND_DEADLINE)
        self._loop = asyncio.get_running_loop()
        self._answers: collections.deque[asyncio.Future[untyped.Message | None]] = collections.deque()
        self._children: dict[int, Child] = {}
        self.gone = False
        self.on_lost: Callable[[ParentGone], None] = lambda _: None
        self._loop.add_reader(connection, self._read)

    async def ask(
        self,
        request: untyped.Message,
        descriptors: Iterable[int] = (),
        deadline: float | None = ANSWER_DEADLINE,
    ) -> untyped.Message:
        answer: asyncio.Future[untyped.Message | None] = self._loop.create_future()
        try:
            untyped.send(self._socket, request, list(descriptors))
            self._answers.append(answer)
            async with asyncio.timeout(deadline):
                message = await asyncio.shield(answer)
        except OSError as error:
            log.swallowed(error)
            self.close()
            message = None
        if message is None:
            raise self._gone()
        return message

    async def fork(
        self, request: untyped.Message, descriptors: Mapping[int, int], *, signals_blocked: bool
    ) -> Child:
        """`descriptors` maps the child's numbers to ours. A signals_blocked child ignores all but SIGKILL."""
        answer = await self.ask(
            {
                **request,
                "targets": list(descriptors),
                "signals_blocked": signals_blocked,
                "agent": os.getpid(),
            },
            descriptors.values(),
        )
        if "error" in answer:
            raise LauncherError(f"cannot start a process: {answer['error']}")
        child: Child = answer["child"]
        return child

    def close(self) -> None:
        if self.gone:
            return
        self.gone = True
        self._loop.remove_reader(self._socket)
        self._socket.close()
        while self._answers:
            self._answers.popleft().set_result(None)
        for child in self._children.values():
            child.exit_code.set_result(-9)  # The kernel kills them with their parent.

    def _gone(self) -> ParentGone:
        return ParentGone(f"the {self._name} process has ended or does not answer")

    def _read(self) -> None:
        try:
            message, _ = untyped.receive(self._socket)
        except (EOFError, TimeoutError) as error:
            log.swallowed(error)
            self.on_lost(self._gone())
            self.close()
            return
        if "exited" in message:
            if child := self._children.pop(message["exited"], None):
                child.exit_code.set_result(message["code"])
            return
        if "pid" in message:
            message["child"] = self._children[message["pid"]] = Child(
                message["pid"], self._loop.create_future()
            )
        self._answers.popleft().set_result(message)


class Reaper(ParentLink):
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_command(reaper.main, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.pid = self._process.pid
        super().__init__("reaper", ours)

    async def execute(
        self,
        argv: list[str],
        environment: Mapping[str, str],
        descriptors: Mapping[int, int],
        *,
        signals_blocked: bool,
        folder: str | None,
        cpus: list[int] | None = None,
    ) -> Child:
        request = {"argv": argv, "environment": dict(environment), "folder": folder, "cpus": cpus}
        return await self.fork(request, descriptors, signals_blocked=signals_blocked)

    async def sweep(self, spare: Iterable[int]) -> list[int]:
        """End all descendants but these. Returns those that cannot be killed."""
        survivors: list[int] = (await self.ask({"spare": list(spare)}))["survivors"]
        return survivors

    def process_groups(self) -> set[int]:
        groups = set()
        with log.suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                with log.suppress(ProcessLookupError):
                    groups.add(os.getpgid(process.pid))
        return groups

    def dismiss(self) -> None:
        """It ends whatever is left, and then itself."""
        self.close()
        with log.suppress(subprocess.TimeoutExpired):
            self._process.wait(ANSWER_DEADLINE)
