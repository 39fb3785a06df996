"""From starting the launcher until every rank has finished its first DDP step."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import ENVIRONMENT, LAUNCHERS, WORKER, verdict

TARGET = 0.25


def time_to_first_step(launcher: list[str], workers: int) -> float:
    # An empty home and temporary folder, so that no run can profit from an earlier one.
    with tempfile.TemporaryDirectory() as home:
        environment = {**ENVIRONMENT, "HOME": home, "TMPDIR": home, "XDG_CACHE_HOME": home}
        began = time.monotonic()
        command = [*launcher, f"--nproc-per-node={workers}", WORKER]
        job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    steps = [float(line.split()[-1]) for line in job.stdout.splitlines() if line.startswith("step ")]
    if len(steps) != workers:
        sys.exit(f"{launcher[0]} failed:\n{job.stderr}")
    return max(steps) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # Whoever ran first would otherwise pay for reading torch from the disk.
    subprocess.run([sys.executable, "-c", "import torch._dynamo"], check=True)

    times: dict[str, list[float]] = {name: [] for name in LAUNCHERS}
    for _ in range(arguments.rounds):
        for name, launcher in LAUNCHERS.items():
            times[name].append(time_to_first_step(launcher, arguments.workers))
    for name, seconds in times.items():
        print(
            f"{name}: median {statistics.median(seconds):.2f} s of {', '.join(f'{s:.2f}' for s in seconds)}"
        )
    ratio = statistics.median(times["reconvene"]) / statistics.median(times["torchrun"])
    sys.exit(not verdict(f"launch of {arguments.workers} workers, ratio", ratio, TARGET))


if __name__ == "__main__":
    main()
