"""How this node leaves the job when a signal tells it to."""

import asyncio
import signal
import time
from collections.abc import Callable

from reconvene.agent.worker_group import WorkerGroup
from reconvene.config.node import NodeConfig
from reconvene.errors import signal_status
from reconvene.membership import events as e
from reconvene.membership.model import DrainRequest, Node, Outcome
from reconvene.reasons import Code
from reconvene.rendezvous.links import Spawn
from reconvene.text import signal_name

# After this share of --shutdown-timeout with no next commit, the last one is saved while there is time.
WAIT_FOR_A_COMMIT = 1 / 3
EXIT_POLL = 0.005


class Shutdown:
    """Takes this node out of its job: at once, or by draining, when all workers have stopped at a commit."""

    def __init__(
        self,
        config: NodeConfig,
        node: Node,
        group: WorkerGroup,
        spawn: Spawn,
        report: Callable[[e.Report], None],
        say: Callable[[str], None],
    ) -> None:
        self._config = config
        self._node = node
        self._group = group
        self._spawn = spawn
        self._report = report
        self._say = say
        self._deadline: asyncio.TimerHandle | None = None
        self._ends_job = False
        self._signal_at = 0.0
        """The time until which `stop_after` lets the workers end by themselves."""
        self.told_to_stop = asyncio.Event()

    def stop(self, signum: int) -> None:
        """Leaves the job because of this signal. Workers that commit their state are drained on SIGTERM."""
        self._signal_at = 0.0
        statuses = [worker.status for worker in self._group.workers.values() if worker.status]
        stops_at_a_commit = signum == signal.SIGTERM or any(status.saves_at_stop for status in statuses)
        if stops_at_a_commit and self._commits_state() and not self._group.last_saves.are_skipped:
            self._drain(signum)
        else:
            self._leave(signum)

    def stop_after(self, signum: int, seconds: float) -> None:
        """Ends the job now, but gives its workers so long to end by themselves. A `stop` cuts that short."""
        if not self.told_to_stop.is_set():
            self._signal_at = time.monotonic() + seconds
            self._leave(signum)

    async def let_workers_end(self) -> None:
        """Waits until all workers have ended and each failure is described, as `stop_after` allows."""
        workers = self._group.workers.values()
        while time.monotonic() < self._signal_at and not all(worker.is_accounted_for for worker in workers):
            await asyncio.sleep(EXIT_POLL)

    def withdraw(self) -> None:
        """Leaves when the job can spare this node. Workers that have finished training may end first."""
        if any(worker.status and worker.status.finishes for worker in self._group.workers.values()):
            self._drain(signal.SIGTERM)
        else:
            self.stop(signal.SIGTERM)

    def checkpoint(self, signum: int) -> None:
        """Acts on --checkpoint-signal: all ranks stop at one commit and save, and the job ends."""
        if self._commits_state():
            self._ends_job = True
            self._drain(signum)
        elif self._group.summary.has_called_init or signum in self._config.signals or not self._group.workers:
            self._leave(signum)
        else:
            self._group.forward(signum)

    def job_has_ended(self) -> None:
        """Ends a drain, as the job has its outcome."""
        if self._deadline:
            self._deadline.cancel()
            self.told_to_stop.set()

    def _commits_state(self) -> bool:
        summary, workers = self._group.summary, self._group.workers.values()
        return summary.must_stay or (summary.has_called_init and any(each.is_in_function for each in workers))

    def _drain(self, signum: int) -> None:
        def out_of_time() -> None:
            self._say(f"the workers did not stop and save within {grace:g} s; see --shutdown-timeout")
            self._group.last_saves.are_skipped = True
            self._leave(signum)

        grace = self._config.shutdown_timeout + self._config.rendezvous.timeouts.extra_drain_time
        if not (self._deadline or self.told_to_stop.is_set()):
            self._say(
                f"{signal_name(signum)}: waiting up to {grace:g} s for all workers to stop at one commit"
            )
            self._deadline = asyncio.get_running_loop().call_later(grace, out_of_time)
            self._group.last_saves.node_is_stopping.set()
            self._spawn(self._save_in_time())
            self._group.announce_leaving()
        self._report(e.Drain(DrainRequest(self._outcome(signum), self._ends_job)))

    async def _save_in_time(self) -> None:
        """Has the last commit saved if the workers are slow to reach the next one."""
        await asyncio.sleep(self._config.shutdown_timeout * WAIT_FOR_A_COMMIT)
        group, last_saves = self._group, self._group.last_saves
        if not group.is_saving:
            async with last_saves.order(list(group.workers.values())):
                pass

    def _leave(self, signum: int) -> None:
        if not self.told_to_stop.is_set():
            self._group.last_saves.node_is_stopping.set()
            self.told_to_stop.set()
            self._group.stop_signal = signum if signum in self._config.signals else signal.SIGTERM
            self._report(e.Leave(self._outcome(signum)))

    def _outcome(self, signum: int) -> Outcome:
        return Outcome(
            signal_status(signum), Code.STOPPED_BY_SIGNAL(signal=signal_name(signum), node=self._node.name)
        )
