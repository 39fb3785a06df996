"""Plain DDP without end. Prints `step RANK PID WORLD_SIZE TIME` after each step."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    os.write(1, f"step {dist.get_rank()} {os.getpid()} {dist.get_world_size()} {time.monotonic()}\n".encode())
    time.sleep(0.02)
