"""The private names of torch with which commits are copied from GPUs."""

import os

import torch
from torch import Tensor

from reconvene import log
from reconvene._compat import require

require(torch, "_foreach_norm", feature="commits from GPUs")

_PORTABLE = 1  # `cudaHostRegisterPortable`: the memory counts as pinned for every device.
_owners: dict[int, tuple[int, torch.device]] = {}  # The process and the GPU that have pinned each address.


def norms(tensors: list[Tensor]) -> Tensor:
    """Returns the sum of each tensor's magnitudes, with few kernels and no large temporary."""
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        # Eight-bit floats have no norm, but their bits can be read as a type that has.
        readable = (
            tensor if tensor.itemsize > 1 else tensor.reshape(-1)[: tensor.numel() // 2 * 2].view(torch.half)
        )
        by_type.setdefault(readable.dtype, []).append(readable)
    sums = (
        torch._foreach_norm(each, 1, dtype=torch.promote_types(dtype, torch.float32))
        for dtype, each in by_type.items()
    )
    return torch.cat([torch.stack(each).double() for each in sums])


def register(address: int, size: int, device: torch.device) -> None:
    """Pins host memory if it can. That needs a context, which only this GPU is sure to have already."""
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0:
            _owners[address] = os.getpid(), device
            return
        # CUDA keeps the error for the next kernel's launch, which should not be one of the script's.
        with log.suppress(RuntimeError):
            torch.zeros(1, device=device).add_(1)


def unregister(address: int) -> None:
    """Undoes `register`, but not in a forked child, which must not call CUDA."""
    if (owner := _owners.pop(address, None)) and owner[0] == os.getpid():
        with torch.cuda.device(owner[1]):
            torch.cuda.cudart().cudaHostUnregister(address)
