"""How long a save holds training up, and whether saving and loading follow the bytes or the tensors."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ENVIRONMENT, LAUNCHERS
from benchmarks.rows import Row

WORKER = str(Path(__file__).with_name("checkpoints_worker.py"))


def measure(what: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*LAUNCHERS["reconvene"], WORKER, what, folder]
        job = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=900)
    if job.returncode:
        sys.exit(job.stderr)
    return {name: float(seconds) for name, seconds in map(str.split, job.stdout.splitlines())}


def rows() -> Iterator[Row]:
    held = measure("hold")
    yield Row(
        "A save of 400 MB holds training up",
        held["ours"],
        " s",
        "`dcp.async_save`",
        held["torch"],
        ratio_at_most=1,
    )
    times = measure("tensors")
    for megabytes in (40, 400):
        many, few = times[f"{megabytes}/10000"], times[f"{megabytes}/100"]
        yield Row(
            f"Save and load {megabytes} MB in 10,000 tensors", many, " s", "In 100", few, ratio_at_most=2
        )
