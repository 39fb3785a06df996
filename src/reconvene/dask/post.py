"""This rank's place in the job, kept up in the background.

Dask needs no new group when ranks come and go, so each generation is given up and joined at once.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable

from reconvene.membership.model import HEARTBEAT
from reconvene.processes.agent_link import AgentLink
from reconvene.processes.console import say
from reconvene.processes.status import LINK_VARIABLE, Duty, Order, Phase, Place


class Post:
    def __init__(self, variable: str) -> None:
        self.changed = threading.Condition()
        self.on_move: Callable[[], None] = lambda: None
        """Called in the background, when the place has changed."""
        try:
            self.link = link = AgentLink(variable, self.changed, duty=Duty.SERVANT, phase=Phase.INSIDE)
        except ConnectionError as error:
            raise RuntimeError(f"reconvene.dask.connect() {error}") from None
        os.register_at_fork(after_in_child=link.close_in_child)
        orders = link.next_orders()
        self.place: Place = orders.place
        self.leads = orders.kind is Order.FOUND and self.rank == 0
        link.tell(duty=Duty.LEADER if self.leads else Duty.SERVANT)
        threading.Thread(target=self._follow, name="reconvene-post", daemon=True).start()

    @property
    def rank(self) -> int:
        return int(self.place.variables["RANK"])

    @property
    def world_size(self) -> int:
        return int(self.place.variables["WORLD_SIZE"])

    def _follow(self) -> None:
        link = self.link
        with contextlib.suppress(SystemExit):  # The main thread hears of that too.
            while orders := link.current:
                if orders.kind is not Order.ALONE:
                    link.tell(generation=orders.place.generation)
                    link.wait_for(self._has_ended)
                    link.tell(left=orders.place.generation)
                orders = link.next_orders()
                self.place = orders.place
                if self.leads and (self.rank or orders.kind is Order.FOUND):
                    self._step_down()
                with self.changed:
                    self.changed.notify_all()
                self.on_move()

    def _has_ended(self) -> bool:
        orders = self.link.current
        return orders is not self.link.latest or bool(orders and orders.ended)

    def _step_down(self) -> None:
        say("the job has started again with another rank 0, so this one ends")
        self.link.tell(duty=Duty.SERVANT, progressed=True, notice="")
        time.sleep(HEARTBEAT)  # So that the agent has read that, and replaces us at no cost.
        os._exit(1)


@functools.cache
def post() -> Post:
    if not (variable := os.environ.get(LINK_VARIABLE)):
        raise RuntimeError(
            "reconvene.dask.connect() needs `reconvene run --nproc-per-node=N`, on Linux; "
            "without a launcher, use reconvene.dask.cluster()"
        )
    return Post(variable)
