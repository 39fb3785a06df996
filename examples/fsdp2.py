"""FSDP2 with no word of reconvene, which resumes from its own checkpoints at any world size.

reconvene run --nproc-per-node=2 --max-restarts=3 examples/fsdp2.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=500)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)).to(device)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())


def shards() -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


first = max((int(path.name) for path in Path("checkpoints").glob("[0-9]*")), default=0)
if first:
    dcp.load(saved := shards(), checkpoint_id=f"checkpoints/{first}")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
if dist.get_rank() == 0:
    print(f"starting at step {first}")

for step in range(first + 1, options.steps + 1):
    batch = torch.randn(24, 8, generator=torch.Generator().manual_seed(step))
    inputs = batch.chunk(dist.get_world_size())[dist.get_rank()].to(device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
    optimizer.step()
    if step % 100 == 0:
        # It gets its name only once it is whole.
        dcp.save(shards(), checkpoint_id="checkpoints/draft")
        if dist.get_rank() == 0:
            Path("checkpoints/draft").rename(f"checkpoints/{step}")

total = sum(each.full_tensor().sum().item() for each in model.parameters())
if dist.get_rank() == 0:
    print(f"ended with weights {total:.6f}")
dist.barrier()
dist.destroy_process_group()
