"""What commits, and a kill every 5 s, cost the demo model. Each is measured in turns with its absence."""

import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import LAUNCHERS
from benchmarks.rows import Row
from benchmarks.training import Training, kill

HERE = Path(__file__).parent
COMMAND = [*LAUNCHERS["reconvene"], "--nproc-per-node=4", "--max-restarts=1000", str(HERE / "demo_worker.py")]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent / "examples")}
WINDOW = 5.0
ROUNDS = 5
KILL_ROUNDS, KILLS_IN_A_ROUND = 8, 3
WARM_UP_STEPS = 16
WARM_UP_BLOCKS = 4


def step_time(*arguments: str) -> float:
    with Training([*COMMAND, *arguments], ENVIRONMENT) as job:
        job.start("A")
        job.all_stepped(4, within=120)
        time.sleep(WINDOW)
        times = [step.time for step in job.steps() if step.rank == 0][WARM_UP_STEPS:]
    return (times[-1] - times[0]) / (len(times) - 1)


def cost_of_commits_alone(seconds: float, *arguments: str) -> float:
    """In percent: the median of each block with commits over the one before it, which has none."""
    with Training([*COMMAND, "--alternate", *arguments], ENVIRONMENT) as job:
        job.start("A")
        job.jobs["A"].wait_for("block")
        time.sleep(seconds)
        blocks = [float(text) for text in re.findall(r"block \d (\S+)\n", job.jobs["A"].out)][WARM_UP_BLOCKS:]
    pairs = list(zip(blocks[::2], blocks[1::2], strict=False))
    return 100 * (statistics.median(committing / plain for plain, committing in pairs) - 1)


def kill_cost(*arguments: str) -> list[float]:
    """In percent, for each round: the steps that are missing from its windows that begin with a kill."""
    starts = []
    with Training([*COMMAND, *arguments], ENVIRONMENT) as job:
        job.start("A")
        job.all_stepped(4, within=120)
        time.sleep(WINDOW)
        for number in range(2 * KILL_ROUNDS * KILLS_IN_A_ROUND):
            pids = {step.rank: step.pid for step in job.steps(latest=100)}
            victims = [psutil.Process(pids[number // 2 % 4])] if number % 2 else []
            starts.append(kill(lambda victims=victims: victims))
            time.sleep(WINDOW)
        steps = job.steps()
    # A step that is made again after a kill counts once.
    first_made = {step.number: step.time for step in reversed(steps) if step.rank == 0}
    counts = [sum(0 <= at - began < WINDOW for at in first_made.values()) for began in starts]
    length = 2 * KILLS_IN_A_ROUND
    rounds = [counts[first : first + length] for first in range(0, len(counts), length)]
    return [100 * (1 - sum(each[1::2]) / sum(each[::2])) for each in rounds]


def rows() -> Iterator[Row]:
    turns = [(1000 * step_time("--plain"), 1000 * step_time()) for _ in range(ROUNDS)]
    plain, ours = zip(*turns, strict=True)
    yield Row("A step with `rc.init` and a commit", ours, " ms", "plain DDP", plain, ratio_at_most=1.03)
    yield Row("What commits add to that job's own steps", cost_of_commits_alone(60), "%", at_most=3)
    yield Row("Steps lost to a kill every 5 s, under DDP", kill_cost(), "%", at_most=3)
    yield Row("Steps lost to a kill every 5 s, under FSDP2", kill_cost("--sharded"), "%", at_most=10)
