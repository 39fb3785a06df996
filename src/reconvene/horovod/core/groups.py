"""torch groups that only their members make, each for one sequence of operations."""

import datetime
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from reconvene._compat.torch import releases
from reconvene.recovery import exchange, gloo, gpus, nccl
from reconvene.recovery.runtime import Runtime

# A lane waits for peers that are busy in their own code. The agents watch for those that are gone.
PATIENCE = datetime.timedelta(days=7)


class Lanes:
    """Of one `hvd.init` in one generation."""

    def __init__(self, prefix: str, run: Runtime) -> None:
        self._store: Any = dist.PrefixStore(prefix, c10d._get_default_store())
        self._wires = gloo.GlooSockets(threading.Condition())
        self._run = run
        self._communicators = run.communicators
        self._stores: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.Store] = weakref.WeakKeyDictionary()
        self._nccl_backends: list[object] = []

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
        self._stores[group] = store
        return group

    def add_gpu(self, lane: dist.ProcessGroup, device: torch.device) -> None:
        """Lets a lane carry this GPU's tensors: through NCCL, or through Gloo if members share a GPU.

        All members call it at their first such operation, since starting CUDA fixes the visible devices.
        """
        kinds, cuda = dist.ProcessGroup.BackendType, torch.device("cuda")
        identity = gpus.identity(device) if dist.is_nccl_available() else ""
        if not (gpus.are_distinct(exchange.gather(identity, lane)) and self._communicators):
            lane._register_backend(cuda, kinds.GLOO, lane._get_backend(torch.device("cpu")))
            return
        backend = self._wires.build(lambda: nccl.new_backend(lane, self._stores[lane], device))
        lane._register_backend(cuda, kinds.NCCL, backend)
        self._nccl_backends.append(backend)
        self._communicators.add(backend)
        self._run.note_nccl()
        self._communicators.connect(lane, device, self._wires)

    def check(self) -> None:
        """Raises unless what the GPUs have finished so far can be trusted."""
        if self._communicators:
            self._communicators.check()

    def cut(self) -> None:
        self._wires.cut()

    def release(self) -> None:
        self._wires.release()
        while self._communicators and self._nccl_backends:
            self._communicators.remove(self._nccl_backends.pop())


def wait(work: dist.Work) -> None:
    """The agent knows a rank that is stuck here by this file's name."""
    work.wait()


def wait_limited(work: dist.Work, tensor: torch.Tensor) -> None:
    """Waits for an operation on this tensor that all ranks have come to. NCCL keeps its own timeout."""
    if not tensor.is_cuda and (seconds := os.environ.get("HOROVOD_GLOO_TIMEOUT_SECONDS")):
        work.wait(datetime.timedelta(seconds=float(seconds)))
    else:
        work.wait()
