"""Says where it is, proves the group with an all-reduce, and waits for the file named by WAIT_FOR."""

import os
import socket

import torch
import torch.distributed as dist

import kit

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
kit.wait_for(*os.environ.get("WAIT_FOR", "").split())
dist.barrier()
dist.destroy_process_group()
