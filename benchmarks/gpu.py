"""What a commit costs on a GPU, and how long a recovery with NCCL takes beside a restart by torchrun.

`make test-gpu` prints these rows, which `make bench` leaves alone.
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ENVIRONMENT
from benchmarks.rows import Row

WORKER = str(Path(__file__).with_name("gpu_worker.py"))
RECONVENE = [sys.executable, "-m", "reconvene", "run", "--max-backoff=0"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


def measure(launcher: list[str], *words: str) -> dict[str, float]:
    """Returns the median of each figure that the worker prints."""
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(
            [*launcher, *words], env=ENVIRONMENT, cwd=folder, capture_output=True, text=True, timeout=200
        )
    if job.returncode:
        sys.exit(job.stderr)
    figures: dict[str, list[float]] = {}
    for _, name, value in (line.split() for line in job.stdout.splitlines() if line.startswith("figure ")):
        figures.setdefault(name, []).append(float(value))
    return {name: statistics.median(values) for name, values in figures.items()}


def rows() -> Iterator[Row]:
    cost = measure(RECONVENE, WORKER, "commit")
    yield Row(
        "A commit of a model and its AdamW", cost["commit"], " ms", "Cloning its tensors", cost["clone"]
    )
    yield Row("A training step with a commit", cost["with"], " ms", "Without", cost["without"])
    yield Row(
        "GPU memory that commits take", cost["copy"], " MB", "The state", cost["state"], ratio_at_most=0.01
    )
    flags = ["--nproc-per-node=2", "--max-restarts=3", WORKER]
    ours, theirs = measure(RECONVENE, *flags, "recover"), measure(TORCHRUN, *flags, "restart")
    yield Row("A kill to the next step, 2 NCCL ranks", ours["pause"], " s", "torchrun", theirs["pause"])


if __name__ == "__main__":
    measured = list(rows())
    for row in measured:
        print("|", " | ".join(row.cells()), "|")
    sys.exit(any(row.is_missed for row in measured))
