"""A worker's connection to its agent, and the thread that listens on it."""

import contextlib
import dataclasses
import functools
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from reconvene.processes import link, threads
from reconvene.processes.places import COLLECTIVES
from reconvene.processes.status import Order, Place, Status, Verdict

T = TypeVar("T")

LOOK_EVERY = 0.5
VERDICT_DEADLINE = 10.0

# Saves the last commit, given whether the job ends, and holds further commits back until its block is left.
Saver = Callable[[bool], contextlib.AbstractContextManager[object]]


@dataclasses.dataclass
class Orders:
    """What the agent has said about one generation."""

    kind: Order
    place: Place
    ended: bool = False
    stop: bool = False
    save: bool = False
    releases: int = 0


class AgentLink:
    def __init__(self, variable: str, changed: threading.Condition, **status: Any) -> None:
        address, _, key = variable.partition("/")
        self._changed = changed
        self._socket = link.LifelongSocket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._sending = threading.RLock()
        self.exit_status: int | None = None
        self.notice = ""
        self._trainer = threading.get_ident()
        self.status = Status(**status)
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
        self._verdicts: list[Verdict] = []
        self._asking = threading.Lock()
        try:
            self._socket.connect(f"\0{address}")
            link.send(self._socket, {"key": key})
            # The agent holds this ready, so the wait is only for its event loop.
            self.checkpoint_signal: int = link.receive(self._socket)[0][Order.HELLO]
        except (OSError, EOFError):
            self._socket.close()
            raise ConnectionError(
                "cannot reach this worker's agent; call it in one process of each worker, "
                "in the agent's network namespace"
            ) from None
        self.tell()
        threads.start_deaf("reconvene-link", self._listen)

    def tell(self, **changes: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self.status = dataclasses.replace(self.status, **changes)
            link.send(self._socket, dataclasses.asdict(self.status))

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
        self.tell(save_timeout=timeout)
        try:
            yield
        finally:
            self._saver = contextlib.nullcontext
            self.tell(parts_to_save=(), saves_at_stop=False)

    def ask_to_exit(self, signum: int) -> Verdict:
        """Asks what to do before ending by this signal, or with 0 by an exception."""
        with self._asking, self._changed:
            asked = self.status.exit_requests + 1
            self.tell(exit_requests=asked, exit_signal=signum)
            is_answered = self._changed.wait_for(lambda: len(self._verdicts) >= asked, VERDICT_DEADLINE)
            return self._verdicts[-1] if is_answered else Verdict.SAVE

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
        with contextlib.suppress(EOFError, OSError):
            while True:
                current = self.current
                lingering = current and current.ended and self.status.left < current.place.generation
                if readable.poll(1000 * LOOK_EVERY if lingering else None):
                    self._obey(*link.receive(self._socket)[0].popitem())
                elif self.status.left < self.status.generation:
                    earlier = blocked_at
                    blocked_at = self.unfinished_operation(self._trainer) or self._collective_in_progress()
                    with self._sending:  # The script may have left meanwhile.
                        if (blocked_at or earlier) and self.status.left < self.status.generation:
                            self.tell(freeing=blocked_at == earlier)

    def _obey(self, name: str, value: Any) -> None:
        order, orders = Order(name), self.latest
        with self._changed:
            if order is Order.EXIT:
                self.exit_status = value
            elif order is Order.NOTICE:
                self.notice = value
            elif order is Order.SAVE_LAST:
                self.tell(last_saves_begun=(number := self.status.last_saves_begun + 1))
                threads.start_deaf("reconvene-last-save", functools.partial(self._save_last, number, value))
            elif order is Order.GO_ON:
                self._go_ons += 1
            elif order is Order.VERDICT:
                self._verdicts.append(Verdict(value))
            elif order in (Order.FOUND, Order.ALONE, Order.HEAL):
                self.latest = Orders(order, Place(**value))
                self.first = self.first or self.latest
            elif orders:
                orders.ended |= order is Order.INTERRUPT
                orders.stop |= order in (Order.STOP, Order.SAVE)
                orders.save |= order is Order.SAVE
                orders.releases += order is Order.RELEASE
            self._changed.notify_all()
        if orders and orders is self.latest:
            self.on_order(orders)

    def _save_last(self, number: int, ends_job: bool) -> None:
        with contextlib.ExitStack() as holding:
            try:
                holding.enter_context(self._saver(ends_job))
            finally:
                self.tell(last_saves_done=max(number, self.status.last_saves_done))
            with self._changed:
                self._changed.wait_for(lambda: self._go_ons >= number)  # The agent keeps the deadline.

    def _collective_in_progress(self) -> tuple[int, int] | None:
        """Returns the script's place if it is inside a collective, even one that spins, as NCCL does."""
        frame = sys._current_frames().get(self._trainer)
        inside = frame and frame.f_code.co_filename.replace(os.sep, "/").endswith(COLLECTIVES)
        return (id(frame), frame.f_lasti) if frame and inside else None
