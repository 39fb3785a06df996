"""What the frameworks' callbacks share. A framework's loop can be stopped and restarted, but not healed."""

import contextlib
import functools
import threading
from typing import NoReturn

from reconvene.ipc.worker_protocol import ExitAction, Rollback, WorkerPhase, WorkerStatus
from reconvene.recovery import runtime
from reconvene.recovery.step_agreement import StepAgreement
from reconvene.worker import heartbeat, signal_guard
from reconvene.worker.client import AgentClient, Orders, has_agent


class CallbackClient:
    """Reports a training loop's steps to the agent, and stops all ranks at one. It needs no agent."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._steps = self._loops = 0
        self._is_in_loop = False
        self._cleanup = contextlib.ExitStack()
        self._stop: StepAgreement | None = None
        self._agent: AgentClient | None = None
        if not has_agent():
            return
        if runtime.is_started():
            raise RuntimeError("this callback cannot go with rc.init(), as the framework makes the group")
        status = WorkerStatus(can_heal=False, phase=WorkerPhase.OUTSIDE)
        self._agent = AgentClient("reconvene's callback", self._changed, status, on_orders=self._on_orders)
        self._orders = self._agent.next_orders()
        self._agent.enter_generation()

    def begin(self, steps: int) -> None:
        """Starts a loop that has made this many steps already. Every rank calls it."""
        if not self._agent:
            return
        with self._changed:
            self._loops, self._steps, self._is_in_loop = self._loops + 1, steps, True
        self._cleanup.close()
        self._cleanup.enter_context(signal_guard.guarded(self._on_signal))
        generation = self._agent.status.generation
        _, loop, reached = self._orders.assignment.reached
        if loop == self._loops and reached > steps:
            origin = "from its latest checkpoint" if steps else "with no checkpoint"
            reason = f"the workers have started again {origin}, and each step counts as a commit"
            self._agent.update_status(rollback=Rollback(generation, reached, steps, reason))
        heartbeat.note_commit(generation, self._loops, steps)
        self._agent.update_status(phase=WorkerPhase.INSIDE, saves_at_stop=True)
        self._on_orders(self._orders)

    def step(self) -> bool:
        """Counts an optimizer step, and tells whether to save and `exit_saved`. All ranks get one answer."""
        heartbeat.beat()
        with self._changed:
            self._steps += 1
        if self._agent:
            heartbeat.note_commit(self._agent.status.generation, self._loops, self._steps)
            if not self._agent.status.progressed:
                self._agent.update_status(progressed=True)
        return self._stop is not None and self._stop.is_at(self._steps, lambda: False)

    def exit_saved(self) -> NoReturn:
        """Reports that this rank has stopped and saved, and raises SystemExit when the agent says so."""
        assert self._agent
        self._agent.stop_at_commit()
        self._agent.report_saved(has_checkpoint=True)
        self._agent.wait_for_exit()

    def end(self) -> None:
        """Ends the loop, whether it has finished or failed."""
        with self._changed:
            stop, self._stop, self._is_in_loop = self._stop, None, False
        if stop:
            stop.cancel()
        self._cleanup.close()
        if self._agent:
            self._agent.update_status(phase=WorkerPhase.OUTSIDE, saves_at_stop=False)

    def _on_signal(self, signum: int) -> None:
        if not self._agent or self._agent.ask_to_exit() is not ExitAction.STAY:
            signal_guard.die(signum)

    def _on_orders(self, orders: Orders) -> None:
        with self._changed:
            if orders.stop and self._is_in_loop and not self._stop:
                self._stop = StepAgreement(f"loop {self._loops}", lambda: self._steps, self._changed)


# Returns this process's one client, and connects to the agent at the first call.
callback_client = functools.cache(CallbackClient)
