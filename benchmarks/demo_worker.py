"""The demo's training step, without end. Prints `step RANK PID WORLD_SIZE TIME STEP`.

With --alternate, it commits only in every other block of steps, and prints each block's time.
With --plain, it is an ordinary DDP job. With --sharded, it uses FSDP2.
"""

import os
import sys
import time
from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset
from train_lm import LanguageModel

import reconvene as rc

BLOCK = 4
CONTEXT = 64


def train(state: rc.State | SimpleNamespace, alternate: bool) -> None:
    ddp = state.model if sharded else DistributedDataParallel(state.model)
    began = time.monotonic()
    while True:
        for (window,) in state.loader:
            tokens = window.long()
            loss = nn.functional.cross_entropy(ddp(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            state.optimizer.zero_grad()
            (loss * state.loader.weight).backward()
            state.optimizer.step()
            commits = not alternate or state.step // BLOCK % 2
            state.step += 1
            if commits:
                state.commit()
            now, rank = time.monotonic(), dist.get_rank()
            if not alternate:
                os.write(
                    1, f"step {rank} {os.getpid()} {dist.get_world_size()} {now} {state.step}\n".encode()
                )
            elif state.step % BLOCK == 0:
                os.write(1, f"block {int(commits)} {now - began}\n".encode() if rank == 0 else b"")
                began = now


plain, sharded = "--plain" in sys.argv, "--sharded" in sys.argv
dist.init_process_group("gloo") if plain else rc.init()
text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
model = LanguageModel(CONTEXT)
if sharded:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
loader = rc.ElasticLoader(TensorDataset(text.unfold(0, CONTEXT + 1, CONTEXT)), 32)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
values = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
if plain:
    train(SimpleNamespace(**values, commit=lambda: None), False)
else:
    rc.elastic(train)(rc.State(**values), "--alternate" in sys.argv)
