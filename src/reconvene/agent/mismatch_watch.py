"""Says when this node's ranks make unequal collectives that have made nothing fail.

Gloo and NCCL add up tensors of two types of one width, and fill only the start of a tensor that is too large.
Other mismatches block the ranks until their group's timeout, which is half an hour by default.
"""

import asyncio
from collections.abc import Callable

from reconvene.agent import failures
from reconvene.agent.worker_group import WorkerGroup
from reconvene.diagnosis import advice
from reconvene.membership.policy import mismatches

PAUSE = 15.0


class MismatchWatch:
    """Compares the workers' latest collectives now and then, and says the first mismatch of the job."""

    def __init__(self, group: WorkerGroup, say: Callable[[str], None]) -> None:
        self._group = group
        self._say = say
        self._has_said = False

    async def run(self) -> None:
        """Looks until it has found one, or the job ends."""
        while not self._has_said:
            await asyncio.sleep(PAUSE)
            self.look()

    def look(self) -> None:
        """Compares them now, unless a worker has failed, whose report will do that."""
        group = self._group
        workers = [each for each in group.workers.values() if each.generation == group.generation]
        has_failed = any(
            (each.status and each.status.lost_peer_error) if each.alive else each.child.exit_code.result()
            for each in workers
        )
        if self._has_said or has_failed or len(workers) < 2:
            return
        if found := mismatches.as_failure(failures.collectives_of(workers)):
            self._has_said = True
            self._say(f"rank {found.rank} {found.how}; {advice.for_failure(found)}")
