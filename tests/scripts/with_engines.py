"""Trains DeepSpeed engines of every kind side by side, up to step STEPS or until the file `done` exists.

With KILL, rank 1 kills itself once in that step, and the engines are compared with undisturbed ones.
Without, there are checkpoints.
"""

import os
import signal

import engines
import kit
import torch
import torch.distributed as dist

import reconvene as rc

KILL = int(os.environ.get("KILL", 0))


def summaries(trained):
    return {name: engines.summary(engine) for name, engine in trained.items()}


def all_are_done():
    votes = torch.tensor(int(os.path.exists("done")))
    dist.all_reduce(votes)
    return state.steps >= int(os.environ.get("STEPS", 10**9)) or votes > 0


rc.init()
# Only the first workers make the right weights, so that none can be missing from a commit.
trained = engines.make_all(seed=int(os.path.exists("begun")))
values = {f"zero{name}": engine for name, engine in trained.items()}
state = rc.State(steps=0, listed=[values.pop("zero1"), values.pop("zero3")], **values)
if not KILL:
    state.checkpoint_to("saved")


@rc.elastic
def train(state):
    kit.touch("begun")
    place = {"generation": rc.generation(), "size": dist.get_world_size()}
    kit.record(event="enter", **place, steps=state.steps, engines=summaries(trained))
    while not all_are_done():
        for engine in trained.values():
            engines.step(engine)
        state.steps += 1
        kit.record(event="step", **place, steps=state.steps, engines=not KILL and summaries(trained))
        if state.steps == KILL and kit.rank() == 1 and not kit.restarts():
            os.kill(os.getpid(), signal.SIGKILL)
        state.commit()


train(state)
if KILL:
    undisturbed = engines.make_all(seed=0)
    for _ in range(state.steps):
        for engine in undisturbed.values():
            engines.step(engine)
    seen = [[each.module.seen.item() for each in group.values()] for group in (trained, undisturbed)]
    kit.record(event="end", engines=summaries(trained), undisturbed=summaries(undisturbed), seen=seen)
else:
    torch.save({name: engines.weights(engine) for name, engine in trained.items()}, f"weights{kit.rank()}.pt")
