"""Sums the ranks. With HOLD, it does so again once that file exists."""

import os

import kit
import torch
import torch.distributed as dist


def total():
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    return int(value)


dist.init_process_group("gloo")
kit.record(**os.environ, total=total())
if hold := os.environ.get("HOLD"):
    kit.wait_for(hold)
    dist.new_group()  # This needs the store to be alive still.
    kit.record(again=total())
dist.barrier()
dist.destroy_process_group()
