"""Gives a test's script NCCL: the real one with NCCL=real, and otherwise the simulation.

It never sets the current device, as many scripts do not.
"""

import os

import torch

import reconvene as rc

IS_REAL = os.environ.get("NCCL") == "real"
_LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))

if IS_REAL:
    DEVICE = torch.device("cuda", _LOCAL_RANK % torch.cuda.device_count())
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. They then use sockets.
        os.environ.update(NCCL_HOSTID=f"host-{_LOCAL_RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
else:
    import simulated_nccl

    DEVICE = torch.device("cpu")
    simulated_nccl.install()


def init(**options):
    rc.init(None if IS_REAL else simulated_nccl.NAME, **options)
    backend = torch.distributed.get_backend_config()
    assert "nccl" in backend or "alone" in backend, backend


def stall():
    """Keeps what this rank queues from now on from running."""
    if IS_REAL:
        with torch.cuda.device(DEVICE):
            torch.cuda._sleep(10**11)
    else:
        simulated_nccl.is_stalled = True
