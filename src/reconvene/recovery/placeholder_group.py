"""The default group of a new worker on its way to the elastic function: it has a rank, but no peers."""

from typing import Any, NoReturn

import torch.distributed as dist

from reconvene._compat.torch import releases
from reconvene.recovery.errors import RecoveryError

BACKEND = "reconvene_alone"
_OPERATIONS = """
    _allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single
    allgather allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall
    alltoall_base barrier broadcast gather monitored_barrier new_group recv recv_anysource reduce
    reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced
    scatter send
""".split()  # noqa: SIM905


def refuse(operation: str, decorator: str = "@rc.elastic") -> NoReturn:
    raise RecoveryError(
        f"{operation} was called before the {decorator} function, in a worker that was started to join a "
        "running job. Its peers are past this point. Move collectives, new groups and "
        "DistributedDataParallel into that function"
    )


def _refusing(name: str) -> Any:
    return lambda *_, **__: refuse(f"the collective `{name}`")


def init_alone(rank: int, world_size: int) -> None:
    methods = {name: _refusing(name) for name in _OPERATIONS} | {"getBackendName": lambda _: BACKEND}
    group = type("AloneGroup", (dist.ProcessGroup,), methods)
    dist.Backend.register_backend(
        BACKEND, lambda _, rank, size, __: group(rank, size), devices=["cpu", "cuda"]
    )
    releases.delegate_new_group()
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
