"""A small model. Prints `step RANK PID WORLD_SIZE TIME GENERATION` after each step's commit."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import reconvene as rc

rc.init()
if rc.generation() > 1:
    time.sleep(float(os.environ.get("SET_UP_SECONDS", 0)))
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


@rc.elastic
def train(state: rc.State) -> None:
    ddp = DistributedDataParallel(model)
    while True:
        optimizer.zero_grad()
        ddp(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        state.commit()
        line = f"step {dist.get_rank()} {os.getpid()} {dist.get_world_size()} {time.monotonic()}"
        os.write(1, f"{line} {rc.generation()}\n".encode())
        time.sleep(0.01)


train(rc.State(model=model, optimizer=optimizer))
