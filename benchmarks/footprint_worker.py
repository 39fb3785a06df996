"""Trains with no output, heartbeat or collective after its first line, which costs the most to watch."""

import time

import torch

model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
print("started", flush=True)
while True:
    model(torch.randn(512, 512)).square().mean().backward()
    optimizer.step()
    time.sleep(0.02)
