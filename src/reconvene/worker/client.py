"""A worker's side of its protocol with the agent, for `rc.init`, the frameworks' callbacks and Dask's ranks.

A worker takes `next_orders`, enters that generation, and leaves it once it has ended. In between it may
`finish`, or `stop_at_commit` and then `report_saved`.
"""

import contextlib
import dataclasses
import functools
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from reconvene import log
from reconvene._compat import cpython
from reconvene.diagnosis.frames import COLLECTIVES
from reconvene.ipc import framing, status_file
from reconvene.ipc import worker_protocol as protocol
from reconvene.ipc.worker_protocol import ExitAction, WorkerPhase, WorkerRole, WorkerStatus
from reconvene.membership.leaving import Need
from reconvene.worker import threads

P = ParamSpec("P")
T = TypeVar("T")

STALL_CHECK_EVERY = 0.5
EXIT_ANSWER_DEADLINE = 10.0

# Holds commits back until its block is left, given whether the job ends.
Hold = Callable[[bool], contextlib.AbstractContextManager[object]]

logger = log.get_logger(__name__)


def has_agent() -> bool:
    """Tells whether an agent has started this process, and expects it to connect."""
    return bool(os.environ.get(protocol.LINK_VARIABLE))


def takes_fields_of(
    _: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Makes mypy check a method's keywords against the fields of a dataclass."""
    return lambda method: method


@dataclasses.dataclass
class Orders:
    """What the agent has said about one generation."""

    mode: protocol.JoinMode
    assignment: protocol.RankAssignment
    ended: bool = False
    stop: bool = False
    save: bool = False
    returns_allowed: int = 0


class AgentClient:
    """A worker's connection to its agent, and the thread that listens on it."""

    def __init__(
        self,
        caller: str,
        changed: threading.Condition,
        status: WorkerStatus,
        *,
        error: type[Exception] = RuntimeError,
        on_orders: Callable[[Orders], None] = lambda _: None,
        find_stall: Callable[[int], object] = lambda _: None,
    ) -> None:
        """Connects to the agent, or raises `error` with a text that names the `caller`.

        Each message is announced through `changed`, and then `on_orders` is called in the listening thread.
        After a generation's end, `find_stall` is given the script's thread until the worker has left. It
        returns something that stays the same for as long as one operation is stuck.
        """
        self.status = status
        self.exit_status: int | None = None
        self.announcement = ""
        self.is_node_leaving = False
        self._commit_files: protocol.CommitFilePaths | None = None
        self.first: Orders | None = None
        """The orders with whose environment this worker was started."""
        self.current: Orders | None = None
        """The orders of the generation that this worker is in."""
        self._latest: Orders | None = None
        self._changed = changed
        self._on_orders = on_orders
        self._find_stall = find_stall
        self._script_thread = threading.get_ident()
        self._hold: Hold = contextlib.nullcontext
        self._leaver = protocol.PeerHasLeft()
        self._need_of: Callable[[protocol.PeerHasLeft], Need] | None = None
        self._holds = self._resumes = 0
        self._exit_answers: list[ExitAction] = []
        self._asking = threading.Lock()
        self._sending = threading.RLock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        trains = status.role is WorkerRole.PEER
        if trains and (own := status_file.own()):
            own.record_failures()
        address, _, key = os.environ[protocol.LINK_VARIABLE].partition("/")
        try:
            self._socket.connect(f"\0{address}")
            framing.send(self._socket, protocol.Identify(key))
            # The agent holds this ready, so the wait is only for its event loop.
            signum = framing.receive(self._socket, protocol.Welcome)[0].checkpoint_signal
        except (OSError, EOFError):
            self._socket.close()
            raise error(
                f"{caller} cannot reach this worker's agent; call it in one process of each worker, "
                "in the agent's network namespace"
            ) from None
        os.register_at_fork(after_in_child=self._socket.close)
        if trains and signum and threading.current_thread() is threading.main_thread():
            # A scheduler may send the checkpoint signal to every process, but it is the agent's to act on.
            signal.signal(signum, signal.getsignal(signum) or (lambda *_: None))
        self.update_status()
        threads.start_thread("reconvene-client", self._listen)

    @takes_fields_of(WorkerStatus)
    def update_status(self, **changes: Any) -> None:
        """Changes these fields of the status, and sends it to the agent."""
        with self._sending, log.suppress(OSError):
            self.status = dataclasses.replace(self.status, **changes)
            logger.debug("sending phase %s, and changes to %s", self.status.phase, [*changes])
            framing.send(self._socket, self.status)

    def next_orders(self) -> Orders:
        """Waits for the orders of a generation that is new to this worker. It may have ended already."""
        self.current = self._wait_for(lambda: self._latest if self._latest is not self.current else None)
        self._script_thread = threading.get_ident()
        logger.info("assigned to generation %d (%s)", self.current.assignment.generation, self.current.mode)
        return self.current

    @takes_fields_of(WorkerStatus)
    def enter_generation(self, **changes: Any) -> None:
        """Reports that this worker has taken its rank in the generation of its current orders."""
        generation = self._orders.assignment.generation
        self.update_status(generation=generation, finishes=0, lost_peer_error="", departure=None, **changes)

    @takes_fields_of(WorkerStatus)
    def leave_generation(self, **changes: Any) -> None:
        """Reports that this worker has given up the groups of its generation."""
        self.update_status(left_generation=self.status.generation, is_aborting=False, **changes)

    def commit_files(self) -> protocol.CommitFilePaths:
        """Returns where this node's commit files are, which the agent sends in answer to the first status."""
        return self._wait_for(lambda: self._commit_files)

    def finish(self) -> bool:
        """Reports the elastic function's end, and waits. Returns False if it is stopped or interrupted."""
        orders, finishes = self._orders, self.status.finishes + 1
        self.update_status(phase=WorkerPhase.FINISHED, finishes=finishes)
        self._wait_for(lambda: orders.returns_allowed >= finishes or orders.stop or orders.ended)
        return orders.returns_allowed >= finishes

    def stop_at_commit(self) -> None:
        """Reports that this worker has stopped, and waits for the order to save or the generation's end."""
        self.update_status(phase=WorkerPhase.STOPPED)
        self._wait_for(lambda: self._orders.save or self._orders.ended)

    def report_saved(self, *, has_checkpoint: bool) -> None:
        """Reports that this worker has saved whatever it saves at a stop."""
        self.update_status(phase=WorkerPhase.SAVED, has_checkpoint=has_checkpoint)

    def wait_for_end(self) -> None:
        """Waits until the current generation has ended, or a later one has been assigned."""
        self._wait_for(lambda: self._orders.ended or self._orders is not self._latest)

    def wait_for_exit(self) -> NoReturn:
        """Waits for the order to exit, and raises SystemExit."""
        raise SystemExit(self._wait_for(lambda: self.exit_status))

    @contextlib.contextmanager
    def holding_commits_with(self, hold: Hold) -> Iterator[None]:
        """Answers the agent's orders to hold commits back, for the length of the block."""
        self._hold = hold
        try:
            yield
        finally:
            self._hold = contextlib.nullcontext
            self.update_status(saves_at_stop=False)

    @contextlib.contextmanager
    def minding_leavers_with(self, need_of: Callable[[protocol.PeerHasLeft], Need]) -> Iterator[None]:
        """Reports whether the block needs a rank that has left. Until then the function is never called."""
        self._need_of = need_of
        try:
            yield
        finally:
            with self._sending:
                self._need_of = None
                if self.status.need_of_leaver is not Need.UNKNOWN:
                    self.update_status(need_of_leaver=Need.UNKNOWN)

    def leave_for_saver(self, settings: protocol.SaverSettings) -> None:
        """Gives the agent what it needs to have the last commit saved, in the place of what it had."""
        with self._sending:
            self.update_status(saver_settings=settings)
            self.status = dataclasses.replace(self.status, saver_settings=None)

    def ask_to_exit(self) -> ExitAction:
        """Asks whether to end by a signal that this worker has caught."""
        with self._asking, self._changed:
            asked = self.status.exit_requests + 1
            self.update_status(exit_requests=asked)
            if self._changed.wait_for(lambda: len(self._exit_answers) >= asked, EXIT_ANSWER_DEADLINE):
                return self._exit_answers[-1]
            return ExitAction.EXIT

    @property
    def _orders(self) -> Orders:
        assert self.current
        return self.current

    def _wait_for(self, condition: Callable[[], T | None]) -> T:
        """Returns the condition's result once that is true. Raises SystemExit if the agent orders an exit.

        There is no deadline: the agent keeps those, says what the wait is for, and ends us if need be.
        """
        with self._changed:
            while not (result := condition()):
                if self.exit_status is not None:
                    raise SystemExit(self.exit_status)
                self._changed.wait()
        return result

    def _listen(self) -> None:
        """Takes the agent's messages, and reports a script that is stuck in a generation that has ended."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        stall: object = None
        with log.suppress(EOFError, OSError):
            while True:
                current = self.current
                lingering = (
                    current and current.ended and self.status.left_generation < current.assignment.generation
                )
                is_looking = lingering or self._leaver.generation or self.status.need_of_leaver
                if readable.poll(1000 * STALL_CHECK_EVERY if is_looking else None):
                    self._on_message(framing.receive(self._socket, protocol.ToWorker)[0])
                elif not lingering:
                    self._report_need()
                elif self.status.left_generation < self.status.generation:
                    earlier = stall
                    stall = self._find_stall(self._script_thread) or self._collective_in_progress()
                    with self._sending:  # The script may have left meanwhile.
                        if (stall or earlier) and self.status.left_generation < self.status.generation:
                            self.update_status(is_aborting=stall == earlier)

    def _report_need(self) -> None:
        if need_of := self._need_of:
            need = need_of(self._leaver)
            with self._sending:  # The script may have left meanwhile.
                if need_of is self._need_of and need is not self.status.need_of_leaver:
                    self.update_status(need_of_leaver=need)

    def _on_message(self, message: protocol.ToWorker) -> None:
        """Notes what the agent has sent, and wakes whoever waits. It runs in the listening thread."""
        logger.debug("received %s", type(message).__name__)  # Its fields may hold the job's secret.
        orders = self._latest
        with self._changed:
            match message:
                case protocol.Exit(status):
                    self.exit_status = status
                case protocol.Announcement(text):
                    self.announcement = text
                case protocol.CommitFilePaths():
                    self._commit_files = message
                case protocol.PeerHasLeft():
                    self._leaver = message
                case protocol.NodeIsLeaving():
                    self.is_node_leaving = True
                case protocol.HoldCommits(ends_job):
                    self._holds += 1
                    hold = functools.partial(self._hold_commits, self._holds, ends_job)
                    threads.start_thread("reconvene-last-save", hold)
                case protocol.ResumeCommits():
                    self._resumes += 1
                case protocol.ExitAnswer(action):
                    self._exit_answers.append(action)
                case protocol.Assign(mode, assignment):
                    self._latest = Orders(mode, assignment)
                    self.first = self.first or self._latest
                case protocol.Interrupt() if orders:
                    orders.ended = True
                case protocol.StopAtCommit() if orders:
                    orders.stop = True
                case protocol.SaveAtStop() if orders:
                    orders.stop = orders.save = True
                case protocol.AllowReturn() if orders:
                    orders.returns_allowed += 1
            self._changed.notify_all()
        if orders and orders is self._latest:
            self._on_orders(orders)

    def _hold_commits(self, number: int, ends_job: bool) -> None:
        with self._hold(ends_job), self._changed:
            self._changed.wait_for(lambda: self._resumes >= number)  # The agent keeps the deadline.

    def _collective_in_progress(self) -> tuple[int, int] | None:
        """Returns where the script stands if it is inside a collective, even one that spins, as NCCL does."""
        frame = cpython.current_frames().get(self._script_thread)
        if frame and frame.f_code.co_filename.endswith(COLLECTIVES):
            return id(frame), frame.f_lasti
        return None
