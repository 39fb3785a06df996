"""The one table of figures in the manual."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.rows import Row

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEAD = ["| Benchmark | Measure | reconvene | Peer | Ratio | At most |", "|-|-|-|-|-|-|"]
_PLACE = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.DOTALL)


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"On {len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, with "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')} and Gloo:"
    )


def line(name: str, row: Row) -> str:
    return f"| {' | '.join([name, *row.cells()])} |"


def updated(page: str, hardware: str, order: Sequence[str], measured: Mapping[str, Sequence[Row]]) -> str:
    """The other benchmarks' rows stay, unless they are from another machine."""
    old = _PLACE.search(page)[0].splitlines()
    lines = []
    for name in order:
        if name in measured:
            lines += [line(name, row) for row in measured[name]]
        elif hardware in old:
            lines += [each for each in old if each.startswith(f"| {name} |")]
    return _PLACE.sub(lambda _: "\n".join([hardware, "", *HEAD, *lines, "", ""]), page)
