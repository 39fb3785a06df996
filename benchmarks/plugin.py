"""A four-rank test under the plugin, against the same test on a `torch.multiprocessing.spawn` fixture."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import ENVIRONMENT, verdict

TARGET = 0.03
SUITE = Path(__file__).with_name("plugin_suite.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each has one test of theirs, and ten of ours")
    variables = {**ENVIRONMENT, "ROUNDS": str(parser.parse_args().rounds)}
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", "pytest", "-q", f"--junit-xml={report.name}", SUITE]
        subprocess.run(command, env=variables, check=True, timeout=3600)
        cases = list(ElementTree.parse(report).iter("testcase"))
    medians = {}
    for name in ("spawn", "plugin"):
        first, *rest = (float(case.get("time")) for case in cases if name in case.get("name"))
        medians[name] = statistics.median(rest)
        print(f"{name}: the first test {first:.2f} s, then a median of {medians[name]:.3f} s of {len(rest)}")
    sys.exit(not verdict("a four-rank test, ratio", medians["plugin"] / medians["spawn"], TARGET))


if __name__ == "__main__":
    main()
