"""What commits cost under FSDP2, how soon 1 GB of sharded state is back after a kill, and in what memory."""

import os
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import LAUNCHERS, goodput
from benchmarks.rows import Row
from benchmarks.training import Training

WORKER = str(Path(__file__).with_name("sharded_worker.py"))
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}
ROUNDS = 3


def pauses(kind: str) -> dict[str, float]:
    """The median seconds from a kill until the next step `begins` or `ends`, from `memory` or `disk`."""
    flags = ["--nproc-per-node=4", "--max-restarts=100", "--max-backoff=0"]
    with Training([*LAUNCHERS["reconvene"], *flags, WORKER, kind, str(2 * ROUNDS)], ENVIRONMENT) as training:
        training.start("A")
        job = training.jobs["A"]
        assert job.process.wait(900) == 0, job
        assert job.err.count("in memory; no commit is lost") == job.err.count("resuming from") == ROUNDS, job
        found = re.findall(r"(\w+ (?:memory|disk)) (\S+)", job.out)
    return {key: statistics.median(float(s) for each, s in found if each == key) for key, _ in found}


def copies() -> float:
    """The most that one of two nodes' files take in 10 steps, in copies of what it holds and mirrors."""
    flags = ["--nnodes=2", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=A"]
    with Training([*LAUNCHERS["reconvene"], *flags, WORKER, "fsdp2"], ENVIRONMENT) as training:
        for name in "AB":
            training.start(name)
        job, peak = training.jobs["A"], 0
        while job.out.count("step") < 10:
            assert job.running, job
            files = [path for path in Path(f"/proc/{job.pid}/fd").iterdir() if is_commit_file(path)]
            peak = max(peak, sum(path.stat().st_blocks * 512 for path in files))
            time.sleep(0.1)
        return round(peak / int(re.search(r"bytes (\d+)", job.out)[1]), 2)


def is_commit_file(path: Path) -> bool:
    try:
        return "reconvene-commit" in os.readlink(path)
    except OSError:
        return False


def rows() -> Iterator[Row]:
    cost = goodput.cost_of_commits_alone(60, "--sharded")
    yield Row("What commits add to the demo's steps under FSDP2", cost, "%", at_most=5)
    for kind, name in (("fsdp2", "FSDP2"), ("tp", "tensor parallelism")):
        pause = pauses(kind)
        for moment in ("begins", "ends"):
            measure = f"1 GB under {name}: a kill until the next step {moment}"
            ours, disk = pause[f"{moment} memory"], pause[f"{moment} disk"]
            yield Row(measure, ours, " s", "From a local disk", disk, ratio_at_most=0.5)
    yield Row("Host memory, in copies of what a node holds and mirrors", copies(), "", at_most=3)
