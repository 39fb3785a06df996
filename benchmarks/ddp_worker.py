"""Plain DDP. Prints `step RANK PID WORLD_SIZE TIME` after the first step, then idles for --idle seconds."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--idle", type=float, default=0)
parser.add_argument("--local_rank", help="deepspeed passes it")
arguments = parser.parse_args()

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model(torch.randn(8, 64)).square().mean().backward()
optimizer.step()
os.write(1, f"step {dist.get_rank()} {os.getpid()} {dist.get_world_size()} {time.monotonic()}\n".encode())
time.sleep(arguments.idle)
dist.barrier()
dist.destroy_process_group()
