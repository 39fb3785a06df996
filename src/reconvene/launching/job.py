"""One job on an agent daemon, as its caller sees it: the latest news of each rank, and the outcome."""

import contextlib
import dataclasses
import functools
import math
import os
import select
import selectors
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import psutil

from reconvene import log
from reconvene.agent.daemon_protocol import (
    FromDaemon,
    Refusal,
    StartJob,
    StopJob,
    WorkerExited,
    WorkerStarted,
)
from reconvene.errors import LAUNCHER_FAILED
from reconvene.ipc import framing
from reconvene.ipc.status_file import StatusReader
from reconvene.launching import daemon_pool, rank_protocol, serialization
from reconvene.launching.daemon_pool import CallerConsole, DaemonProcess
from reconvene.launching.payload import Payload
from reconvene.launching.rank_handle import RankHandle
from reconvene.launching.rank_protocol import RankPhase, Reply, now
from reconvene.membership.model import STORE_RANK, Failure, Outcome
from reconvene.reasons import Code
from reconvene.spec import Command, JobSpec

# The command of every job whose ranks run a payload.
RANK_COMMAND = Command(os.path.join(os.path.dirname(__file__), "boot", "reconvene_rank.py"))
# Selectors refuse a longer wait.
LONGEST_WAIT = 86400.0

logger = log.get_logger(__name__)


class JobRefused(ValueError):
    """The agent cannot run the job as specified."""


@contextlib.contextmanager
def start_job(
    spec: JobSpec,
    variables: Mapping[str, str],
    payload: Payload | None,
    console: CallerConsole,
    *,
    shared: bool = True,
) -> Iterator["JobHandle"]:
    """Starts a job with the caller's folder and path. One that still runs at the block's end is stopped.

    Unless `shared` is off, the daemon may come from an earlier job and stay for a later one.
    """
    import_path = tuple(map(os.path.abspath, sys.path))
    spec = dataclasses.replace(
        spec,
        command=dataclasses.replace(spec.command, folder=os.getcwd(), import_path=import_path),
        preload=tuple(payload.preload) if payload else (),
        limits_threads=False,  # That is a rule of the command line alone.
    )
    with (
        daemon_pool.borrowed(console, spec.shutdown_timeout or 0, shared=shared) as daemon,
        contextlib.closing(JobHandle(daemon, spec, payload, console)) as job,
    ):
        daemon.send(StartJob(spec, dict(variables)))
        yield job


class JobHandle:
    """A job that has been started. Its news and output are read only during `run_until`."""

    def __init__(
        self, daemon: DaemonProcess, spec: JobSpec, payload: Payload | None, console: CallerConsole
    ) -> None:
        self.spec = spec
        self.outcome: Outcome | None = None
        self.is_stopping = False
        self._ranks: dict[int, RankHandle] = {}
        self._takes_replacements = True
        self._unanswered: list[socket.socket] = []
        """The connections of replacements that came too late. They wait on these until they are stopped."""
        self._daemon = daemon
        self._payload = payload
        self._console = console
        self._selector = selectors.DefaultSelector()
        self._selector.register(daemon.socket, selectors.EVENT_READ, self._read_daemon)
        for which, pipe in daemon.pipes.items():
            self._selector.register(pipe, selectors.EVENT_READ, functools.partial(self._pass_on, which))

    @property
    def ranks(self) -> list[RankHandle]:
        """Returns the latest process of each local rank, in that order."""
        return [rank for _, rank in sorted(self._ranks.items())]

    @property
    def has_launcher_failed(self) -> bool:
        """Tells whether the job has ended for a failure of ours. A rank may exit with that status too."""
        if not self.outcome or self.outcome.status != LAUNCHER_FAILED:
            return False
        return self.outcome.cause is None or self.outcome.cause.rank == STORE_RANK

    def run_until(
        self,
        is_done: Callable[[], object] = lambda: False,
        *,
        act: Callable[[], float | None] = lambda: None,
        timeout: float = math.inf,
    ) -> None:
        """Follows the job until it has an outcome, `is_done()` holds, or the time is up.

        `act` is called before each wait for news, and may return how many seconds that wait can last. A wait
        takes at most one message from the daemon. Raises JobRefused if the job cannot run.
        """
        give_up = now() + timeout
        while not (self.outcome or is_done()) and now() < give_up:
            patience = act()
            wait = min(LONGEST_WAIT if patience is None else patience, LONGEST_WAIT, give_up - now())
            for key, _ in self._selector.select(max(wait, 0)):
                if key.fd in self._selector.get_map():
                    key.data()

    def open_barriers(self, *, after_function: bool = True) -> None:
        """Lets each rank begin without waiting for the others, and with `after_function` also leave."""
        for rank in self._ranks.values():
            rank.let_begin()
            if after_function:
                rank.let_leave()

    def stop(self, signum: int = signal.SIGTERM, *, after: float = 0.0) -> None:
        """Ends the job. Ranks get the signal unless they end by themselves within `after` seconds."""
        self.is_stopping = True
        if after:  # The agent may be restarting already, and a new process must not hide a failed one.
            self._takes_replacements = False
        self._daemon.send(StopJob(signum, after))

    def close(self) -> None:
        """Closes the ranks' connections and files."""
        self._selector.close()
        for rank in self._ranks.values():
            rank.close()
        for connection in self._unanswered:
            connection.close()

    def _pass_on(self, which: int) -> None:
        if not self._daemon.pass_on(which, self._console):
            self._selector.unregister(self._daemon.pipes[which])

    def _read_daemon(self) -> None:
        message: FromDaemon
        try:
            message, descriptors = framing.receive(self._daemon.socket, FromDaemon)
        except EOFError as error:
            log.swallowed(error)
            reason = Code.AGENT_FAILED(node="the agent", error="its process has ended")
            message = Outcome(LAUNCHER_FAILED, reason)
        match message:
            case WorkerStarted():
                self._add_rank(message, socket.socket(fileno=descriptors[0]))
            case WorkerExited() if rank := self._rank_with(message.pid):
                logger.debug("%s", message)
                self._hang_up(rank)
                rank.exit_code, rank.was_stopped = message.exit_code, message.was_stopped
            case Failure() if rank := self._rank_with(message.pid):
                # Where the agent acts on failures, one whose connections broke is healed or stopped.
                if not (message.alive and self.spec.policy.ends_at_first_failure):
                    rank.failure = message
            case Refusal(text):
                self._daemon.is_reusable = True
                raise JobRefused(text)
            case Outcome(status):
                logger.info("the job has ended with status %d", status)
                self.outcome = message
                # An agent that was stopped during its imports leaves its fork server half loaded.
                self._daemon.is_reusable = bool(self._ranks) and not self.has_launcher_failed
                for which in self._daemon.pipes:
                    self._daemon.pass_on(which, self._console)

    def _rank_with(self, pid: int) -> RankHandle | None:
        return next((rank for rank in self._ranks.values() if rank.pid == pid), None)

    def _add_rank(self, started: WorkerStarted, connection: socket.socket) -> None:
        logger.debug("%s", started)
        if former := self._ranks.get(started.local_rank):
            if not self._takes_replacements:
                self._unanswered.append(connection)
                return
            self._hang_up(former)
            former.close()
        process = None
        with log.suppress(psutil.Error):
            process = psutil.Process(started.pid)
        connection.setblocking(True)
        rank = self._ranks[started.local_rank] = RankHandle(
            started.rank, started.local_rank, started.world_size, started.pid, process, connection
        )
        rank.status_file = StatusReader(started.status_file)
        self._selector.register(connection, selectors.EVENT_READ, functools.partial(self._read_rank, rank))

    def _hang_up(self, rank: RankHandle) -> None:
        """Reads a rank's last messages, and closes its connection."""
        while self._read_rank(rank):
            pass
        self._disconnect(rank)

    def _disconnect(self, rank: RankHandle) -> None:
        if rank.connection.fileno() >= 0:
            self._selector.unregister(rank.connection)
            rank.connection.close()

    def _read_rank(self, rank: RankHandle) -> bool:
        """Handles one message from a rank, and tells whether there was one."""
        if not _is_readable(rank.connection):
            return False
        try:
            message, files = rank_protocol.receive(rank.connection, rank_protocol.ToCaller)
        except EOFError as error:
            log.swallowed(error)
            self._disconnect(rank)
            return False
        logger.debug("rank %d: %s", rank.number, message)
        match message:
            case rank_protocol.Reached(RankPhase.LOADING) if self._payload:
                rank.send(Reply(), [*self._payload.files, rank.stack_file])
            case rank_protocol.Reached(phase):
                rank.phase = phase
            case rank_protocol.Returned(rank_and_size):
                rank.phase, rank.result = RankPhase.RETURNED, files[0]
                if rank_and_size:
                    rank.number, rank.world_size = rank_and_size
            case rank_protocol.ErrorReport():
                with files[0] as report:
                    rank.raised, rank.exception = serialization.unpack(report), files[1]
            case rank_protocol.FaultDue(index):
                rank.due_fault = index
            case rank_protocol.Question():
                _answer(rank, files[0])
        return True


def _is_readable(connection: socket.socket) -> bool:
    if connection.fileno() < 0:
        return False
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    return bool(waiting.poll(0))


def _answer(rank: RankHandle, question: BinaryIO) -> None:
    with contextlib.ExitStack() as cleanup:
        answers = []
        with log.suppress(Exception), question:  # The rank goes on without an answer.
            function, arguments = serialization.unpack(question)
            answers.append(cleanup.enter_context(serialization.pack(function(*arguments))))
        rank.send(Reply(), answers)
