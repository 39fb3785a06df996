"""What a worker keeps of host memory from one State and one generation to the next."""

import datetime
import os
import weakref
from collections.abc import Sequence

import torch.distributed as dist

from reconvene.console import say
from reconvene.recovery.memory.commits import Commits
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.memory.mirror_placement import Site
from reconvene.recovery.memory.mirroring import Mirroring
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.runtime import Runtime

# A round waits for the slowest rank's next commit, and the agent keeps the deadline for that.
GROUP_TIMEOUT = datetime.timedelta(days=7)
CLOSE_DEADLINE = 1.0  # No wait of the thread outlasts an abort, unless Gloo has lost its operation.


class WorkerMemory:
    """This worker's commit files, and the group and the thread that mirror them."""

    def __init__(self, runtime: Runtime) -> None:
        self.files = _open_files(runtime)
        self._group: dist.ProcessGroup | None = None
        self._mirroring: Mirroring | None = None

    def start_mirroring(
        self,
        runtime: Runtime,
        state: PartitionedState,
        commits: Commits,
        sites: Sequence[Site],
        holders: dict[int, int],
    ) -> Mirroring:
        """Starts the rounds. All ranks call it together."""
        if self._group is None:
            self._group = runtime.new_cpu_group(GROUP_TIMEOUT)
            runtime.before_teardown(self._disconnect)
        self._mirroring = Mirroring(runtime, state, commits, self._group, sites, holders)
        return self._mirroring

    def end_mirroring(self, seconds: float | None = None) -> None:
        """Waits for the last entry's rounds to end, which they do at once if all ranks have left it."""
        mirroring, self._mirroring = self._mirroring, None
        if mirroring:
            mirroring.join(seconds)
            mirroring.forget_group()

    def _disconnect(self) -> None:
        self.end_mirroring(CLOSE_DEADLINE)
        self._group = None


_memories: weakref.WeakKeyDictionary[Runtime, WorkerMemory] = weakref.WeakKeyDictionary()


def of(runtime: Runtime) -> WorkerMemory:
    """Returns this worker's memory, which is opened at the first call."""
    if runtime not in _memories:
        _memories[runtime] = WorkerMemory(runtime)
    return _memories[runtime]


def _open_files(runtime: Runtime) -> NodeFiles:
    if runtime.agent:
        try:
            if (paths := runtime.agent.commit_files()).by_local_rank:
                return NodeFiles(paths.by_local_rank, paths.local_rank)
            reason = "its agent could not make files for them"
        except OSError as error:
            reason = f"it cannot open its agent's files ({error.strerror})"
        say(f"the commits of rank {os.environ['RANK']} outlive it only in another worker, as {reason}")
    return NodeFiles((), None)
