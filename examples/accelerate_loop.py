"""An accelerate loop with no word of reconvene, which resumes from its own checkpoints.

reconvene run --nproc-per-node=2 --max-restarts=3 examples/accelerate_loop.py
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1000)
options = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

first = max((int(path.name) for path in Path("checkpoints").glob("[0-9]*")), default=0)
if first:
    accelerator.load_state(f"checkpoints/{first}")
accelerator.print(f"starting at step {first}")

for step in range(first + 1, options.steps + 1):
    dice = torch.Generator().manual_seed(step * accelerator.num_processes + accelerator.process_index)
    inputs = torch.randn(16, 8, generator=dice).to(accelerator.device)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    if step % 100 == 0:
        # It gets its name only once it is whole.
        accelerator.save_state("checkpoints/draft")
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            Path("checkpoints/draft").rename(f"checkpoints/{step}")

accelerator.print(f"ended with weights {sum(each.sum().item() for each in model.parameters()):.6f}")
accelerator.end_training()
