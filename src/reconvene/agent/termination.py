"""Ends workers with a signal, a grace period, and then SIGKILL."""

import asyncio
import itertools
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from reconvene import log
from reconvene.agent.children import Reaper
from reconvene.agent.worker import Worker
from reconvene.forkserver import leftovers
from reconvene.text import rank_list, signal_name

# A process in an uninterruptible wait outlasts even SIGKILL.
KILL_DEADLINE = 10.0
WORTH_SAYING = 3.0  # A longer wait gets a line on the console.
# Nothing announces the end of a process group.
GROUP_POLL = 0.005


class Termination:
    """Ends some workers with their whole process groups, since a shell wrapper ends before its script.

    Resource cleaners in those groups get no signal, and are left to the reaper.
    """

    def __init__(self, workers: Sequence[Worker], reaper: Reaper, say: Callable[[str], None]) -> None:
        self.workers = workers
        self._reaper = reaper
        self._say = say
        self._left = [worker for worker in workers if worker.alive]
        orphaned = [w for w in workers if not w.alive and w.child.exit_code.result()]
        if orphaned := [worker for worker in orphaned if worker.child.signal_group(0)]:
            # The number of a group that has ended may be another job's by now.
            ours = reaper.process_groups()
            self._left += [worker for worker in orphaned if worker.child.pid in ours]
        self._beside_cleaners: dict[int, list[psutil.Process]] = {}
        """The other processes of each group that has a cleaner, as of the last signal."""
        self._sockets: set[Path] = set()

    def signal(self, signum: int, *, but: Sequence[Worker] = ()) -> None:
        """Sends a signal to the groups that are left."""
        if not self._left:
            return
        groups = self._reaper.process_groups()
        members = {worker.child.pid: groups.get(worker.child.pid, []) for worker in self._left}
        self._sockets |= leftovers.multiprocessing_sockets(itertools.chain(*members.values()))
        for worker in self._left:
            group = worker.child.pid
            others = [each for each in members[group] if not leftovers.is_cleaner(each)]
            if others != members[group]:
                self._beside_cleaners[group] = others
            if worker not in but:
                self._signal_group(worker, signum)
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
        leftovers.remove_sockets(self._sockets)

    def _signal_group(self, worker: Worker, signum: int) -> bool:
        """Signals a worker's group except its cleaners, and tells whether any of the others is left."""
        if (others := self._beside_cleaners.get(worker.child.pid)) is None:
            return worker.child.signal_group(signum)
        is_any_left = worker.alive
        for process in others:
            with log.suppress(psutil.Error):
                process.send_signal(signum)
                is_any_left = True
        return is_any_left

    async def _ended(self, within: float) -> bool:
        with log.suppress(TimeoutError):
            async with asyncio.timeout(within):
                while True:
                    self._left = [worker for worker in self._left if self._signal_group(worker, 0)]
                    if not self._left:
                        break
                    await asyncio.sleep(GROUP_POLL)
        return not self._left

    def _living(self) -> str:
        return rank_list(sorted(worker.rank for worker in self._left))
