"""From the SIGKILL of one of 4 workers until every rank has committed its next step, beside torchft."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import LAUNCHERS
from benchmarks.rows import Row
from benchmarks.training import Step, Training, kill

HERE = Path(__file__).parent
WORKER = str(HERE / "recovery_worker.py")
PATIENCE = 120.0
ROUNDS, KILLS_IN_A_ROUND = 9, 4
TORCHFTS_TIMEOUT = 1.0
# `make bench` installs it there, apart from all else.
TORCHFT = Path(sys.prefix) / "torchft"


def time_kills(command: list[str], kills: int, size_after: int, environment: dict[str, str]) -> list[float]:
    times = []
    with Training(command, {"OMP_NUM_THREADS": "1", **environment}) as job:
        job.start("A")
        if job.all_stepped(4, within=PATIENCE) is None:
            sys.exit(f"it did not start:\n{job.jobs['A']}")
        for number in range(kills):
            time.sleep(1)
            victim = number % 4 if size_after == 4 else 1 + number % 3  # No job goes on without rank 0.
            last = {step.rank: step for step in job.steps()}[victim]
            struck = kill(lambda pid=last.pid: [psutil.Process(pid)])

            def is_new(step: Step, last: Step = last, struck: float = struck) -> bool:
                return step.number > last.number if size_after == 4 else step.time > struck

            resumed = job.all_stepped(size_after, is_new, within=PATIENCE)
            if resumed is None:
                sys.exit(f"it did not recover:\n{job.jobs['A']}")
            times.append(resumed - struck)
    return times


def of_ours(*flags: str, size_after: int, **environment: str) -> list[float]:
    command = [*LAUNCHERS["reconvene"], "--nproc-per-node=4", "--max-restarts=1000", *flags, WORKER]
    return time_kills(command, KILLS_IN_A_ROUND, size_after, environment)


def of_torchft() -> list[float]:
    command = [sys.executable, str(HERE / "torchft_worker.py")]
    environment = {"PYTHONPATH": os.fspath(TORCHFT), "GLOO_SOCKET_IFNAME": "lo", "RUST_LOG": "error"}
    return time_kills(command, 1, 3, environment)


def rows() -> Iterator[Row]:
    theirs, whole, fewer = [], [], []
    for _ in range(ROUNDS):
        theirs += of_torchft()
        whole += of_ours(size_after=4)
        # As under torchft, the survivors go on alone. The replacement is slowed so that they do.
        fewer += of_ours("--min-workers=3", size_after=3, SET_UP_SECONDS="0.3")
    # About every other one waits for Gloo's timeout, so chance would decide the median of them all.
    if not (quick := [each for each in theirs if each < TORCHFTS_TIMEOUT]):
        sys.exit(f"each of torchft's {ROUNDS} recoveries waited for its timeout; run this again")
    peer = (" s", "torchft's quick recoveries, on 3", quick)
    yield Row("One of 4 workers is killed, to a commit on 4", whole, *peer, ratio_at_most=0.4)
    yield Row("With `--min-workers=3`, to a commit on 3", fewer, *peer, ratio_at_most=0.5)
