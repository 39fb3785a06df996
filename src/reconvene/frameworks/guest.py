"""A worker's dealings with its agent from inside another's loop, which can restart but not be healed."""

import contextlib
import functools
import os
import threading
from typing import NoReturn

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from reconvene.processes import progress, signal_guard, slate
from reconvene.processes.agent_link import AgentLink, Orders
from reconvene.processes.status import LINK_VARIABLE, Phase, Rollback, Verdict
from reconvene.recovery import runtime
from reconvene.recovery.meeting import Meeting


class Guest:
    """Without an agent, it does nothing."""

    def __init__(self, variable: str) -> None:
        self._changed = threading.Condition()
        self._steps = self._loops = 0
        self._is_in_loop = False
        self._cleanup = contextlib.ExitStack()
        self._meeting: Meeting | None = None
        self.link: AgentLink | None = None
        if not variable:
            return
        if runtime.is_started():
            raise RuntimeError("this callback cannot go with rc.init(), as the framework makes the group")
        try:
            self.link = link = AgentLink(variable, self._changed, heals=False, phase=Phase.OUTSIDE)
        except ConnectionError as error:
            raise RuntimeError(f"reconvene's callback {error}") from None
        os.register_at_fork(after_in_child=link.close_in_child)
        link.outlive_checkpoint_signal()
        link.on_order = self._obey
        link.tell(generation=link.next_orders().place.generation)
        if own := slate.own():
            own.equip()

    def begin(self, steps: int) -> None:
        """Starts a loop that has made this many steps already. Every rank calls it."""
        if not (self.link and self.link.current):
            return
        with self._changed:
            self._loops, self._steps, self._is_in_loop = self._loops + 1, steps, True
        self._cleanup.close()
        self._cleanup.enter_context(signal_guard.guarded(self._on_signal))
        generation, (_, loop, reached) = self.link.status.generation, self.link.current.place.reached
        if loop == self._loops and reached > steps:
            origin = "from its latest checkpoint" if steps else "with no checkpoint"
            reason = f"the workers have started again {origin}, and each step counts as a commit"
            self.link.tell(rollback=Rollback(generation, reached, steps, reason))
        progress.note_commit(generation, self._loops, steps)
        self.link.tell(phase=Phase.INSIDE, saves_at_stop=True)
        self._obey(self.link.current)

    def step(self) -> bool:
        """After each optimizer step. If true, it is so on every rank, and all are to save and then `stay`."""
        progress.beat()
        with self._changed:
            self._steps += 1
        if self.link:
            progress.note_commit(self.link.status.generation, self._loops, self._steps)
            if not self.link.status.progressed:
                self.link.tell(progressed=True)
        return self._meeting is not None and self._meeting.is_at(self._steps, lambda: False)

    def stay(self) -> NoReturn:
        """Until the agent has this worker exit, by SystemExit."""
        assert self.link and self.link.current
        link, orders = self.link, self.link.current
        link.tell(phase=Phase.STOPPED)
        link.wait_for(lambda: orders.save)
        link.tell(phase=Phase.SAVED, has_checkpoint=True)
        raise SystemExit(link.wait_for(lambda: link.exit_status))

    def end(self) -> None:
        with self._changed:
            meeting, self._meeting, self._is_in_loop = self._meeting, None, False
        if meeting:
            meeting.call_off()
        self._cleanup.close()
        if self.link:
            self.link.tell(phase=Phase.OUTSIDE, saves_at_stop=False)

    def _on_signal(self, signum: int) -> None:
        if not self.link or self.link.ask_to_exit(signum) is not Verdict.STAY:
            signal_guard.die(signum)

    def _obey(self, orders: Orders) -> None:
        with self._changed:
            if orders.stop and self._is_in_loop and not self._meeting:
                is_group = dist.is_initialized()
                store = c10d._get_default_store() if is_group else dist.HashStore()
                own = dist.PrefixStore(f"reconvene/loop {self._loops}", store)
                size = dist.get_world_size() if is_group else 1
                self._meeting = Meeting(own, size, lambda: self._steps, self._changed)


@functools.cache
def guest() -> Guest:
    return Guest(os.environ.get(LINK_VARIABLE, ""))
