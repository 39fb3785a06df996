"""Closes that race the scheduler's, under plain Dask and under reconvene: how many raise or log an error."""

import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ENVIRONMENT
from benchmarks.rows import Row
from tests.support import SCRIPTS
from tests.support.network import Network
from tests.support.ucx import WITHOUT_GPU, python_for

CYCLES = 10
PEER = "plain Dask"


def logs_of_cycles(host, kind: str, protocol: str, cycles: int) -> list[str]:
    """A process that crashes has failed the cycle that it was in, and a new one plays the rest."""
    logs: list[str] = []
    while left := cycles - len(logs):
        command = [*host.prefix, python_for(protocol), SCRIPTS / "dask_race.py", kind, protocol]
        done = subprocess.run(
            [*command, str(left), str(len(logs))],
            env={**ENVIRONMENT, **WITHOUT_GPU},
            capture_output=True,
            text=True,
            timeout=120 * left,
        )
        *ended, rest = done.stderr.split("END OF CYCLE\n")
        if done.returncode:
            rest += f"\nCrashError: ERROR with status {done.returncode}"
        logs += [*ended, rest] if len(ended) < left else [*ended[:-1], ended[-1] + rest]
    return logs


def play(host, kind: str, protocol: str) -> tuple[int, float]:
    """How many cycles failed, and the seconds that one took."""
    began = time.monotonic()
    logs = logs_of_cycles(host, kind, protocol, CYCLES)
    return sum(bool(re.search("ERROR|Traceback", log)) for log in logs), (time.monotonic() - began) / CYCLES


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network(Path(folder))) as network:
        host = network.host("A")
        for protocol in ("tcp", "ucx"):
            they_failed, theirs = play(host, "plain", protocol)
            failed, ours = play(host, "ours", protocol)
            yield Row(f"Failed cycles of {CYCLES}, on `{protocol}`", failed, "", PEER, they_failed, at_most=0)
            yield Row(f"A cycle on `{protocol}`", ours, " s", PEER, theirs)
