"""Holds this many MB of state. Rank 1 dies, and its replacement prints `healed SECONDS PEAK_MB`."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import reconvene as rc


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


rc.init()
without_state = megabytes("VmRSS")
model = torch.nn.ParameterList(torch.ones(1_250_000) for _ in range(int(sys.argv[1]) // 5))
set_up = time.monotonic()


@rc.elastic
def train(state: rc.State) -> None:
    if rc.generation() > 1:
        print(
            "healed" if rc.slot() else "survivor",
            time.monotonic() - set_up,
            megabytes("VmHWM") - without_state,
        )
    state.commit()
    dist.barrier()
    if rc.generation() == 1 and rc.slot() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


train(rc.State(model=model))
