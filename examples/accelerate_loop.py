"""An accelerate loop that goes on from its last step after any failure or change of size.

reconvene run --nproc-per-node=2 --max-restarts=3 examples/accelerate_loop.py
"""

import argparse

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import reconvene as rc

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(3200, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=500, gamma=0.5)
rc.init()
state = rc.State(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, epoch=0)


@rc.elastic
def train(state):
    accelerator.print(f"starting at step {state.commits}")
    while state.epoch < options.epochs:
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                scheduler.step()
            state.commit()
        state.epoch += 1


train(state)
accelerator.print(f"ended with weights {sum(each.sum().item() for each in model.parameters()):.6f}")
accelerator.end_training()
