"""Says where it is, and proves the group with an all-reduce."""

import os
import socket

import kit
import torch
import torch.distributed as dist

NAMES = (
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
)

dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(1))
kit.record(host=socket.gethostname(), total=int(total), **{name: os.environ[name] for name in NAMES})
dist.barrier()
dist.destroy_process_group()
