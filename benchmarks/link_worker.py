"""Holds so many MB in so many tensors, and times how they get to another node: `join` or `mirror`.

With `join` it commits until the job has the size in its fourth argument. The last rank then prints
`healed SECONDS PREPARING`. With `mirror`, only rank 0 has the tensors, and prints `mirrored SECONDS`.
"""

import sys
import time

import torch
import torch.distributed as dist

import reconvene as rc
from reconvene.recovery import healing

KIND, MEGABYTES, TENSORS, COUNT = sys.argv[1], *map(int, sys.argv[2:])
WARM_UP = 3  # The commits that fill files which are new.

heal, began = healing.heal, []
healing.heal = lambda *arguments: began.append(time.monotonic()) or heal(*arguments)


def tensors(value: float) -> list[torch.Tensor]:
    return [torch.full([MEGABYTES * 250_000 // TENSORS], value) for _ in range(TENSORS)]


@rc.elastic
def join(state: rc.State) -> None:
    times = torch.tensor([began[-1], time.monotonic()], dtype=torch.float64)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    while dist.get_world_size() < COUNT:
        state.commit()
        print("size", dist.get_world_size(), flush=True)
        time.sleep(0.5)
    assert all(each.eq(1).all() for each in state.model)
    if dist.get_rank() == COUNT - 1:
        print("healed", float(times[1] - times[0]), preparing, flush=True)


@rc.elastic
def mirror(state: rc.State) -> None:
    state.own = [] if dist.get_rank() else tensors(1.0)
    commits = state._state_store.memory
    for number in range(WARM_UP + COUNT):
        while commits.wanted <= commits.serial:  # The rounds rest, to leave the link to the training.
            time.sleep(0.01)
        dist.barrier()
        state.commit()
        committed = time.monotonic()
        while commits.stable != commits.latest:
            time.sleep(0.002)
        if number >= WARM_UP and not dist.get_rank():
            print("mirrored", time.monotonic() - committed, flush=True)


rc.init()
if KIND == "join":
    model = torch.nn.ParameterList(tensors(float(rc.slot() == 0)))
    set_up = time.monotonic()
    state = rc.State(model=model)
    preparing = time.monotonic() - set_up
    join(state)
else:
    mirror(rc.State(own=[]))
