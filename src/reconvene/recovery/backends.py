"""Chooses the default group's backend for a script that names none."""

import os

import torch
import torch.distributed as dist

from reconvene._compat.torch import nccl
from reconvene.recovery import gpus

GLOO = "gloo"
GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def choose(store: dist.Store, world_size: int) -> str:
    """Adds NCCL if every rank can have a GPU of its own. All ranks call it, and get the same answer."""
    votes = dist.PrefixStore("reconvene/backend", store)
    count = torch.cuda.device_count() if dist.is_nccl_available() else 0  # This does not start CUDA.
    if not count or votes.add(_visible_gpus(), 1) > count:
        votes.compare_set("choice", "", GLOO)
    elif votes.add("ranks with a GPU", 1) == world_size:
        votes.compare_set("choice", "", GLOO_AND_NCCL)
    return votes.get("choice").decode()


def _visible_gpus() -> str:
    """Returns a name that ranks share if they see the same GPUs, and so have to share them out."""
    # A scheduler may hide GPUs by variables, or by control groups. Then each rank calls its own number 0.
    visible = [os.environ.get(name, "") for name in _VISIBLE_DEVICES]
    return "/".join([gpus.host_id(), *visible, *nccl.gpu_uuids()])
