import os
import re
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "scripts"
# Generous, as it only matters once a test has failed.
DEADLINE = 180


def until(condition, what, deadline=DEADLINE):
    give_up = time.monotonic() + deadline
    while not (result := condition()):
        assert time.monotonic() < give_up, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


def total(value=1, group=None):
    """In a rank: the sum over the group."""
    import torch
    import torch.distributed as dist

    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def without_waits(text):
    """An agent says what it waits for if the machine is slow."""
    return re.sub(r"reconvene: waiting .*\n", "", text)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            unavailable(f"{program} is not installed")
