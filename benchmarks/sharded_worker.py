"""Trains a model whose parameters and AdamW state take 1 GB, with `fsdp2` or `tp`, tensor parallelism.

Given a number too, one worker is killed that often, and every other time the commits in memory are destroyed
first. Rank 0 prints the seconds since the kill as the next step begins and ends: `ends disk SECONDS`.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reconvene as rc

WIDTH, LAYERS = 2048, 20
KIND, KILLS = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 0

rc.init()
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
with torch.device("meta"):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
if KIND == "tp":
    plan = {str(layer): RowwiseParallel() if layer % 2 else ColwiseParallel() for layer in range(LAYERS)}
    parallelize_module(model, mesh, plan)
else:
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
model.to_empty(device="cpu")
for parameter in model.parameters():
    nn.init.constant_(parameter, 1 / WIDTH)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
state = rc.State(model=model, optimizer=optimizer)
if KILLS:
    state.checkpoint_to("checkpoints", every_commits=3, keep=1)


def report(*words: object) -> None:
    if dist.get_rank() == 0:
        print(*words, flush=True)


def report_pause(moment: str, kills: int) -> None:
    dist.barrier()
    if kills:
        report(moment, "memory" if kills % 2 else "disk", time.time() - float(Path("killed").read_text()))


def step() -> None:
    model(torch.ones(1, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@rc.elastic
def train(state: rc.State) -> None:
    report("bytes", 3 * sum(parameter.nbytes for parameter in model.parameters()))
    while not KILLS:
        step()
        state.commit()
        report("step")
    kills = rc.generation() - 1
    report_pause("begins", kills)
    for number in range(3):
        step()
        if not number:
            report_pause("ends", kills)
        state.commit()
    # Either way the next step is the same one, and no save is under way.
    while not Path(f"checkpoints/commit-{state.commits:09}").exists():
        time.sleep(0.1)
    time.sleep(1)
    if kills < KILLS:
        if kills % 2:
            for file in state._state_store.memory.node.own:
                file.erase()
        dist.barrier()
        if dist.get_rank() == 1:
            Path("killed").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()


train(state)
