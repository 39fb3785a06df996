"""The private names of torch.distributed with which groups are formed and looked into."""

import datetime
import functools
import re
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from reconvene._compat import require
from reconvene.console import say

require(distributed_c10d, "_get_default_store", "_world.group_count", "_world.pg_names", feature="recovery")
require(dist, "ProcessGroup._get_backend", "Work.wait", feature="recovery")
require(torch, "_C.Future.wait", feature="recovery")

# The methods through which a ProcessGroup that is written in Python reaches its peers, up to torch 2.13.
_OPERATIONS = """
    _allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single
    allgather allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall
    alltoall_base barrier broadcast gather monitored_barrier new_group recv recv_anysource reduce
    reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced
    scatter send
""".split()  # noqa: SIM905

_wrapped_excepthooks: dict[object, Any] = {}


def default_store() -> dist.Store:
    """Returns the store of the default group."""
    return distributed_c10d._get_default_store()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Returns the group's backend for this type of device. Raises RuntimeError if it has none."""
    return group._get_backend(device)


def all_groups() -> list[dist.ProcessGroup]:
    """Returns the groups that torch has made in this process."""
    return list(distributed_c10d._world.pg_names)


@functools.cache
def group_operations() -> set[str]:
    """Returns the names of a ProcessGroup's collectives. Those of later releases show in their signatures."""
    signatures = {name: getattr(dist.ProcessGroup, name).__doc__ or "" for name in dir(dist.ProcessGroup)}
    return {*_OPERATIONS, *(name for name, text in signatures.items() if re.search(r"-> \S*\bWork\b", text))}


def reset_group_names() -> None:
    """Makes the next group's name start from 0 again, as it does in a new worker."""
    distributed_c10d._world.group_count = 0


def rendezvous(timeout: datetime.timedelta) -> Any:
    """Returns the store, rank and world size that `init_process_group` would get from the environment."""
    return next(distributed_c10d.rendezvous("env://", timeout=timeout))  # `rc.launch` replaces it there.


def init_default_group(backend: str, **options: Any) -> None:
    """Calls `init_process_group`, without the further `[rank0]:` that each call would add to tracebacks."""
    sys.excepthook = inner = _wrapped_excepthooks.pop(sys.excepthook, sys.excepthook)
    dist.init_process_group(backend, **options)
    _wrapped_excepthooks[sys.excepthook] = inner


def waitable_classes() -> tuple[Any, Any]:
    """Returns the class whose `wait` all asynchronous operations inherit, and the one for all futures."""
    for kind in dist.Work.__subclasses__():
        if "wait" in vars(kind) and ("Gloo" in kind.__qualname__ or "NCCL" in kind.__qualname__):
            say(f"torch's {kind.__qualname__} has its own wait, so a worker that is stuck there is not found")
    return dist.Work, torch._C.Future
