"""Time and memory of healing a new worker, by the size of the state."""

import re
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import ENVIRONMENT, LAUNCHERS, verdict

WORKER = str(Path(__file__).with_name("healing_worker.py"))
SIZES = (125, 250, 500, 1000)
ROUNDS = 3
LINEAR = 1.5


def heal(megabytes: int) -> tuple[float, float, float]:
    """Seconds, and the peak memory of the new worker and of its donor."""
    command = [*LAUNCHERS["reconvene"], "--nproc-per-node=2", "--max-restarts=1", WORKER, str(megabytes)]
    job = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    if job.returncode:
        sys.exit(job.stderr)
    healed, donor = (re.search(rf"{who} (\S+) (\S+)", job.stdout) for who in ("healed", "donor"))
    return float(healed[1]), float(healed[2]), float(donor[2])


def main() -> None:
    costs = {}
    for size in SIZES:
        rounds = [heal(size) for _ in range(ROUNDS)]
        costs[size] = seconds, healed, donor = [statistics.median(each) for each in zip(*rounds, strict=True)]
        print(
            f"{size} MB: {seconds:.2f} s; peak {healed:.0f} MB in the new worker, {donor:.0f} MB in the donor"
        )
    print(f"cost per MB at {SIZES[-1]} MB, over that at {SIZES[0]} MB")
    pairs = zip(
        ("time", "new worker's memory", "donor's memory"), costs[SIZES[0]], costs[SIZES[-1]], strict=True
    )
    met = [
        verdict(f"  {name}", large / SIZES[-1] / (small / SIZES[0]), LINEAR) for name, small, large in pairs
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
