"""Trains `ddp` on a dataset, or `fsdp2` on a stream, up to the end of the epoch in which `done` appears."""

import os
import sys
import time

import failing_storage
import kit
import soak_model
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import reconvene as rc

IS_SHARDED = sys.argv[1] == "fsdp2"
PAUSE = 0.05


def all_are_done():
    votes = torch.tensor(int(os.path.exists("done")))
    dist.all_reduce(votes)
    return bool(votes)


kit.record(event="start")
failing_storage.install()
rc.init()
model = soak_model.Model()
if IS_SHARDED:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.wide, mesh=mesh)
    fully_shard(model, mesh=mesh)
dataset = rc.Shards(soak_model.SHARDS, iter) if IS_SHARDED else range(soak_model.SAMPLES)
loader = rc.ElasticLoader(dataset, soak_model.BATCH, seed=3)
# `made_by` is the generation that has made the last step, so that the line of steps can be followed back.
state = rc.State(**soak_model.training(model), loader=loader, steps=0, made_by=0)
state.checkpoint_to("saved", every_commits=5)


@rc.elastic
def train(state):
    wrapped = model if IS_SHARDED else DistributedDataParallel(model)
    generation, size = rc.generation(), dist.get_world_size()
    kit.record(event="enter", generation=generation, size=size, steps=state.steps, made_by=state.made_by)
    while True:
        for samples in loader:
            began = time.monotonic()
            soak_model.descend(state, wrapped(samples, state.steps + 1, loader.weight, size))
            state.steps, state.made_by = state.steps + 1, generation
            step = {"generation": generation, "step": state.steps, "epoch": loader.epoch}
            used = samples.tolist() if loader.weight else []
            kit.record(event="step", **step, samples=used, began=began, ended=time.monotonic())
            state.commit()
            time.sleep(PAUSE)
        if all_are_done():
            return soak_model.results(state)


results = train(state)
kit.record(event="end", steps=state.steps, made_by=state.made_by, epochs=loader.epoch, results=results)
