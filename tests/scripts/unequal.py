"""Rank 1 makes a collective differently from the others. Usage: unequal.py [--elastic] MISTAKE ...

Each restart or recovery meets the next mistake.
"""

import atexit
import datetime
import os
import sys
import time

import kit
import torch
import torch.distributed as dist

PATIENCE = datetime.timedelta(seconds=3)


def larger(is_odd):
    dist.all_reduce(torch.ones(8 if is_odd else 4))


def smaller(is_odd):
    dist.all_reduce(torch.ones(2 if is_odd else 4))


def dtype(is_odd):
    dist.all_reduce(torch.ones(4, dtype=torch.float64 if is_odd else torch.float32))


def gathers_unevenly(is_odd):
    own = torch.ones(3 if is_odd else 2, 5)
    dist.all_gather([own.clone() for _ in range(dist.get_world_size())], own)


def broadcast(is_odd):
    if is_odd:
        dist.broadcast(torch.ones(4), 0)
    else:
        dist.all_reduce(torch.ones(4))


def barrier(is_odd):
    if is_odd:
        dist.barrier()
    else:
        dist.all_reduce(torch.ones(4))


def root(is_odd):
    dist.broadcast(torch.ones(4), 1 if is_odd else 0)


def skips(is_odd):
    if not is_odd:
        dist.all_reduce(torch.ones(4))
    dist.all_reduce(torch.ones(64))


def in_a_subgroup(is_odd):
    """Messages between two ranks come first, which Gloo counts among its operations."""
    group = dist.new_group([1, 2])
    if dist.get_rank():
        dist.send(torch.ones(1), 2, group) if is_odd else dist.recv(torch.ones(1), 1, group)
        for size in (4, 16 if is_odd else 4):
            dist.all_reduce(torch.ones(size), group=group, async_op=True).wait()


def other_order(is_odd):
    kit.meet("other_order")
    groups = [dist.new_group(timeout=PATIENCE), dist.new_group(timeout=PATIENCE)]
    for group in reversed(groups) if is_odd else groups:
        dist.all_reduce(torch.ones(4), group=group)


def same_width(is_odd):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if is_odd else torch.float32))


def leaves(is_odd):
    if is_odd:
        dist.destroy_process_group()
        atexit.register(time.sleep, 999)
        sys.exit()
    dist.all_reduce(torch.ones(4))


class Branching(torch.nn.Sequential):
    def forward(self, batch, skips_a_layer):
        return self[0](batch) if skips_a_layer else super().forward(batch)


def ddp(is_odd, logs_the_loss=True):
    model = torch.nn.parallel.DistributedDataParallel(Branching(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)))
    for step in range(5):
        loss = model(torch.ones(8), is_odd and step == 3).sum()
        loss.backward()
        if logs_the_loss:
            dist.all_reduce(loss.detach())


def ddp_alone(is_odd):
    ddp(is_odd, logs_the_loss=False)


def make(mistake, attempt=0):
    """Has healthy ranks meet, and then makes the mistake, which may only show at a timeout."""
    for size in range(1, 140):  # More than a log holds.
        dist.all_reduce(torch.ones(size))
    if mistake in ("smaller", "broadcast", "barrier", "root", "ddp") and "PATIENT" not in os.environ:
        kit.meet(f"{mistake}.{attempt}")
        dist.GroupMember.WORLD = dist.new_group(timeout=PATIENCE)  # Old releases cannot change a timeout.
    globals()[mistake](dist.get_rank() == 1)
    dist.barrier()


if __name__ == "__main__" and sys.argv[1] == "--elastic":
    import reconvene as rc

    rc.init()
    rc.elastic(lambda state: make(sys.argv[2 + kit.restarts()], kit.restarts()))(rc.State())
elif __name__ == "__main__":
    dist.init_process_group("gloo")
    make(sys.argv[1 + kit.restarts()], kit.restarts())
    dist.destroy_process_group()
