"""The private names and the variables of torch's NCCL backend and of torch.cuda.

Only a build for GPUs has them, so none is probed on import.
"""

import math
import os
from typing import Any, cast

import torch
import torch.distributed as dist

from reconvene import log
from reconvene._compat import available, require

# torch's watchdog still finds errors and timeouts, but leaves the rest to us.
WHEN_RECOVERING = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
DEFAULTS_WHEN_RECOVERING = {
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Otherwise it keeps asking a store that is gone, and sleeps for a minute after each error.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}
# The watchdog ends the process without first aborting, which would release wrong results.
_OTHERWISE = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}


def require_gpu_names() -> None:
    """Raises UnsupportedRelease unless this torch, which has found a GPU, tells which GPUs are in use."""
    require(torch, "_C._cuda_hasPrimaryContext", feature="recovery on GPUs")


def reports_errors() -> bool:
    """Tells whether this torch lets us ask a communicator for its error, as releases from 2.7 do."""
    return not dist.is_nccl_available() or hasattr(dist.ProcessGroupNCCL, "get_error")


def configure_watchdog(*, may_recover: bool) -> None:
    """Sets the variables that torch reads whenever it builds an NCCL backend."""
    if may_recover and reports_errors():
        os.environ.update(WHEN_RECOVERING)
        for name, value in DEFAULTS_WHEN_RECOVERING.items():
            os.environ.setdefault(name, value)
    else:
        os.environ.update(_OTHERWISE)


def default_options() -> Any:
    """Returns the options for a new NCCL backend, with torch's default timeout."""
    options = cast(Any, dist.ProcessGroupNCCL).Options()
    require(options, "_timeout", feature="Horovod on NCCL")
    options._timeout = dist.default_pg_timeout
    return options


def shut_down(backend: Any) -> None:
    """Ends a backend in order. The method is private in torch 2.6."""
    if hasattr(backend, "shutdown"):
        backend.shutdown()
    else:
        backend._shutdown()


def count_collectives(backend: Any) -> float:
    """Returns how many collectives a backend has queued, or NaN, which equals nothing, if it cannot tell."""
    if available(backend, "_get_sequence_number_for_group", otherwise="every recovery interrupts the script"):
        with log.suppress(RuntimeError):  # Not every backend counts.
            return float(backend._get_sequence_number_for_group())
    return math.nan


def has_context(index: int) -> bool:
    """Tells whether this process has a context on that GPU, without making one."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined, unused-ignore]


def gpu_uuids() -> list[str]:
    """Returns the UUIDs of the GPUs that the driver shows this process, without starting CUDA."""
    name = "_raw_device_uuid_amdsmi" if torch.version.hip else "_raw_device_uuid_nvml"
    if available(torch.cuda, name, otherwise="ranks whose GPUs only control groups keep apart get Gloo"):
        with log.suppress(OSError):
            return getattr(torch.cuda, name)() or []
    return []
