"""Sorts the ranks' output into one section of the test's report for each rank and stream."""

import collections
import re

import pytest

from reconvene.console import STDOUT
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.testing.plugin import RETRIED

FLAGS = ("--role=rank", "--tee=3")
_PREFIX = re.compile(rb"\[rank(\d+)\]:")


class Capture(CallerConsole):
    """With capturing turned off, lines are shown as they come, each with its rank."""

    def __init__(self, item: pytest.Item) -> None:
        super().__init__()
        self._item = item
        self._mode = item.config.getoption("capture", "no")
        self._held: dict[int, bytearray] = collections.defaultdict(bytearray)

    def write(self, which: int, data: bytes) -> None:
        if self._mode in ("no", "tee-sys"):
            super().write(which, data)
        else:
            self._held[which] += data

    def retried(self, why: str) -> None:
        self._item.user_properties.append((RETRIED, why))

    def close(self) -> None:
        sections: dict[tuple[int, int], bytearray] = collections.defaultdict(bytearray)
        for which, data in self._held.items():
            for line in data.splitlines(keepends=True):
                if prefix := _PREFIX.match(line):
                    sections[int(prefix[1]), which] += line[prefix.end() :]
                elif line.strip():
                    super().write(which, bytes(line))
        for (rank, which), text in sorted(sections.items()):
            # Named so that --show-capture and `report.capstdout` find them.
            name = "stdout" if which == STDOUT else "stderr"
            self._item.add_report_section("call", f"{name} of rank {rank}", text.decode(errors="replace"))
