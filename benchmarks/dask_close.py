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


def play(host, kind: str, protocol: str, cycles: int) -> int:
    command = [*host.prefix, python_for(protocol), SCRIPTS / "dask_race.py", kind, protocol, str(cycles), "0"]
    began, variables = time.monotonic(), {**ENVIRONMENT, **WITHOUT_GPU}
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=120 * cycles, check=True
    )
    each = (time.monotonic() - began) / cycles
    bad = [log for log in done.stderr.split("END OF CYCLE\n") if re.search("ERROR|Traceback", log)]
    print(f"{protocol}, {kind}: {len(bad)} of {cycles} cycles had an error; {each:.2f} s a cycle")
    errors = (name for log in bad for name in set(re.findall(r"^[\w.]*?(\w+Error)\b", log, re.MULTILINE)))
    for name, count in collections.Counter(errors).most_common():
        print(f"    {name} in {count}")
    return len(bad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=30)
    cycles, failures = parser.parse_args().cycles, 0
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network(Path(folder))) as network:
        host = network.host("A")
        for protocol in ("tcp", "ucx"):
            play(host, "plain", protocol, cycles)
            failures += play(host, "ours", protocol, cycles)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
