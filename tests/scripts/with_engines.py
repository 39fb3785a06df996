"""Trains the DeepSpeed engines that KINDS names side by side, for STEPS steps or until `done` exists.

Rank 1 kills itself once in each of the steps in KILLS. The engines are then compared with undisturbed ones.
"""

import os
import signal
import time

import engines
import kit
import torch
import torch.distributed as dist

import reconvene as rc

KINDS = os.environ.get("KINDS", "").split() or list(engines.KINDS)
KILLS = list(map(int, os.environ.get("KILLS", "").split()))


def summaries(trained):
    return {name: engines.summary(engine) for name, engine in trained.items()}


def all_are_done():
    votes = torch.tensor(int(os.path.exists("done")))
    dist.all_reduce(votes)
    return state.steps >= int(os.environ.get("STEPS", 10**9)) or votes > 0


rc.init()
# Only the first workers make the right weights, so that none can be missing from a commit.
trained = engines.make_all(KINDS, seed=int(os.path.exists("begun")))
state = rc.State(steps=0, **{f"zero{name}": engine for name, engine in trained.items()})
if "CHECKPOINTS" in os.environ:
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
        kit.record(event="step", **place, steps=state.steps, engines=not KILLS and summaries(trained))
        if state.steps in KILLS and kit.rank() == 1 and not os.path.exists(f"killed{state.steps}"):
            kit.touch(f"killed{state.steps}")
            os.kill(os.getpid(), signal.SIGKILL)
        state.commit()
        time.sleep(float(os.environ.get("PAUSE", 0)))


train(state)
if KILLS:
    undisturbed = engines.make_all(KINDS, seed=0)
    for _ in range(state.steps):
        for engine in undisturbed.values():
            engines.step(engine)
    seen = [[each.module.seen.item() for each in group.values()] for group in (trained, undisturbed)]
    kit.record(event="end", engines=summaries(trained), undisturbed=summaries(undisturbed), seen=seen)
else:
    torch.save({name: engines.weights(engine) for name, engine in trained.items()}, f"weights{kit.rank()}.pt")
