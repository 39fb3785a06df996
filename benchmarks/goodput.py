"""What commits, and a kill every 5 s, cost the demo model. Each is measured in turns with its absence."""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks import LAUNCHERS, verdict
from benchmarks.training import Training, kill

HERE = Path(__file__).parent
COMMAND = [*LAUNCHERS["reconvene"], "--nproc-per-node=4", "--max-restarts=1000", str(HERE / "demo_worker.py")]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent / "examples")}
WINDOW = 5.0
BLOCK = 4
WARM_UP_BLOCKS = 4


def commit_cost(seconds: float) -> float:
    """In percent: the median of each block with commits over the one before it, which has none."""
    with Training([*COMMAND, "--alternate"], ENVIRONMENT) as job:
        job.start("A")
        job.jobs["A"].wait_for("block")
        time.sleep(seconds)
        blocks = [float(text) for text in re.findall(r"block \d (\S+)\n", job.jobs["A"].out)][WARM_UP_BLOCKS:]
    pairs = list(zip(blocks[::2], blocks[1::2], strict=False))
    step = statistics.median(blocks[::2]) / BLOCK
    print(f"a plain step takes {1000 * step:.1f} ms; {len(pairs)} pairs of blocks")
    return 100 * (statistics.median(committing / plain for plain, committing in pairs) - 1)


def kill_cost(seconds: float) -> float:
    """In percent: the steps that are missing from windows that begin with a kill."""
    windows: dict[bool, list[float]] = {True: [], False: []}
    with Training(COMMAND, ENVIRONMENT) as job:
        job.start("A")
        job.all_stepped(4, within=120)
        for number in range(2 * int(seconds / WINDOW / 2)):
            pids = {step.rank: step.pid for step in job.steps()}
            victims = [psutil.Process(pids[1 + number // 2 % 3])] if number % 2 else []
            windows[bool(victims)].append(kill(lambda victims=victims: victims))
            time.sleep(WINDOW)
        times = [step.time for step in job.steps() if step.rank == 0]
    struck, calm = (
        sum(0 <= at - began < WINDOW for began in windows[kind] for at in times) for kind in (True, False)
    )
    print(f"{struck} steps in {len(windows[True])} windows with a kill, {calm} in as many without")
    return 100 * (1 - struck / calm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="for each of the two")
    seconds = parser.parse_args().seconds
    met = verdict("  a commit at every step costs", commit_cost(seconds), 3, "%")
    sys.exit(not (verdict("  a kill every 5 s costs", kill_cost(seconds), 5, "%") and met))


if __name__ == "__main__":
    main()
