"""A four-rank test under the plugin, against the same test on a `torch.multiprocessing.spawn` fixture."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import ENVIRONMENT
from benchmarks.rows import Row

# Each has one test of theirs, and ten of ours.
ROUNDS = 5
PEER = "`mp.spawn`"
SUITE = Path(__file__).with_name("plugin_suite.py")


def rows() -> Iterator[Row]:
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", "pytest", "-q", f"--junit-xml={report.name}", SUITE]
        done = subprocess.run(
            command, env={**ENVIRONMENT, "ROUNDS": str(ROUNDS)}, capture_output=True, text=True, timeout=3600
        )
        if done.returncode:
            sys.exit(done.stdout)
        cases = list(ElementTree.parse(report).iter("testcase"))
    theirs, ours = (
        [float(case.get("time")) for case in cases if name in case.get("name")]
        for name in ("spawn", "plugin")
    )
    yield Row("The first four-rank test", ours[0], " s", PEER, theirs[0])
    ours_later, theirs_later = (statistics.median(times[1:]) for times in (ours, theirs))
    yield Row("Each later one", ours_later, " s", PEER, theirs_later, ratio_at_most=0.03)
