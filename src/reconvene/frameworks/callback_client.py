"""A worker's dealings with its agent from inside another's loop, which can restart but not be healed."""

import contextlib
import functools
import os
import threading
from typing import NoReturn

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from reconvene.ipc import status_file
from reconvene.ipc.worker_protocol import LINK_VARIABLE, ExitAction, Rollback, WorkerPhase
from reconvene.recovery import runtime
from reconvene.recovery.step_agreement import StepAgreement
from reconvene.worker import heartbeat, signal_guard
from reconvene.worker.client import AgentClient, Orders


class CallbackClient:
    """Without an agent, it does nothing."""

    def __init__(self, variable: str) -> None:
        self._changed = threading.Condition()
        self._steps = self._loops = 0
        self._is_in_loop = False
        self._cleanup = contextlib.ExitStack()
        self._meeting: StepAgreement | None = None
        self.link: AgentClient | None = None
        if not variable:
            return
        if runtime.is_started():
            raise RuntimeError("this callback cannot go with rc.init(), as the framework makes the group")
        try:
            self.link = link = AgentClient(variable, self._changed, heals=False, phase=WorkerPhase.OUTSIDE)
        except ConnectionError as error:
            raise RuntimeError(f"reconvene's callback {error}") from None
        os.register_at_fork(after_in_child=link.close_in_child)
        link.outlive_checkpoint_signal()
        link.on_order = self._obey
        link.update_status(generation=link.next_orders().assignment.generation)
        if own := status_file.own():
            own.equip()

    def begin(self, steps: int) -> None:
        """Starts a loop that has made this many steps already. Every rank calls it."""
        if not (self.link and self.link.current):
            return
        with self._changed:
            self._loops, self._steps, self._is_in_loop = self._loops + 1, steps, True
        self._cleanup.close()
        self._cleanup.enter_context(signal_guard.guarded(self._on_signal))
        generation, (_, loop, reached) = self.link.status.generation, self.link.current.assignment.reached
        if loop == self._loops and reached > steps:
            origin = "from its latest checkpoint" if steps else "with no checkpoint"
            reason = f"the workers have started again {origin}, and each step counts as a commit"
            self.link.update_status(rollback=Rollback(generation, reached, steps, reason))
        heartbeat.note_commit(generation, self._loops, steps)
        self.link.update_status(phase=WorkerPhase.INSIDE, saves_at_stop=True)
        self._obey(self.link.current)

    def step(self) -> bool:
        """After each optimizer step. If true, it is so on every rank, and all are to save and then `stay`."""
        heartbeat.beat()
        with self._changed:
            self._steps += 1
        if self.link:
            heartbeat.note_commit(self.link.status.generation, self._loops, self._steps)
            if not self.link.status.progressed:
                self.link.update_status(progressed=True)
        return self._meeting is not None and self._meeting.is_at(self._steps, lambda: False)

    def stay(self) -> NoReturn:
        """Until the agent has this worker exit, by SystemExit."""
        assert self.link and self.link.current
        link, orders = self.link, self.link.current
        link.update_status(phase=WorkerPhase.STOPPED)
        link.wait_for(lambda: orders.save)
        link.update_status(phase=WorkerPhase.SAVED, has_checkpoint=True)
        raise SystemExit(link.wait_for(lambda: link.exit_status))

    def end(self) -> None:
        with self._changed:
            meeting, self._meeting, self._is_in_loop = self._meeting, None, False
        if meeting:
            meeting.call_off()
        self._cleanup.close()
        if self.link:
            self.link.update_status(phase=WorkerPhase.OUTSIDE, saves_at_stop=False)

    def _on_signal(self, signum: int) -> None:
        if not self.link or self.link.ask_to_exit(signum) is not ExitAction.STAY:
            signal_guard.die(signum)

    def _obey(self, orders: Orders) -> None:
        with self._changed:
            if orders.stop and self._is_in_loop and not self._meeting:
                is_group = dist.is_initialized()
                store = c10d._get_default_store() if is_group else dist.HashStore()
                own = dist.PrefixStore(f"reconvene/loop {self._loops}", store)
                size = dist.get_world_size() if is_group else 1
                self._meeting = StepAgreement(own, size, lambda: self._steps, self._changed)


@functools.cache
def callback_client() -> CallbackClient:
    return CallbackClient(os.environ.get(LINK_VARIABLE, ""))
