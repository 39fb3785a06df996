"""The torch groups that carry Horovod's operations. Only their members make them, and no script sees them."""

import datetime
import os
import threading
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from reconvene._compat.torch import c10d, releases
from reconvene._compat.torch.horovod import register_backend
from reconvene.recovery import exchange, gloo, gpus, nccl
from reconvene.recovery.runtime import Runtime

# A group waits for peers that are busy in their own code. The agents watch for those that are gone.
GROUP_TIMEOUT = datetime.timedelta(days=7)
_Backend = dist.ProcessGroup.BackendType


class PrivateGroups:
    """The groups of one `hvd.init` in one generation. Each carries one sequence of operations."""

    def __init__(self, prefix: str, runtime: Runtime) -> None:
        self._store = dist.PrefixStore(prefix, c10d.default_store())
        self._sockets = gloo.GlooSockets(threading.Condition())
        self._runtime = runtime
        self._communicators = runtime.communicators
        self._stores: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.Store] = weakref.WeakKeyDictionary()
        self._nccl_backends: list[object] = []

    def open(self, name: str, ranks: Sequence[int]) -> dist.ProcessGroup:
        """Returns a new Gloo group of these ranks, once all of them have asked for it."""
        # On a connection of its own, so that other groups can open meanwhile.
        store = dist.PrefixStore(name, releases.clone_store(self._store))
        store.set_timeout(GROUP_TIMEOUT)
        rank, size = ranks.index(dist.get_rank()), len(ranks)
        group = dist.ProcessGroup(store, rank, size)
        backend = self._sockets.build_gloo(
            lambda: distributed_c10d.ProcessGroupGloo(store, rank, size, timeout=GROUP_TIMEOUT), GROUP_TIMEOUT
        )
        register_backend(group, "cpu", _Backend.GLOO, backend)
        self._stores[group] = store
        return group

    def add_gpu(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Lets a group carry this GPU's tensors: through NCCL, or through Gloo if members share a GPU.

        All members call it at their first such operation, since starting CUDA fixes the visible devices.
        """
        identity = gpus.identity(device) if dist.is_nccl_available() else ""
        if not (gpus.are_distinct(exchange.gather(identity, group)) and self._communicators):
            register_backend(group, "cuda", _Backend.GLOO, c10d.backend_of(group, torch.device("cpu")))
            return
        backend = self._sockets.build(lambda: nccl.new_backend(group, self._stores[group], device))
        register_backend(group, "cuda", _Backend.NCCL, backend)
        self._nccl_backends.append(backend)
        self._communicators.add(backend)
        self._runtime.require_nccl_recovery()
        self._communicators.connect(group, device, self._sockets)

    def check(self) -> None:
        """Raises unless what the GPUs have finished so far can be trusted."""
        if self._communicators:
            self._communicators.check()

    def abort(self) -> None:
        """Makes every Gloo operation of these groups fail, here and on the peers."""
        self._sockets.cut()

    def release(self) -> None:
        """Frees the groups' sockets and communicators. Call it once every peer has left them too."""
        self._sockets.release()
        while self._communicators and self._nccl_backends:
            self._communicators.remove(self._nccl_backends.pop())


def wait(work: dist.Work) -> None:
    """Waits for an operation. The agent knows a rank that is stuck here by this file's name."""
    work.wait()


def wait_with_timeout(work: dist.Work, tensor: torch.Tensor) -> None:
    """Waits for an operation on this tensor that all ranks have come to. NCCL keeps its own timeout."""
    if not tensor.is_cuda and (seconds := os.environ.get("HOROVOD_GLOO_TIMEOUT_SECONDS")):
        work.wait(datetime.timedelta(seconds=float(seconds)))
    else:
        work.wait()
