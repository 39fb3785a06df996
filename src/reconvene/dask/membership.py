"""Follows the job's generations in the background, for a rank of a Dask cluster.

Dask needs no new group when ranks come and go, so each generation is left and the next entered at once.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator

from reconvene import log
from reconvene.console import say
from reconvene.constants import HEARTBEAT
from reconvene.ipc.worker_protocol import JoinMode, WorkerPhase, WorkerRole, WorkerStatus
from reconvene.worker.client import AgentClient, Orders, has_agent


class Membership:
    """This process's rank in the job, and whether it runs Dask's scheduler."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._listeners: list[Callable[[], None]] = []
        status = WorkerStatus(role=WorkerRole.HELPER, phase=WorkerPhase.INSIDE)
        self.agent = AgentClient("reconvene.dask.connect()", self.changed, status)
        orders = self.agent.next_orders()
        self.assignment = orders.assignment
        self.leads = orders.mode is JoinMode.FORM_GROUP and self.rank == 0
        self.agent.update_status(role=WorkerRole.LEADER if self.leads else WorkerRole.HELPER)
        threading.Thread(target=self._follow, args=[orders], name="reconvene-membership", daemon=True).start()

    @property
    def rank(self) -> int:
        """This process's rank in the latest generation."""
        return int(self.assignment.variables["RANK"])

    @property
    def world_size(self) -> int:
        """The number of ranks in the latest generation."""
        return int(self.assignment.variables["WORLD_SIZE"])

    @contextlib.contextmanager
    def on_each_assignment(self, listener: Callable[[], None]) -> Iterator[None]:
        """Calls the listener in the background after each new assignment, for the length of the block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _follow(self, orders: Orders) -> None:
        with log.suppress(SystemExit):  # The main thread hears of that too.
            while True:
                if orders.mode is not JoinMode.PLACEHOLDER:
                    self.agent.enter_generation()
                    self.agent.wait_for_end()
                    self.agent.leave_generation()
                orders = self.agent.next_orders()
                self.assignment = orders.assignment
                if self.leads and (self.rank or orders.mode is JoinMode.FORM_GROUP):
                    self._step_down()
                with self.changed:
                    self.changed.notify_all()
                for listener in list(self._listeners):
                    listener()

    def _step_down(self) -> None:
        say("the job has started again with another rank 0, so this one ends")
        self.agent.update_status(role=WorkerRole.HELPER, progressed=True, announcement="")
        time.sleep(HEARTBEAT)  # So that the agent has read that, and replaces us at no cost.
        os._exit(1)


@functools.cache
def current_membership() -> Membership:
    """Returns this process's one Membership, and connects to the agent at the first call."""
    if not has_agent():
        raise RuntimeError(
            "reconvene.dask.connect() needs `reconvene run --nproc-per-node=N`, on Linux; "
            "without a launcher, use reconvene.dask.cluster()"
        )
    return Membership()
