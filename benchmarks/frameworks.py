"""What a kill costs a Trainer script that imports wandb and TRL, and what the callbacks add to a step."""

import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import LAUNCHERS
from benchmarks.rows import Row
from benchmarks.training import Training, kill
from tests.support import until

HERE = Path(__file__).parent
WORKERS, ROUNDS, PATIENCE = 2, 3, 300.0
# Three quarters of the way from one checkpoint to the next.
KILLED_AT_STEP = 35
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
FLAGS = ["--standalone", f"--nproc-per-node={WORKERS}", "--max-restarts=99"]


def time_to_new_step(launcher: str, victim: int, tracker: str) -> float:
    """From the kill until every rank has made a step that the job had not made before."""
    command = [*LAUNCHERS[launcher], *FLAGS, str(HERE / "trainer_worker.py"), tracker]
    with Training(command, ENVIRONMENT) as job:
        job.start("A")
        if not job.all_stepped(WORKERS, lambda step: step.number >= KILLED_AT_STEP, within=PATIENCE):
            sys.exit(f"{launcher} did not start:\n{job.jobs['A']}")
        pids = {step.rank: step.pid for step in job.steps()}
        struck = kill(lambda: [psutil.Process(pids[victim])])
        time.sleep(0.25)  # For a step that was all but done.
        reached = max(step.number for step in job.steps() if step.time < struck + 0.05)
        if not (resumed := job.all_stepped(WORKERS, lambda step: step.number > reached, within=PATIENCE)):
            sys.exit(f"{launcher} did not go on:\n{job.jobs['A']}")
        return resumed - struck


def step_times(framework: str) -> tuple[float, float]:
    """In ms, without the callback and with it: the medians over loops that take turns in one job."""
    command = [*LAUNCHERS["reconvene"], *FLAGS, str(HERE / "callbacks_worker.py"), framework]
    with Training(command, ENVIRONMENT) as training:
        training.start("A")
        job = training.jobs["A"]
        until(lambda: not job.running, job.__str__, 3 * PATIENCE)
        out = job.ends_with(0).out
    plain, ours = ([float(each) for each in re.findall(rf"loop {kind} (\S+)\n", out)] for kind in (0, 1))
    return 1000 * statistics.median(plain), 1000 * statistics.median(ours)


def rows() -> Iterator[Row]:
    for tracker, script in (("none", "imports TRL and wandb"), ("wandb", "also reports to wandb")):
        turns = [
            [time_to_new_step(name, turn % WORKERS, tracker) for name in LAUNCHERS] for turn in range(ROUNDS)
        ]
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        measure = f"A kill to the first new step, in a script that {script}"
        yield Row(measure, ours, " s", "torchrun", theirs, ratio_at_most=0.05)
    for framework in ("Trainer", "Lightning"):
        plain, ours = step_times(framework)
        yield Row(
            f"A step of {framework} with the callback", ours, " ms", "Without", plain, ratio_at_most=1.05
        )
