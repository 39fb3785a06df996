"""mistaken.py MISTAKE [TIMEOUT]: an elastic script whose rank 1 makes that mistake at its tenth step."""

import contextlib
import datetime
import os
import sys
import time

import kit
import torch
import torch.distributed as dist

import reconvene as rc

rc.init(**({"timeout": datetime.timedelta(seconds=float(sys.argv[2]))} if sys.argv[2:] else {}))
model = torch.nn.Linear(1, 1)


@rc.elastic
def train(state):
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(10**9):
        mistake = sys.argv[1] if step == 10 and dist.get_rank() == 1 else None
        if mistake in ("return", "return from commits"):
            return
        if mistake == "exit":
            sys.exit(0)
        if mistake == "catch":
            raise LookupError("no more data")
        while mistake == "loop" and not os.path.exists("go on"):
            pass
        time.sleep(0.02)
        if sys.argv[1] != "return from commits":
            ddp(torch.ones(1)).sum().backward()
            dist.all_reduce(done := torch.tensor(int(os.path.exists("done"))))
            if done:
                return
        state.commit()
        kit.touch("stepped")


with contextlib.suppress(LookupError):
    train(rc.State())
while sys.argv[1] == "catch":
    time.sleep(1)
