"""Ends workers with a signal, a grace period, and then SIGKILL."""

import asyncio
import signal
from collections.abc import Callable, Sequence

from reconvene import log
from reconvene.agent.children import Reaper
from reconvene.agent.worker import Worker
from reconvene.text import short_list, signal_name

# A process in an uninterruptible wait outlasts even SIGKILL.
KILL_DEADLINE = 10.0
WORTH_SAYING = 3.0  # A longer wait gets a line on the console.
# Nothing announces the end of a process group.
GROUP_POLL = 0.005


class Termination:
    """Ends some workers with their whole process groups, since a shell wrapper ends before its script."""

    def __init__(self, workers: Sequence[Worker], reaper: Reaper, say: Callable[[str], None]) -> None:
        self.workers = workers
        self._say = say
        self._left = [worker for worker in workers if worker.alive]
        orphaned = [w for w in workers if not w.alive and w.child.exit_code.result()]
        if orphaned := [worker for worker in orphaned if worker.child.signal_group(0)]:
            # The number of a group that has ended may be another job's by now.
            ours = reaper.process_groups()
            self._left += [worker for worker in orphaned if worker.child.pid in ours]

    def signal(self, signum: int, *, but: Sequence[Worker] = ()) -> None:
        """Sends a signal to the groups that are left."""
        for worker in self._left:
            if worker not in but:
                worker.child.signal_group(signum)
                worker.child.signal_group(signal.SIGCONT)  # A stopped process would sit out the grace.

    async def wait(self, signum: int, grace: float) -> None:
        """Waits for the groups to end after the signal, and kills those that outlast the grace period."""
        name = signal_name(signum)
        if not await self._ended(min(grace, WORTH_SAYING)) and grace > WORTH_SAYING:
            self._say(f"waiting up to {grace:g} s for {self._living()} to end after {name}")
            await self._ended(grace - WORTH_SAYING)
        if self._left:
            self._say(f"killing {self._living()}: {name} was {grace:g} s ago")
            self.signal(signal.SIGKILL)
            await self._ended(KILL_DEADLINE)

    async def _ended(self, within: float) -> bool:
        with log.suppress(TimeoutError):
            async with asyncio.timeout(within):
                while True:
                    self._left = [worker for worker in self._left if worker.child.signal_group(0)]
                    if not self._left:
                        break
                    await asyncio.sleep(GROUP_POLL)
        return not self._left

    def _living(self) -> str:
        return f"rank {short_list([worker.rank for worker in self._left])}"
