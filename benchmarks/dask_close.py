"""Closes that race the scheduler's, under plain Dask and under reconvene: how many raise or log an error."""

import argparse
import collections
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ENVIRONMENT
from tests.support import SCRIPTS
from tests.support.network import Network
from tests.support.ucx import WITHOUT_GPU, python_for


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


def play(host, kind: str, protocol: str, cycles: int) -> int:
    began = time.monotonic()
    bad = [log for log in logs_of_cycles(host, kind, protocol, cycles) if re.search("ERROR|Traceback", log)]
    each = (time.monotonic() - began) / cycles
    print(f"{protocol}, {kind}: {len(bad)} of {cycles} cycles had an error; {each:.2f} s a cycle")
    errors = (name for log in bad for name in set(re.findall(r"^[\w.]*?(\w+Error)\b", log, re.MULTILINE)))
    for name, count in collections.Counter(errors).most_common():
        print(f"    {name} in {count}")
    return len(bad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=30)
    parser.add_argument("--protocols", nargs="+", choices=("tcp", "ucx"), default=("tcp", "ucx"))
    options, failures = parser.parse_args(), 0
    cycles = options.cycles
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network(Path(folder))) as network:
        host = network.host("A")
        for protocol in options.protocols:
            play(host, "plain", protocol, cycles)
            failures += play(host, "ours", protocol, cycles)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
