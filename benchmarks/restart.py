"""From a fault until every rank of an unmodified script has made its next step."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import LAUNCHERS
from benchmarks.rows import Row
from benchmarks.training import Training, kill

WORKER = str(Path(__file__).with_name("stepping_worker.py"))
PATIENCE = 60.0
WORKER_ROUNDS, NODE_ROUNDS = 5, 3
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
ONE_NODE = ["--standalone", "--nproc-per-node=4"]
ELASTIC = ["--nnodes=2:3", "--rdzv-backend=c10d", "--rdzv-endpoint=A"]
# Its default adds 30 s to each change of size. We run with our defaults.
TORCHRUN_TUNING = ["--rdzv-conf=last_call_timeout=1"]


def kill_worker(job: Training) -> float:
    return kill(lambda: [psutil.Process(job.steps()[-1].pid)])


def kill_member(job: Training) -> float:
    return kill(job.jobs["C"].processes)


def kill_coordinator(job: Training) -> float:
    return kill(job.jobs["A"].processes)


def cut_member(job: Training) -> None:
    job.network.cut(job.hosts["C"])


def cut_coordinator(job: Training) -> None:
    job.network.cut(job.hosts["A"])


def join(job: Training) -> None:
    job.start("C")


# The blow, the hosts and the workers before it, the workers after it, and the target in seconds.
NODE_CASES = {
    "A node is killed": (kill_member, "ABC", 3, 2, 1.0),
    "The coordinator's and endpoint's node is killed": (kill_coordinator, "ABC", 3, 2, 1.0),
    "A node is cut off silently": (cut_member, "ABC", 3, 2, 4.0),
    "The coordinator's and endpoint's node is cut off": (cut_coordinator, "ABC", 3, 2, 4.0),
    "A node joins": (join, "AB", 2, 3, 1.0),
}


def measure(launcher: str, blow: Callable, hosts: str, before: int, after: int) -> float:
    """Infinite if training did not go on. A blow that returns no time counts from the last step before it."""
    flags = ONE_NODE if hosts == "A" else ELASTIC + TORCHRUN_TUNING * (launcher == "torchrun")
    with Training([*LAUNCHERS[launcher], *flags, "--max-restarts=20", WORKER], ENVIRONMENT) as job:
        for name in hosts:
            job.start(name)
            time.sleep(0.5)  # So that A coordinates.
        if job.all_stepped(before, within=3 * PATIENCE) is None:
            sys.exit(f"{launcher} did not start:\n{job.jobs['A']}")
        time.sleep(1)
        old = {step.pid for step in job.steps()}
        struck = blow(job)
        resumed = job.all_stepped(after, lambda step: step.pid not in old, within=PATIENCE)
        began = struck or max(step.time for step in job.steps() if step.pid in old)
        return resumed - began if resumed else math.inf


def rows() -> Iterator[Row]:
    turns = [
        [measure(launcher, kill_worker, "A", 4, 4) for launcher in LAUNCHERS] for _ in range(WORKER_ROUNDS)
    ]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    yield Row("One of 4 workers is killed", ours, " s", "torchrun", theirs, ratio_at_most=0.02)
    for case, (*setting, limit) in NODE_CASES.items():
        ours = statistics.median(measure("reconvene", *setting) for _ in range(NODE_ROUNDS))
        yield Row(case, ours, " s", "torchrun", measure("torchrun", *setting), at_most=limit)
