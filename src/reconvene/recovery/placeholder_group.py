"""The default group of a new worker on its way to the elastic function: it has a rank, but no peers."""

from typing import Any, NoReturn

import torch.distributed as dist

from reconvene._compat.torch import c10d, releases
from reconvene.recovery.errors import RecoveryError

BACKEND = "reconvene_alone"


def refuse(operation: str, decorator: str = "@rc.elastic") -> NoReturn:
    """Raises the RecoveryError for an operation that needs peers."""
    raise RecoveryError(
        f"{operation} was called before the {decorator} function, in a worker that was started to join a "
        "running job. Its peers are past this point. Move collectives, new groups and "
        "DistributedDataParallel into that function"
    )


def _refusing(name: str) -> Any:
    return lambda *_, **__: refuse(f"the collective `{name}`")


def init(rank: int, world_size: int) -> None:
    """Makes a default group that refuses every collective."""
    methods = {name: _refusing(name) for name in c10d.group_operations()}
    group = type("PlaceholderGroup", (dist.ProcessGroup,), {**methods, "getBackendName": lambda _: BACKEND})
    dist.Backend.register_backend(
        BACKEND, lambda _, rank, size, __: group(rank, size), devices=["cpu", "cuda"]
    )
    releases.delegate_new_group()
    c10d.init_default_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
