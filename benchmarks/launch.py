"""From starting the launcher until every rank has finished its first step."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import BIN, ENVIRONMENT, LAUNCHERS, WORKER
from benchmarks.rows import Row

ROUNDS, FIRST_ROUNDS = 5, 15  # The first row is so close to its target that it needs more.
# Each worker has a core on the smallest machine that runs this. With more, they mostly wait for one.
WORKERS, CROWD = 2, 8
TRAINER = str(Path(__file__).with_name("launch_trainer_worker.py"))
TORCHRUN, RECONVENE = LAUNCHERS["torchrun"], LAUNCHERS["reconvene"]
KEPT = [*RECONVENE, "--keep-warm=600"]

# It starts a thread at the end of a long import, where another library would start CUDA.
UNSAFE_LIBRARY = """
import threading, torch._dynamo
threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


@contextlib.contextmanager
def empty_home() -> Iterator[dict[str, str]]:
    """Yields an environment in which no launch can profit from one outside the block."""
    with tempfile.TemporaryDirectory() as home:
        folders = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"), home)
        environment = {**ENVIRONMENT, **folders, "HF_HUB_OFFLINE": "1"}
        try:
            yield environment
        finally:
            subprocess.run([BIN / "reconvene", "cool"], env=environment, capture_output=True, check=True)


def time_to_first_step(launcher: list[str], workers: int, script: str, environment: dict[str, str]) -> float:
    began = time.monotonic()
    command = [*launcher, f"--nproc-per-node={workers}", script]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    steps = [float(line.split()[-1]) for line in job.stdout.splitlines() if line.startswith("step ")]
    if len(steps) != workers:
        sys.exit(f"{launcher[0]} failed:\n{job.stderr}")
    return max(steps) - began


def first_launch(launcher: list[str], workers: int, script: str = WORKER, is_unsafe: bool = False) -> float:
    with empty_home() as environment:
        if is_unsafe:
            (libraries := Path(environment["HOME"], "site-packages")).mkdir()
            (libraries / "unsafe.py").write_text(UNSAFE_LIBRARY)
            environment["PYTHONPATH"] = str(libraries)
            (edited := libraries.with_name("train.py")).write_text(
                f"import unsafe\n{Path(script).read_text()}"
            )
            script = str(edited)
        return time_to_first_step(launcher, workers, script, environment)


def second_launch(launcher: list[str], script: str) -> float:
    """Launches a copy of the script, edits it, and times the next launch."""
    with empty_home() as environment:
        copy = Path(environment["HOME"], "train.py")
        for edit in ("", "EDITED = True\n"):
            copy.write_text(Path(script).read_text() + edit)
            seconds = time_to_first_step(launcher, WORKERS, str(copy), environment)
        return seconds


def rows() -> Iterator[Row]:
    # Whoever ran first would otherwise pay for reading the libraries from the disk.
    first_launch(RECONVENE, WORKERS, TRAINER)
    turns = [
        (first_launch(TORCHRUN, WORKERS), first_launch(RECONVENE, WORKERS), second_launch(KEPT, WORKER))
        for _ in range(FIRST_ROUNDS)
    ]
    theirs, first, kept = zip(*turns, strict=True)
    yield Row(
        f"To the first DDP step of {WORKERS} workers", first, " s", "torchrun", theirs, ratio_at_most=0.55
    )
    yield Row("The same after an edit, with `--keep-warm`", kept, " s", "torchrun", theirs, ratio_at_most=0.1)
    pairs = [(first_launch(TORCHRUN, WORKERS, TRAINER), second_launch(KEPT, TRAINER)) for _ in range(ROUNDS)]
    theirs, kept = zip(*pairs, strict=True)
    yield Row("The same for a Trainer script", kept, " s", "torchrun", theirs, ratio_at_most=0.05)
    # With one worker, forking saves nothing, and so cannot make up for an import that is run twice.
    for measure, workers, is_unsafe, target in (
        (f"To the first DDP step of {CROWD} workers", CROWD, False, 0.18),
        ("Of one worker, whose long import ends by being unsafe", 1, True, 1),
    ):
        pairs = [
            (
                first_launch(TORCHRUN, workers, WORKER, is_unsafe),
                first_launch(RECONVENE, workers, WORKER, is_unsafe),
            )
            for _ in range(ROUNDS)
        ]
        theirs, ours = zip(*pairs, strict=True)
        yield Row(measure, ours, " s", "torchrun", theirs, ratio_at_most=target)
