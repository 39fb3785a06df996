"""The default group of a worker on its way to the elastic function: it has a rank, but no peers."""

import functools
from typing import Any, NoReturn

import torch.distributed as dist

from reconvene._compat.torch import c10d, releases
from reconvene.diagnosis import classify
from reconvene.recovery.errors import Aborted, RecoveryError

BACKEND = "reconvene_alone"

_has_lost_peers = False


def refuse(operation: str, decorator: str = "@rc.elastic") -> NoReturn:
    """Raises the error for an operation that needs peers. Only in a new worker is that the script's fault."""
    if _has_lost_peers:
        raise Aborted(classify.ABORTED)
    raise RecoveryError(
        f"{operation} was called before the {decorator} function, in a worker that was started to join a "
        "running job. Its peers are past this point. Move collectives, new groups and "
        "DistributedDataParallel into that function"
    )


def _refusing(name: str) -> Any:
    return lambda *_, **__: refuse(f"the collective `{name}`")


@functools.cache
def _register() -> None:
    methods = {name: _refusing(name) for name in c10d.group_operations()}
    group = type("PlaceholderGroup", (dist.ProcessGroup,), {**methods, "getBackendName": lambda _: BACKEND})
    dist.Backend.register_backend(
        BACKEND, lambda _, rank, size, __: group(rank, size), devices=["cpu", "cuda"]
    )
    releases.delegate_new_group()


def init(rank: int, world_size: int, *, has_lost_peers: bool) -> None:
    """Makes a default group that refuses every collective, in a new worker or one that has lost its peers."""
    global _has_lost_peers
    _has_lost_peers = has_lost_peers
    _register()
    c10d.init_default_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
