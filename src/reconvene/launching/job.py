"""One job on a resident agent, as its caller sees it: the latest news of each rank, and the outcome."""

import contextlib
import ctypes
import functools
import os
import select
import selectors
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import msgspec
import psutil

from reconvene import log
from reconvene._compat.linux import IS_LINUX
from reconvene.errors import LAUNCHER_FAILED
from reconvene.ipc import untyped
from reconvene.launching import rank_protocol, serialization
from reconvene.launching.daemon_pool import CallerConsole, DaemonProcess
from reconvene.launching.payload import Payload, Raised
from reconvene.launching.rank_protocol import RankPhase
from reconvene.membership.model import Outcome
from reconvene.reasons import Code

RANK_SCRIPT = os.path.join(os.path.dirname(__file__), "boot", "reconvene_rank.py")
# Selectors refuse a longer wait.
LONGEST_WAIT = 86400.0


@dataclass(eq=False)
class RankHandle:
    number: int
    local_rank: int
    pid: int
    process: psutil.Process | None
    line: socket.socket
    error_file: str
    world_size: int
    stack_file: BinaryIO = field(default_factory=serialization.nameless_file)
    phase: RankPhase = RankPhase.LOADING
    result: BinaryIO | None = None
    raised: Raised | None = None
    exception: BinaryIO | None = None
    exit_code: int | None = None
    was_stopped: bool = False
    """It was still there when the job was told to stop."""
    calls_for: int | None = None
    """The fault whose moment it has reached."""

    @property
    def is_alive(self) -> bool:
        return self.exit_code is None

    @property
    def has_skipped(self) -> bool:
        return self.raised is not None and self.raised.is_minor

    def open_result(self) -> Any:
        try:
            return self.result and serialization.unpack(self.result)
        except Exception as error:
            raise TypeError(
                f"the result of rank {self.number} cannot be opened in the caller: {error!r}"
            ) from error

    def signal(self, signum: int) -> None:
        if self.process and self.is_alive:
            with log.suppress(psutil.Error):
                self.process.send_signal(signum)

    def signal_main_thread(self, signum: int) -> None:
        """Makes that thread take the signal before it runs on. If another took it, the script could."""
        if not IS_LINUX:
            self.signal(signum)
        elif self.process and self.is_alive and self.process.is_running():
            ctypes.CDLL(None).tgkill(self.process.pid, self.process.pid, signum)

    def answer(self, message: untyped.Message, files: Sequence[BinaryIO] = ()) -> None:
        with log.suppress(OSError):  # We hear of its exit next.
            rank_protocol.send(self.line, message, files)

    def let_pass(self, phase: RankPhase, **orders: Any) -> None:
        self.phase = phase
        self.answer(orders)

    def close(self) -> None:
        self.line.close()
        for file in filter(None, (self.stack_file, self.result, self.exception)):
            file.close()


class Job:
    def __init__(self, resident: DaemonProcess, console: CallerConsole, payload: Payload | None) -> None:
        self.ranks: dict[int, RankHandle] = {}
        """By local rank: the latest process in each place."""
        self.outcome: Outcome | None = None
        self.refusal = ""
        self.is_stopping = False
        self._ranks_move = False
        self._resident = resident
        self._console = console
        self._payload = payload
        self._selector = selectors.DefaultSelector()
        self._selector.register(resident.socket, selectors.EVENT_READ, self._hear_agent)
        for which, pipe in resident.pipes.items():
            self._selector.register(pipe, selectors.EVENT_READ, functools.partial(self._pass_on, which))

    def start(
        self,
        argv: Sequence[str],
        variables: Mapping[str, str],
        *,
        grace: float,
        excuse: bool,
        options: Mapping[str, object] | None = None,
        policy: Mapping[str, object] | None = None,
        **settings: object,
    ) -> None:
        """With `excuse`, the agent takes every exit for a success, and it is for us to stop the job.

        `options` are flags' values that need no parsing. `policy` and `settings` are fields of `Policy` and
        `Config` that no flag sets.
        """
        self._resident.grace, self._ranks_move = grace, not excuse
        flags = [f"--shutdown-timeout={grace}"]
        if self._payload:
            flags.append(f"--preload={','.join(self._payload.preload)}")
        job = {"argv": [*flags, *argv], "variables": dict(variables), "excuse": excuse}
        job |= {"options": dict(options or {}), "policy": dict(policy or {}), "settings": settings}
        self._order({**job, "folder": os.getcwd(), "path": [os.path.abspath(entry) for entry in sys.path]})

    def step(self, timeout: float | None) -> None:
        """Waits for news, and takes at most one message from the agent."""
        for key, _ in self._selector.select(timeout and min(max(timeout, 0), LONGEST_WAIT)):
            if key.fd in self._selector.get_map():
                key.data()

    def open_barriers(self, *, after_the_function: bool) -> None:
        """For a caller that has no rank wait for another before the function, and plans no faults."""
        for rank in self.ranks.values():
            if rank.phase is RankPhase.READY:
                rank.let_pass(RankPhase.RUNNING, faults=[])
            elif rank.phase is RankPhase.RETURNED and after_the_function:
                rank.let_pass(RankPhase.LEAVING)

    def excuse(self) -> None:
        self._order({"excuse": True})

    def stop(self, signum: int = signal.SIGTERM) -> None:
        self.is_stopping = True
        for rank in self.ranks.values():
            rank.was_stopped |= rank.is_alive
        self._order({"stop": signum})

    def close(self) -> None:
        self._selector.close()
        for rank in self.ranks.values():
            rank.close()

    def _order(self, order: untyped.Message) -> None:
        with log.suppress(ConnectionError):  # We read of that next.
            untyped.send(self._resident.socket, order)

    def _pass_on(self, which: int) -> None:
        if not self._resident.pass_on(which, self._console):
            self._selector.unregister(self._resident.pipes[which])

    def _hear_agent(self) -> None:
        try:
            message, descriptors = untyped.receive(self._resident.socket)
        except EOFError as error:
            log.swallowed(error)
            message = {
                "ended": {
                    "status": LAUNCHER_FAILED,
                    "reason": msgspec.to_builtins(Code.TEXT(text="the agent's process has ended")),
                }
            }
        match message:
            case {"started": pid, "local_rank": local_rank, "variables": variables}:
                self._admit(pid, local_rank, variables, socket.socket(fileno=descriptors[0]))
            case {"exited": pid, "code": code}:
                for rank in (rank for rank in self.ranks.values() if rank.pid == pid):
                    self._hang_up(rank)
                    rank.exit_code = code
            case {"refused": reason}:
                self.refusal = reason
            case {"ended": outcome}:
                self.outcome = msgspec.convert(outcome, Outcome)
                # An agent that was stopped during its imports has half an fork server.
                self._resident.is_fit &= bool(self.ranks) and self.outcome.status != LAUNCHER_FAILED
                for which in self._resident.pipes:
                    self._resident.pass_on(which, self._console)

    def _admit(self, pid: int, local_rank: int, variables: Mapping[str, str], end: socket.socket) -> None:
        if former := self.ranks.get(local_rank):
            self._hang_up(former)
            former.close()
        process = None
        with log.suppress(psutil.Error):
            process = psutil.Process(pid)
        end.setblocking(True)
        number, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
        rank = RankHandle(number, local_rank, pid, process, end, variables["TORCHELASTIC_ERROR_FILE"], size)
        rank.was_stopped = self.is_stopping
        self.ranks[local_rank] = rank
        self._selector.register(end, selectors.EVENT_READ, functools.partial(self._hear, rank))

    def _hang_up(self, rank: RankHandle) -> None:
        """After its last words."""
        while self._hear(rank):
            pass
        self._close_line(rank)

    def _close_line(self, rank: RankHandle) -> None:
        if rank.line.fileno() >= 0:
            self._selector.unregister(rank.line)
            rank.line.close()

    def _hear(self, rank: RankHandle) -> bool:
        if not _is_readable(rank.line):
            return False
        try:
            message, files = rank_protocol.receive(rank.line)
        except EOFError as error:
            log.swallowed(error)
            self._close_line(rank)
            return False
        match message:
            case {"hello": _} if self._payload:
                rank.answer({}, [*self._payload.files, rank.stack_file])
            case {"phase": RankPhase.RETURNED, "rank": number, "size": size}:
                rank.phase, rank.result = RankPhase.RETURNED, files[0]
                # A recovery may have changed it, and a test may have set it to anything.
                if self._ranks_move and str(number).isdigit() and str(size).isdigit():
                    rank.number, rank.world_size = int(number), int(size)
            case {"phase": phase}:
                rank.phase = RankPhase(phase)
            case {"raised": _}:
                with files[0] as report:
                    rank.raised, rank.exception = serialization.unpack(report), files[1]
            case {"strike": number}:
                rank.calls_for = number
            case {"ask": _}:
                _serve(rank, files[0])
        return True


def _is_readable(end: socket.socket) -> bool:
    if end.fileno() < 0:
        return False
    waiting = select.poll()
    waiting.register(end, select.POLLIN)
    return bool(waiting.poll(0))


def _serve(rank: RankHandle, question: BinaryIO) -> None:
    with contextlib.ExitStack() as cleanup:
        answers = []
        with log.suppress(Exception), question:  # The rank goes on without an answer.
            function, arguments = serialization.unpack(question)
            answers.append(cleanup.enter_context(serialization.pack(function(*arguments))))
        rank.answer({}, answers)
