"""From starting the launcher until every rank has finished its first DDP step."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ENVIRONMENT, LAUNCHERS, WORKER
from benchmarks.rows import Row

WORKERS = 8
ROUNDS = 5


# It starts a thread at the end of a long import, where another library would start CUDA.
UNSAFE_LIBRARY = """
import threading, torch._dynamo
threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


def time_to_first_step(launcher: list[str], workers: int, is_unsafe: bool = False) -> float:
    # An empty home and temporary folder, so that no run can profit from an earlier one.
    with tempfile.TemporaryDirectory() as home:
        environment = {**ENVIRONMENT, "HOME": home, "TMPDIR": home, "XDG_CACHE_HOME": home}
        script = Path(WORKER)
        if is_unsafe:
            (libraries := Path(home, "site-packages")).mkdir()
            (libraries / "unsafe.py").write_text(UNSAFE_LIBRARY)
            environment["PYTHONPATH"] = str(libraries)
            (script := Path(home, "train.py")).write_text("import unsafe\n" + Path(WORKER).read_text())
        began = time.monotonic()
        command = [*launcher, f"--nproc-per-node={workers}", script]
        job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    steps = [float(line.split()[-1]) for line in job.stdout.splitlines() if line.startswith("step ")]
    if len(steps) != workers:
        sys.exit(f"{launcher[0]} failed:\n{job.stderr}")
    return max(steps) - began


def rows() -> Iterator[Row]:
    # Whoever ran first would otherwise pay for reading torch from the disk.
    subprocess.run([sys.executable, "-c", "import torch._dynamo"], check=True)
    # With one worker, forking saves nothing, and so cannot make up for an import that is run twice.
    for measure, workers, is_unsafe, target in (
        (f"To the first DDP step of {WORKERS} workers", WORKERS, False, 0.18),
        ("Of one worker, whose long import ends by being unsafe", 1, True, 1),
    ):
        turns = [
            [time_to_first_step(launcher, workers, is_unsafe) for launcher in LAUNCHERS.values()]
            for _ in range(ROUNDS)
        ]
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        yield Row(measure, ours, " s", "torchrun", theirs, ratio_at_most=target)
