"""Time and memory of healing a new worker, by the size of the state."""

import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ENVIRONMENT, LAUNCHERS
from benchmarks.rows import Row

WORKER = str(Path(__file__).with_name("healing_worker.py"))
SMALL, LARGE = 125, 1000
ROUNDS = 3
LINEAR = 1.5


def heal(megabytes: int) -> tuple[float, float, float]:
    """Seconds, and the peak memory of the new worker and of the survivor."""
    command = [*LAUNCHERS["reconvene"], "--nproc-per-node=2", "--max-restarts=1", WORKER, str(megabytes)]
    job = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    if job.returncode:
        sys.exit(job.stderr)
    healed, survivor = (re.search(rf"{who} (\S+) (\S+)", job.stdout) for who in ("healed", "survivor"))
    return float(healed[1]), float(healed[2]), float(survivor[2])


def median_of(megabytes: int) -> list[float]:
    return [statistics.median(each) for each in zip(*(heal(megabytes) for _ in range(ROUNDS)), strict=True)]


def rows() -> Iterator[Row]:
    measures = {"Time": " s", "The new worker's peak memory": " MB", "The survivor's": " MB"}
    times = LARGE // SMALL
    for (name, unit), small, large in zip(measures.items(), median_of(SMALL), median_of(LARGE), strict=True):
        peer = f"{times} times that for {SMALL} MB"
        yield Row(
            f"{name}, for {LARGE:,} MB of state", large, unit, peer, times * small, ratio_at_most=LINEAR
        )
