"""The private names of torch.distributed with which groups are formed and looked into."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from reconvene._compat import require

require(distributed_c10d, "_get_default_store", "_world.group_count", feature="recovery")
require(dist.ProcessGroup, "_get_backend", feature="recovery")


def default_store() -> dist.Store:
    """Returns the store of the default group."""
    return distributed_c10d._get_default_store()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Returns the group's backend for this type of device. Raises RuntimeError if it has none."""
    return group._get_backend(device)


def reset_group_names() -> None:
    """Makes the next group's name start from 0 again, as it does in a new worker."""
    distributed_c10d._world.group_count = 0
