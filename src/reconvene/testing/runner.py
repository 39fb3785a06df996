"""Runs one test's groups with pytest's settings, and sorts the ranks' output into the test's report."""

import collections
import contextlib
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import pytest

from reconvene import log
from reconvene._compat import pytest as internals
from reconvene.console import STDOUT
from reconvene.launching import group
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import Work
from reconvene.testing import marker
from reconvene.testing.rank_hooks import PytestRankHooks

logger = log.get_logger(__name__)

T = TypeVar("T")

_PREFIX = re.compile(rb"\[rank(\d+)\]:")


class GroupRunner:
    """What the `distributed` fixture makes: a group's size and options, which are those of `rc.launch`."""

    def __init__(self, item: pytest.Item, /, world_size: int, **keywords: Any) -> None:
        __tracebackhide__ = True
        if (forced := item.config.getoption("distributed_timeout")) is not None:
            keywords["timeout"] = _seconds("--distributed-timeout", forced)
        elif "timeout" not in keywords:
            keywords["timeout"] = _seconds("distributed_timeout", item.config.getini("distributed_timeout"))
        self._item = item
        self._options = GroupOptions(world_size, **keywords)

    def run(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> list[T]:
        """Calls a function with these arguments on every rank of a new group, with a new store.

        Returns:
            The results by rank. That of a rank which a fault has killed or frozen for good is None.

        Raises:
            Exception: What a rank has raised, with the GroupError as its cause.
            GroupError: A rank has died, or the time is up, which is a GroupTimeout.
            TypeError: The function or an argument cannot be pickled.
        """
        __tracebackhide__ = True
        return self.run_work(Work(function, arguments, keywords))

    def run_work(
        self, work: Work, while_packing: contextlib.AbstractContextManager[None] | None = None
    ) -> list[Any]:
        """Runs the work on a new group, or skips the test if it asks for NCCL and has too few GPUs."""
        __tracebackhide__ = True
        options = self._options
        if options.backend and "nccl" in options.backend:
            _skip_without_gpus(options.nproc)
        # One thread at any size, so that one fork server serves all tests.
        env = {"OMP_NUM_THREADS": "1", **options.variables()}
        logger.info("running %s on %d ranks", self._item.nodeid, options.nproc)
        with contextlib.closing(_CapturingConsole(self._item)) as console:
            return group.run(
                work,
                options,
                PytestRankHooks(self._item),
                console,
                env,
                prefix_output=True,
                while_packing=while_packing,
            )


class _CapturingConsole(CallerConsole):
    """Adds a section to the report for each rank and stream. With `-s`, it shows lines as they come."""

    def __init__(self, item: pytest.Item) -> None:
        super().__init__()
        self._item = item
        self._is_live = item.config.getoption("capture", "no") in ("no", "tee-sys")
        self._captured: dict[int, bytearray] = collections.defaultdict(bytearray)

    def write(self, which: int, data: bytes) -> None:
        if self._is_live:
            super().write(which, data)
        else:
            self._captured[which] += data

    def retried(self, why: str) -> None:
        self._item.user_properties.append((marker.RETRIED, why))

    def close(self) -> None:
        sections: dict[tuple[int, int], bytearray] = collections.defaultdict(bytearray)
        for which, data in self._captured.items():
            for line in data.splitlines(keepends=True):
                if prefix := _PREFIX.match(line):
                    sections[int(prefix[1]), which] += line[prefix.end() :]
                elif line.strip():
                    super().write(which, bytes(line))
        for (rank, which), text in sorted(sections.items()):
            # Named so that --show-capture and `report.capstdout` find them.
            name = "stdout" if which == STDOUT else "stderr"
            self._item.add_report_section("call", f"{name} of rank {rank}", text.decode(errors="replace"))


def _seconds(source: str, text: str) -> float | None:
    with log.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds or None
    raise ValueError(f"{source}={text!r}: expected a number of seconds, or 0 for none")


def _skip_without_gpus(needed: int) -> None:
    __tracebackhide__ = True
    import torch

    if (found := torch.cuda.device_count()) < needed:
        raise internals.at_the_test(pytest.skip.Exception(f"NCCL needs {needed} GPUs, and there are {found}"))
