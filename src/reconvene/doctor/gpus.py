"""Finds the versions of the GPUs' driver and of NCCL, and whether each rank has a GPU of its own."""

import ctypes
import os
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from reconvene import log
from reconvene.doctor.findings import Finding, Grade
from reconvene.text import rank_list

ABSENT = "absent"
NVML_VERSION_SIZE = 80


def gpu_versions() -> dict[str, str]:
    """Returns the versions of the driver and of NCCL, by name. Neither needs CUDA to be started."""
    return {"GPU driver": _nvidia_driver() or _amd_driver() or ABSENT, "NCCL": _nccl() or ABSENT}


def own_gpu_id() -> str:
    """Returns a name for this rank's GPU that no other GPU has, or nothing if NCCL has none to use."""
    index = int(os.environ["LOCAL_RANK"])
    if not (dist.is_nccl_available() and torch.cuda.is_available() and index < torch.cuda.device_count()):
        return ""
    found = torch.cuda.get_device_properties(index)
    # Some of AMD's cards have no UUID, and older releases of torch give no bus.
    return f"{socket.gethostname()} {found.uuid} {getattr(found, 'pci_bus_id', '')}"


def why_not_nccl(by_rank: Sequence[str]) -> Finding | None:
    """Returns what keeps ranks with these GPUs from using NCCL, which needs one for each."""
    users = Counter(by_rank)
    if without := [rank for rank, gpu in enumerate(by_rank) if not gpu]:
        why = f"there is no GPU for {rank_list(without)}"
    elif sharing := [rank for rank, gpu in enumerate(by_rank) if users[gpu] > 1]:
        why = f"{rank_list(sharing)} share GPUs"
    else:
        return None
    return Finding("devices", Grade.WARNING, f"NCCL was not tried, as {why}", "give each worker its own GPU")


def _nccl() -> str:
    if not dist.is_nccl_available():
        return ""
    # torch knows only the version that it was built with, which is right if it is linked statically.
    with log.suppress(OSError):
        loaded = ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2", os.RTLD_NOLOAD)
        loaded.ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
        return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    return ".".join(map(str, torch.cuda.nccl.version()))


def _nvidia_driver() -> str:
    """Asks the driver's library, since a container may show neither /proc/driver nor /sys/module."""
    with log.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if status := nvml.nvmlInit_v2():
            return f"not working (NVML error {status})"
        version = ctypes.create_string_buffer(NVML_VERSION_SIZE)
        nvml.nvmlSystemGetDriverVersion(version, NVML_VERSION_SIZE)
        nvml.nvmlShutdown()
        return version.value.decode(errors="replace")
    return ""


def _amd_driver() -> str:
    module = Path("/sys/module/amdgpu")
    if not (torch.version.hip and module.exists()):
        return ""
    with log.suppress(OSError):
        return (module / "version").read_text().strip()
    return f"that of Linux {os.uname().release}"  # The kernel's own has no version.
