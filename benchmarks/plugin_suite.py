"""One test in both forms, in turns. `benchmarks.plugin` runs it."""

import os

import pytest
import torch
import torch.distributed as dist

FORMS = [pytest.param("plugin", marks=pytest.mark.distributed(4))] * 10 + ["spawn"]


def check_sum() -> None:
    tensor = torch.ones(100)
    dist.all_reduce(tensor)
    assert tensor.sum() == 400


def spawned(rank: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    check_sum()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("form", FORMS * int(os.environ["ROUNDS"]))
def test_sum(form, tmp_path):
    if form == "plugin":
        check_sum()
    else:
        torch.multiprocessing.spawn(spawned, [str(tmp_path / "store")], nprocs=4)
