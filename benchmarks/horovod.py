"""One Horovod script under reconvene and under real Horovod: a training step, and a recovery."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import BIN
from benchmarks.rows import Row
from benchmarks.training import Training, kill

HERE = Path(__file__).parent
WORKER = [sys.executable, str(HERE / "horovod_worker.py")]
EXAMPLES = str(HERE.parent / "examples")
# `make bench` builds it there, apart from all else.
REAL = Path(sys.prefix) / "horovod"
LAUNCHERS = {
    "reconvene": ([str(BIN / "reconvene"), "horovodrun"], EXAMPLES),
    "Horovod": ([sys.executable, "-m", "horovod.runner.launch", "--gloo"], f"{REAL}:{EXAMPLES}"),
}
# Real Horovod bans the whole host of a dead worker, so each has a name of its own.
THREE_HOSTS = "localhost:1,127.0.0.1:1,A:1"
WINDOW = 6.0
ROUNDS = 3
WARM_UP_STEPS = 16
PATIENCE = 90.0


def started(name: str, flags: list[str], arguments: list[str], size: int) -> Training:
    launcher, path = LAUNCHERS[name]
    command = [*launcher, "--network-interfaces=lo", "-np", str(size), *flags, *WORKER, *arguments]
    job = Training(command, {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, "PYTHONSAFEPATH": "1"})
    job.start("A")
    if job.all_stepped(size, within=PATIENCE) is None:
        with job:
            sys.exit(f"{name} did not start:\n{job.jobs['A']}")
    return job


def step_time(name: str, size: int) -> float:
    with started(name, [], [], size) as job:
        time.sleep(WINDOW)
        times = [step.time for step in job.steps() if step.rank == 0][WARM_UP_STEPS:]
    return (times[-1] - times[0]) / (len(times) - 1)


def recovery_time(name: str) -> float:
    """Until two ranks step again, with or without a third."""
    with started(name, ["--min-np=2", "-H", THREE_HOSTS], ["--small"], 3) as job:
        time.sleep(1)
        victim = next(step.pid for step in reversed(job.steps()) if step.rank == 1)
        struck = kill(lambda: [psutil.Process(victim)])
        give_up = struck + PATIENCE
        while time.monotonic() < give_up and job.jobs["A"].running:
            time.sleep(0.25)
            # The first step after the kill may have had all that it needed of the victim.
            later = [step.time for step in job.steps() if step.rank == 0 and step.time > struck]
            if len(later) > 1:
                return later[1] - struck
    return float("inf")


def in_turns(measure: Callable[..., float], *arguments: int) -> Iterator[tuple[float, ...]]:
    return zip(*([measure(name, *arguments) for name in LAUNCHERS] for _ in range(ROUNDS)), strict=True)


def rows() -> Iterator[Row]:
    for size in (2, 4):
        ours, theirs = (1000 * statistics.median(times) for times in in_turns(step_time, size))
        yield Row(f"A step on {size} workers", ours, " ms", "Horovod", theirs, ratio_at_most=1)
    ours, theirs = map(statistics.median, in_turns(recovery_time))
    yield Row("One of 3 workers is killed, to the second step after", ours, " s", "Horovod", theirs)
