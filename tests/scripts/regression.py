"""Elastic training in float64, for STEPS steps or until the file `done` exists.

Descent forgets old errors, so `trace` sums the weights of all steps: a lost or repeated sample stays in it.
While the file `slowly` exists it takes little CPU, for a test that only waits.
"""

import os
import time

import kit
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import reconvene as rc

STEPS = int(os.environ.get("STEPS", 10**9))
# Only the memory of a worker that lives through all recoveries can show a leak.
IS_REPLACEMENT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
BALLAST = 0 if IS_REPLACEMENT else int(os.environ.get("BALLAST", 0))


def usage():
    with open("/proc/self/statm") as file:
        megabytes = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    descriptors, threads = (len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task"))
    return {"descriptors": descriptors, "threads": threads, "megabytes": megabytes}


def all_are_done():
    votes = torch.tensor(int("STEPS" not in os.environ and os.path.exists("done")))
    dist.all_reduce(votes)
    return state.steps >= STEPS or votes > 0


if "NCCL" in os.environ:
    import gpu

    gpu.init()
    device = gpu.DEVICE
else:
    rc.init()
    device = torch.device("cpu")
os.environ.setdefault("RANK", "0")
kit.record(event="start")
data = torch.randn(1001, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
samples = TensorDataset(torch.arange(1001), data[:, :8], data[:, 8:])
loader = rc.ElasticLoader(samples, 50, seed=3, num_workers=int(os.environ.get("LOADERS", 0)))
torch.manual_seed(dist.get_rank())
model = torch.nn.Linear(8, 1, dtype=torch.float64).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step % 7))
state = rc.State(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, steps=0)
state.trace = torch.zeros(8, dtype=torch.float64, device=device)
if folder := os.environ.get("CHECKPOINTS"):
    state.checkpoint_to(folder, every_commits=int(os.environ.get("EVERY", 10**9)))


@rc.elastic
def train(state):
    ballast = torch.ones(BALLAST, dtype=torch.uint8)
    ddp = DistributedDataParallel(model)
    kit.record(
        event="enter", generation=rc.generation(), size=dist.get_world_size(), steps=state.steps, **usage()
    )
    while not all_are_done():
        for indices, inputs, targets in loader:
            optimizer.zero_grad()
            ((ddp(inputs.to(device)) - targets.to(device)).square().mean() * loader.weight).backward()
            optimizer.step()
            scheduler.step()
            state.trace += model.weight.detach()[0]
            state.steps += 1
            if os.environ.get("VERBOSE"):
                seen = indices.tolist() if loader.weight else []
                kit.record(event="step", step=state.steps, generation=rc.generation(), samples=seen)
            state.commit()
            time.sleep(0.1 if os.path.exists("slowly") else float(os.environ.get("PAUSE", 0)))
            if all_are_done():
                break
    return len(ballast)


train(state)
kit.record(event="end", steps=state.steps, weights=[*model.weight[0].tolist(), *state.trace.tolist()])
