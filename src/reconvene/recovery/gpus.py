"""Finds the GPUs that this process works on, and waits for them."""

import os
import socket
from collections.abc import Sequence

import torch

from reconvene._compat.torch import nccl


def in_use() -> list[torch.device]:
    """Returns the GPUs on which this process has a context, as a script need not set a current device."""
    if not torch.cuda.is_initialized():
        return []
    return [torch.device("cuda", each) for each in range(torch.cuda.device_count()) if nccl.has_context(each)]


def current_streams() -> list[torch.cuda.Stream]:
    """Returns the calling thread's stream on each GPU that is in use."""
    return [torch.cuda.current_stream(device) for device in in_use()]


def synchronize() -> None:
    """Waits for what the calling thread has queued on each GPU."""
    for stream in current_streams():
        stream.synchronize()


def host_id() -> str:
    """Returns a name that ranks share if NCCL takes them to be on one host."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def identity(device: torch.device) -> str:
    """Returns a name that ranks share if NCCL takes them to be on one GPU."""
    return f"{host_id()}/{torch.cuda.get_device_properties(device).uuid}"


def are_distinct(identities: Sequence[str]) -> bool:
    """Tells whether each rank has a GPU of its own. One that has none gives an empty identity."""
    return all(identities) and len(set(identities)) == len(identities)


def own_device(kind: str) -> torch.device:
    """Returns this rank's device of one kind, for a tensor that has no counterpart here to go by."""
    module = torch.get_device_module(kind)
    if kind == "cpu" or not module.is_available():
        return torch.device("cpu")
    if kind != "cuda":
        return torch.device(kind)
    by_rank = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) % module.device_count())
    used = in_use()
    # Device 0 is current, and often has a context, without the script having chosen it.
    return by_rank if by_rank in used or not used else used[-1]
