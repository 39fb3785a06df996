"""From starting the launcher until every rank has finished its first DDP step."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks import ENVIRONMENT, LAUNCHERS, WORKER
from benchmarks.rows import Row

WORKERS = 8
ROUNDS = 5


def time_to_first_step(launcher: list[str], workers: int) -> float:
    # An empty home and temporary folder, so that no run can profit from an earlier one.
    with tempfile.TemporaryDirectory() as home:
        environment = {**ENVIRONMENT, "HOME": home, "TMPDIR": home, "XDG_CACHE_HOME": home}
        began = time.monotonic()
        command = [*launcher, f"--nproc-per-node={workers}", WORKER]
        job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    steps = [float(line.split()[-1]) for line in job.stdout.splitlines() if line.startswith("step ")]
    if len(steps) != workers:
        sys.exit(f"{launcher[0]} failed:\n{job.stderr}")
    return max(steps) - began


def rows() -> Iterator[Row]:
    # Whoever ran first would otherwise pay for reading torch from the disk.
    subprocess.run([sys.executable, "-c", "import torch._dynamo"], check=True)
    turns = [
        [time_to_first_step(launcher, WORKERS) for launcher in LAUNCHERS.values()] for _ in range(ROUNDS)
    ]
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    yield Row(
        f"To the first DDP step of {WORKERS} workers", ours, " s", "torchrun", theirs, ratio_at_most=0.18
    )
