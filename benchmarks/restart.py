"""From a fault until every rank of an unmodified script has made its next step."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks import LAUNCHERS, verdict
from benchmarks.training import Training, kill

WORKER = str(Path(__file__).with_name("stepping_worker.py"))
PATIENCE = 60.0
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
CASES = {
    "worker killed": (kill_worker, "A", 4, 4, None),
    "node killed": (kill_member, "ABC", 3, 2, 1.0),
    "coordinator killed": (kill_coordinator, "ABC", 3, 2, 1.0),
    "node cut": (cut_member, "ABC", 3, 2, 4.0),
    "coordinator cut": (cut_coordinator, "ABC", 3, 2, 4.0),
    "node joins": (join, "AB", 2, 3, 1.0),
}
WORKER_TARGET = 0.05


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--launcher", choices=LAUNCHERS, action="append")
    arguments = parser.parse_args()
    met = True
    for case in arguments.case or CASES:
        *setting, limit = CASES[case]
        times: dict[str, list[float]] = {name: [] for name in arguments.launcher or LAUNCHERS}
        for _ in range(arguments.rounds):
            for launcher, seconds in times.items():
                seconds.append(measure(launcher, *setting))
        print(case)
        for launcher, seconds in times.items():
            listed = ", ".join(f"{s:.3f}" if s < math.inf else f"none in {PATIENCE:g} s" for s in seconds)
            print(f"  {launcher}: median {statistics.median(seconds):.3f} s of {listed}")
        ours, theirs = (statistics.median(times.get(name, [math.nan])) for name in ("reconvene", "torchrun"))
        if limit:
            print(f"  ratio {ours / theirs:.3f}")
        met &= (
            verdict("  time", ours, limit, " s")
            if limit
            else verdict("  ratio", ours / theirs, WORKER_TARGET)
        )
    sys.exit(not met)


if __name__ == "__main__":
    main()
