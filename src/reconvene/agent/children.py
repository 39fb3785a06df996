"""The agent's side of the keeper and the incubator: asking for processes, and hearing of their end."""

import asyncio
import collections
import contextlib
import os
import socket
import subprocess
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import psutil

from reconvene.errors import LauncherError
from reconvene.processes import link, python_calling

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
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, signum)

    def signal_group(self, signum: int) -> bool:
        """False if no process is left in the group. Only for a group that is known to be ours still."""
        try:
            os.killpg(self.pid, signum)
        except (ProcessLookupError, PermissionError):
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
        self._answers: collections.deque[asyncio.Future[link.Message | None]] = collections.deque()
        self._children: dict[int, Child] = {}
        self.gone = False
        self.on_lost: Callable[[ParentGone], None] = lambda _: None
        self._loop.add_reader(connection, self._read)

    async def ask(
        self, request: link.Message, descriptors: Iterable[int] = (), deadline: float | None = ANSWER_DEADLINE
    ) -> link.Message:
        answer: asyncio.Future[link.Message | None] = self._loop.create_future()
        try:
            link.send(self._socket, request, list(descriptors))
            self._answers.append(answer)
            async with asyncio.timeout(deadline):
                message = await asyncio.shield(answer)
        except OSError:
            self.close()
            message = None
        if message is None:
            raise self._gone()
        return message

    async def fork(self, request: link.Message, descriptors: Mapping[int, int], *, shielded: bool) -> Child:
        """`descriptors` maps the child's numbers to ours. A shielded child ignores all but SIGKILL."""
        answer = await self.ask(
            {**request, "targets": list(descriptors), "shielded": shielded, "agent": os.getpid()},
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
            message, _ = link.receive(self._socket)
        except (EOFError, TimeoutError):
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


class Keeper(ParentLink):
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_calling("reconvene.processes.keeper", f"main({theirs.fileno()})"),
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.pid = self._process.pid
        super().__init__("keeper", ours)

    async def execute(
        self,
        argv: list[str],
        environment: Mapping[str, str],
        descriptors: Mapping[int, int],
        *,
        shielded: bool,
        folder: str | None,
        cpus: list[int] | None = None,
    ) -> Child:
        request = {"argv": argv, "environment": dict(environment), "folder": folder, "cpus": cpus}
        return await self.fork(request, descriptors, shielded=shielded)

    async def sweep(self, spare: Iterable[int]) -> list[int]:
        """End all descendants but these. Returns those that cannot be killed."""
        survivors: list[int] = (await self.ask({"spare": list(spare)}))["survivors"]
        return survivors

    def process_groups(self) -> set[int]:
        groups = set()
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(ProcessLookupError):
                    groups.add(os.getpgid(process.pid))
        return groups

    def dismiss(self) -> None:
        """It ends whatever is left, and then itself."""
        self.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(ANSWER_DEADLINE)
