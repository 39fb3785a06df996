"""A worker's connection to its agent, and the thread that listens on it."""

import contextlib
import dataclasses
import functools
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from reconvene import log
from reconvene._compat import cpython
from reconvene.diagnosis.frames import COLLECTIVES
from reconvene.ipc import framing
from reconvene.ipc import worker_protocol as to_worker
from reconvene.ipc.worker_protocol import ExitAction, JoinMode, RankAssignment, WorkerStatus
from reconvene.worker import threads

T = TypeVar("T")

LOOK_EVERY = 0.5
VERDICT_DEADLINE = 10.0

# Saves the last commit, given whether the job ends, and holds further commits back until its block is left.
Saver = Callable[[bool], contextlib.AbstractContextManager[object]]


@dataclasses.dataclass
class Orders:
    """What the agent has said about one generation."""

    mode: JoinMode
    assignment: RankAssignment
    ended: bool = False
    stop: bool = False
    save: bool = False
    releases: int = 0


class AgentClient:
    def __init__(self, variable: str, changed: threading.Condition, **status: Any) -> None:
        address, _, key = variable.partition("/")
        self._changed = changed
        self._socket = framing.LifelongSocket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._sending = threading.RLock()
        self.exit_status: int | None = None
        self.announcement = ""
        self._trainer = threading.get_ident()
        self.status = WorkerStatus(**status)
        self.first: Orders | None = None
        """Those with whose variables this worker was started."""
        self.latest: Orders | None = None
        self.current: Orders | None = None
        """Of the generation that this worker is in."""
        self.on_order: Callable[[Orders], None] = lambda _: None
        self.unfinished_operation: Callable[[int], object] = lambda _: None
        """Given the script's thread, it tells one collective from another, wherever that is waited for."""
        self._saver: Saver = contextlib.nullcontext
        self._go_ons = 0
        self._verdicts: list[ExitAction] = []
        self._asking = threading.Lock()
        try:
            self._socket.connect(f"\0{address}")
            framing.send(self._socket, to_worker.Identify(key))
            # The agent holds this ready, so the wait is only for its event loop.
            self.checkpoint_signal = framing.receive(self._socket, to_worker.Welcome)[0].checkpoint_signal
        except (OSError, EOFError):
            self._socket.close()
            raise ConnectionError(
                "cannot reach this worker's agent; call it in one process of each worker, "
                "in the agent's network namespace"
            ) from None
        self.update_status()
        threads.start_thread("reconvene-link", self._listen)

    def update_status(self, **changes: Any) -> None:
        with self._sending, log.suppress(OSError):
            self.status = dataclasses.replace(self.status, **changes)
            framing.send(self._socket, self.status)

    def wait_for(self, condition: Callable[[], T | None]) -> T:
        """With no deadline: the agent keeps those, says what the wait is for, and ends us if need be."""
        with self._changed:
            while not (result := condition()):
                if self.exit_status is not None:
                    raise SystemExit(self.exit_status)
                self._changed.wait()
        return result

    def next_orders(self) -> Orders:
        """Of a generation that we have not been in. It may have ended already."""
        self.current = self.wait_for(lambda: self.latest if self.latest is not self.current else None)
        self._trainer = threading.get_ident()
        return self.current

    @contextlib.contextmanager
    def saving_with(self, saver: Saver, timeout: float) -> Iterator[None]:
        """Answers the agent's orders to save the last commit, for the length of the block."""
        self._saver = saver
        self.update_status(save_timeout=timeout)
        try:
            yield
        finally:
            self._saver = contextlib.nullcontext
            self.update_status(parts_to_save=(), saves_at_stop=False)

    def ask_to_exit(self, signum: int) -> ExitAction:
        """Asks what to do before ending by this signal, or with 0 by an exception."""
        with self._asking, self._changed:
            asked = self.status.exit_requests + 1
            self.update_status(exit_requests=asked, exit_signal=signum)
            is_answered = self._changed.wait_for(lambda: len(self._verdicts) >= asked, VERDICT_DEADLINE)
            return self._verdicts[-1] if is_answered else ExitAction.SAVE

    def outlive_checkpoint_signal(self) -> None:
        """A scheduler may send it to every process. It is the agent's to act on."""
        if self.checkpoint_signal and threading.current_thread() is threading.main_thread():
            signal.signal(
                self.checkpoint_signal, signal.getsignal(self.checkpoint_signal) or (lambda *_: None)
            )

    def close_in_child(self) -> None:
        self._socket.close()

    def _listen(self) -> None:
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        blocked_at: object = None
        with log.suppress(EOFError, OSError):
            while True:
                current = self.current
                lingering = current and current.ended and self.status.left < current.assignment.generation
                if readable.poll(1000 * LOOK_EVERY if lingering else None):
                    self._on_message(framing.receive(self._socket, to_worker.ToWorker)[0])
                elif self.status.left < self.status.generation:
                    earlier = blocked_at
                    blocked_at = self.unfinished_operation(self._trainer) or self._collective_in_progress()
                    with self._sending:  # The script may have left meanwhile.
                        if (blocked_at or earlier) and self.status.left < self.status.generation:
                            self.update_status(freeing=blocked_at == earlier)

    def _on_message(self, message: to_worker.ToWorker) -> None:
        """Notes what the agent has sent, and wakes whoever waits. It runs in the connection's thread."""
        orders = self.latest
        with self._changed:
            match message:
                case to_worker.Exit(status):
                    self.exit_status = status
                case to_worker.Announcement(text):
                    self.announcement = text
                case to_worker.SaveLastCommit(ends_job):
                    number = self.status.last_saves_begun + 1
                    self.update_status(last_saves_begun=number)
                    threads.start_thread(
                        "reconvene-last-save", functools.partial(self._save_last, number, ends_job)
                    )
                case to_worker.ResumeCommits():
                    self._go_ons += 1
                case to_worker.ExitAnswer(action):
                    self._verdicts.append(action)
                case to_worker.Assign(mode, assignment):
                    self.latest = Orders(mode, assignment)
                    self.first = self.first or self.latest
                case to_worker.Interrupt() if orders:
                    orders.ended = True
                case to_worker.StopAtCommit() if orders:
                    orders.stop = True
                case to_worker.SaveAtStop() if orders:
                    orders.stop = orders.save = True
                case to_worker.AllowReturn() if orders:
                    orders.releases += 1
            self._changed.notify_all()
        if orders and orders is self.latest:
            self.on_order(orders)

    def _save_last(self, number: int, ends_job: bool) -> None:
        with contextlib.ExitStack() as holding:
            try:
                holding.enter_context(self._saver(ends_job))
            finally:
                self.update_status(last_saves_done=max(number, self.status.last_saves_done))
            with self._changed:
                self._changed.wait_for(lambda: self._go_ons >= number)  # The agent keeps the deadline.

    def _collective_in_progress(self) -> tuple[int, int] | None:
        """Returns the script's place if it is inside a collective, even one that spins, as NCCL does."""
        frame = cpython.current_frames().get(self._trainer)
        inside = frame and frame.f_code.co_filename.replace(os.sep, "/").endswith(COLLECTIVES)
        return (id(frame), frame.f_lasti) if frame and inside else None
