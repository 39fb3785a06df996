"""Steps with an all-reduce and a commit, or with PLAIN a heartbeat, until the file `done` exists.

The file `hang.RANK` makes that rank hang, once. SLOW names a rank that dawdles at every step.
"""

import contextlib
import os
import time

import kit
import torch
import torch.distributed as dist

import reconvene as rc


def load_batch():
    time.sleep(0.2 if os.environ.get("SLOW") == str(dist.get_rank()) else 0.01)


def hang_if_told():
    with contextlib.suppress(FileNotFoundError):
        os.remove(f"hang.{dist.get_rank()}")
        time.sleep(999)


def train(state):
    kit.record(steps=state.steps)
    while True:
        load_batch()
        hang_if_told()
        dist.all_reduce(done := torch.tensor(int(os.path.exists("done"))))
        state.steps += 1
        state.commit()
        if state.steps > 1:  # A recovery may go back one commit, to the last that all ranks hold.
            kit.touch("stepped")
        if done:
            return


class Plain:
    steps = 0
    commit = staticmethod(rc.heartbeat)


if os.environ.get("PLAIN"):
    dist.init_process_group("gloo")
    train(Plain())
    dist.destroy_process_group()
else:
    rc.init()
    rc.elastic(train)(rc.State(steps=0))
