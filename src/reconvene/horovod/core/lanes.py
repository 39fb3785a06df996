"""torch groups that only their members make, each for one sequence of operations."""

import datetime
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from reconvene.processes import releases
from reconvene.recovery import wires

# A lane waits for peers that are busy in their own code. The agents watch for those that are gone.
PATIENCE = datetime.timedelta(days=7)


class Lanes:
    """Of one `hvd.init` in one generation."""

    def __init__(self, prefix: str) -> None:
        self._store: Any = dist.PrefixStore(prefix, c10d._get_default_store())
        self._wires = wires.Wires(threading.Condition())
        self._with_nccl: list[dist.ProcessGroup] = []

    def open(self, name: str, ranks: Sequence[int]) -> dist.ProcessGroup:
        """Waits for the other members, on a connection of its own, so that other lanes can open meanwhile."""
        store = dist.PrefixStore(name, releases.clone_store(self._store))
        store.set_timeout(PATIENCE)
        place = (ranks.index(dist.get_rank()), len(ranks))
        group, kinds = dist.ProcessGroup(store, *place), dist.ProcessGroup.BackendType
        gloo = self._wires.build_gloo(
            lambda: c10d.ProcessGroupGloo(store, *place, timeout=PATIENCE), PATIENCE
        )
        group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
        group._set_default_backend(kinds.GLOO)
        if dist.is_nccl_available() and torch.cuda.is_available():
            options: Any = dist.ProcessGroupNCCL.Options()
            options._timeout = PATIENCE
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), *place, options)
            group._register_backend(torch.device("cuda"), kinds.NCCL, nccl)
            wires.UNLISTED_GROUPS.append(group)
            self._with_nccl.append(group)
        return group

    def cut(self) -> None:
        self._wires.cut()

    def release(self) -> None:
        self._wires.release()
        while self._with_nccl:
            wires.UNLISTED_GROUPS.remove(self._with_nccl.pop())


def wait(work: dist.Work) -> None:
    """The agent knows a rank that is stuck here by this file's name."""
    work.wait()


def wait_limited(work: dist.Work) -> None:
    """For an operation that all ranks have come to."""
    if seconds := os.environ.get("HOROVOD_GLOO_TIMEOUT_SECONDS"):
        work.wait(datetime.timedelta(seconds=float(seconds)))
    else:
        work.wait()
