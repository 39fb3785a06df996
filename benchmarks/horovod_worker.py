"""The demo's training step, under any Horovod. Prints `step RANK PID WORLD_SIZE TIME` after each."""

import os
import sys
import time

import horovod.torch as hvd
import torch
from train_lm import LanguageModel

CONTEXT = 64

hvd.init()
torch.manual_seed(0)
is_small = "--small" in sys.argv
model = torch.nn.Linear(CONTEXT, CONTEXT) if is_small else LanguageModel(CONTEXT)
optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=5e-3), model.named_parameters())


def train(state: object = None) -> None:
    while True:
        optimizer.zero_grad()
        inputs = torch.randn(8, CONTEXT) if is_small else torch.randint(256, (8, CONTEXT))
        model(inputs).square().mean().backward()
        optimizer.step()
        if state:
            state.commit()
            time.sleep(0.01)
        os.write(1, f"step {hvd.rank()} {os.getpid()} {hvd.size()} {time.monotonic()}\n".encode())


if os.environ.get("HOROVOD_ELASTIC"):
    hvd.elastic.run(train)(hvd.elastic.TorchState(model, optimizer))
else:
    train()
