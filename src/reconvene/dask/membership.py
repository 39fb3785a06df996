"""This rank's place in the job, kept up in the background.

Dask needs no new group when ranks come and go, so each generation is given up and joined at once.
"""

import functools
import os
import threading
import time
from collections.abc import Callable

from reconvene import log
from reconvene.console import say
from reconvene.constants import HEARTBEAT
from reconvene.ipc.worker_protocol import LINK_VARIABLE, JoinMode, RankAssignment, WorkerPhase, WorkerRole
from reconvene.worker.client import AgentClient


class Membership:
    def __init__(self, variable: str) -> None:
        self.changed = threading.Condition()
        self.on_move: Callable[[], None] = lambda: None
        """Called in the background, when the place has changed."""
        try:
            self.link = link = AgentClient(
                variable, self.changed, role=WorkerRole.HELPER, phase=WorkerPhase.INSIDE
            )
        except ConnectionError as error:
            raise RuntimeError(f"reconvene.dask.connect() {error}") from None
        os.register_at_fork(after_in_child=link.close_in_child)
        orders = link.next_orders()
        self.assignment: RankAssignment = orders.assignment
        self.leads = orders.mode is JoinMode.FORM_GROUP and self.rank == 0
        link.update_status(role=WorkerRole.LEADER if self.leads else WorkerRole.HELPER)
        threading.Thread(target=self._follow, name="reconvene-post", daemon=True).start()

    @property
    def rank(self) -> int:
        return int(self.assignment.variables["RANK"])

    @property
    def world_size(self) -> int:
        return int(self.assignment.variables["WORLD_SIZE"])

    def _follow(self) -> None:
        link = self.link
        with log.suppress(SystemExit):  # The main thread hears of that too.
            while orders := link.current:
                if orders.mode is not JoinMode.PLACEHOLDER:
                    link.update_status(generation=orders.assignment.generation)
                    link.wait_for(self._has_ended)
                    link.update_status(left=orders.assignment.generation)
                orders = link.next_orders()
                self.assignment = orders.assignment
                if self.leads and (self.rank or orders.mode is JoinMode.FORM_GROUP):
                    self._step_down()
                with self.changed:
                    self.changed.notify_all()
                self.on_move()

    def _has_ended(self) -> bool:
        orders = self.link.current
        return orders is not self.link.latest or bool(orders and orders.ended)

    def _step_down(self) -> None:
        say("the job has started again with another rank 0, so this one ends")
        self.link.update_status(role=WorkerRole.HELPER, progressed=True, announcement="")
        time.sleep(HEARTBEAT)  # So that the agent has read that, and replaces us at no cost.
        os._exit(1)


@functools.cache
def post() -> Membership:
    if not (variable := os.environ.get(LINK_VARIABLE)):
        raise RuntimeError(
            "reconvene.dask.connect() needs `reconvene run --nproc-per-node=N`, on Linux; "
            "without a launcher, use reconvene.dask.cluster()"
        )
    return Membership(variable)
