"""Trains one KIND of parallel model in float64, for STEPS steps or until the file `done` exists.

It then trains another for as many steps with nothing in between, and records how far the two are apart.
With RESIZES, nothing depends on how a batch is split, and the other model is an unsharded one on each rank.
"""

import os
import time

import kit
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reconvene as rc

KIND, RESIZES = os.environ["KIND"], "RESIZES" in os.environ
STEPS = int(os.environ.get("STEPS", 10**9))
DATA = torch.randn(240, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index] + (0 if RESIZES else torch.randn(8, dtype=torch.float64) / 10)


def make_model():
    """It is large enough for a node's workers to divide it among them."""
    torch.manual_seed(0)
    noise = [nn.Identity(), nn.Identity()] if RESIZES else [nn.BatchNorm1d(250), nn.Dropout(0.3)]
    return nn.Sequential(
        nn.Linear(8, 250), *noise, nn.Linear(250, 140), nn.Tanh(), nn.Linear(140, 8)
    ).double()


def make():
    model, size, shares = make_model(), dist.get_world_size(), None
    if KIND == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    if KIND in ("fsdp2", "hsdp"):
        shape, names = ((size,), ("shard",)) if KIND == "fsdp2" else ((size // 2, 2), ("replicate", "shard"))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model[3], mesh=mesh)
        fully_shard(model, mesh=mesh)
    if KIND == "tp":
        mesh = init_device_mesh("cpu", (1, size), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"3": ColwiseParallel(), "5": RowwiseParallel()})
        shares = None if "NO_MESH" in os.environ else mesh["dp"]
    if KIND.startswith("zero"):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01, eps=1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    torch.manual_seed(100 + (shares.get_local_rank() if shares else dist.get_rank()))
    return model, optimizer, rc.ElasticLoader(Samples(), 24, **({"mesh": shares} if shares else {}))


def steps(model, optimizer, loader):
    is_replicated = KIND == "ddp" or KIND.startswith("zero")
    wrapped = nn.parallel.DistributedDataParallel(model) if is_replicated else model
    while True:
        for batch in loader:
            optimizer.zero_grad()
            ((wrapped(batch) - batch.flip(1)).square().mean() * loader.weight).backward()
            optimizer.step()
            yield


def steps_alone(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    loader = rc.ElasticLoader(Samples(), 24)
    while True:
        for _ in loader:
            shares = [None] * dist.get_world_size()
            dist.all_gather_object(shares, loader.indices)
            batch = DATA[sum(shares, [])]  # noqa: RUF017
            optimizer.zero_grad()
            (model(batch) - batch.flip(1)).square().mean().backward()
            optimizer.step()
            yield


def all_are_done():
    votes = torch.tensor(int(os.path.exists("done")))
    dist.all_reduce(votes)
    return state.steps >= STEPS or votes > 0


def numbers(model):
    tensors = (
        each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()
    )
    return torch.cat([each.double().flatten() for each in tensors])


rc.init()
kit.record(event="start")
model, optimizer, loader = make()
state = rc.State(
    model=model, optimizer=optimizer.optim if KIND == "zero_inner" else optimizer, loader=loader, steps=0
)
if "CHECKPOINTS" in os.environ:
    state.checkpoint_to("saved", every_commits=int(os.environ["CHECKPOINTS"]))


@rc.elastic
def train(state):
    kit.record(event="enter", generation=rc.generation(), size=dist.get_world_size(), steps=state.steps)
    training = steps(model, optimizer, loader)
    while not all_are_done():
        next(training)
        state.steps += 1
        kit.record(event="commit", generation=rc.generation(), steps=state.steps)
        state.commit()
        kit.record(event="step", generation=rc.generation(), steps=state.steps)
        time.sleep(float(os.environ.get("PAUSE", 0)))


train(state)
trained = numbers(model)
other, *rest = (make_model(),) if RESIZES else make()
for _ in zip(range(state.steps), steps_alone(other) if RESIZES else steps(other, *rest), strict=False):
    pass
kit.record(event="end", steps=state.steps, distance=(trained - numbers(other)).abs().max().item())
