"""From starting `accelerate launch` or `deepspeed`, with and without us in front, to the first DDP step."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks import BIN, ENVIRONMENT, WORKER
from benchmarks.rows import Row

ROUNDS = 5
# The fewest workers that form a group, since forking saves least then.
COMMANDS = ("accelerate launch --multi_gpu --num_processes=2", "deepspeed --num_gpus=1")


def time_to_first_step(program: str, *words: str) -> float:
    began = time.monotonic()
    command = [BIN / program, *words, WORKER]
    job = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    if job.returncode:
        sys.exit(f"{program} failed:\n{job.stderr}")
    return (
        max(float(line.split()[-1]) for line in job.stdout.splitlines() if line.startswith("step ")) - began
    )


def rows() -> Iterator[Row]:
    for command in COMMANDS:
        words = command.split()
        turns = [(time_to_first_step(*words), time_to_first_step("reconvene", *words)) for _ in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        yield Row(f"To the first DDP step, `{command}`", ours, " s", words[0], theirs, ratio_at_most=1)
