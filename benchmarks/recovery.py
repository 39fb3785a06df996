"""From the SIGKILL of one of 4 workers until every rank has committed its next step, beside torchft."""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks import LAUNCHERS, verdict
from benchmarks.training import Step, Training, kill

HERE = Path(__file__).parent
PATIENCE = 120.0
TARGET, TARGET_RATIO = 0.1, 0.5
# `make bench` installs it there, apart from all else.
TORCHFT = Path(sys.prefix) / "torchft"


def time_kills(command: list[str], kills: int, size_after: int, environment: dict[str, str]) -> list[float]:
    times = []
    with Training(command, {"OMP_NUM_THREADS": "1", **environment}) as job:
        job.start("A")
        if job.all_stepped(4, within=PATIENCE) is None:
            sys.exit(f"it did not start:\n{job.jobs['A']}")
        for number in range(kills):
            time.sleep(1)
            last = {step.rank: step for step in job.steps()}[number % 4]
            struck = kill(lambda pid=last.pid: [psutil.Process(pid)])

            def is_new(step: Step, last: Step = last, struck: float = struck) -> bool:
                return step.generation > last.generation if size_after == 4 else step.time > struck

            resumed = job.all_stepped(size_after, is_new, within=PATIENCE)
            if resumed is None:
                sys.exit(f"it did not recover:\n{job.jobs['A']}")
            times.append(resumed - struck)
    return times


def show(name: str, times: list[float]) -> None:
    print(f"{name}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s of {len(times)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=40)
    parser.add_argument("--torchft-kills", type=int, default=5)
    arguments = parser.parse_args()
    command = [
        *LAUNCHERS["reconvene"],
        "--nproc-per-node=4",
        "--max-restarts=1000",
        str(HERE / "recovery_worker.py"),
    ]
    ours = time_kills(command, arguments.kills, 4, {})
    show("reconvene, on 4 workers again", ours)
    met = verdict("  time", statistics.median(ours), TARGET, " s")
    # As under torchft, the survivors go on alone. The replacement is slowed so that they do.
    fewer = time_kills(
        [*command[:-1], "--min-workers=3", command[-1]], arguments.kills, 3, {"SET_UP_SECONDS": "0.3"}
    )
    show("reconvene --min-workers=3, on 3 workers", fewer)
    command = [sys.executable, str(HERE / "torchft_worker.py")]
    environment = {"PYTHONPATH": os.fspath(TORCHFT), "GLOO_SOCKET_IFNAME": "lo", "RUST_LOG": "error"}
    if theirs := [time_kills(command, 1, 3, environment)[0] for _ in range(arguments.torchft_kills)]:
        show("torchft, on 3 workers", theirs)
        met &= verdict("  ratio", statistics.median(ours) / statistics.median(theirs), TARGET_RATIO)
        print(f"  ratio with --min-workers=3: {statistics.median(fewer) / statistics.median(theirs):.2f}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
