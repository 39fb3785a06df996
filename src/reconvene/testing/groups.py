"""A group for one test, with the run's settings for what the test leaves open."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import pytest

from reconvene import log
from reconvene.launching import group
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import Work
from reconvene.testing import capture
from reconvene.testing.stage import PytestStage

T = TypeVar("T")


class Group:
    """Takes the keywords of `rc.launch`. Each `run` has new processes and a new store."""

    def __init__(self, item: pytest.Item, /, world_size: int, **keywords: Any) -> None:
        __tracebackhide__ = True
        if (forced := item.config.getoption("distributed_timeout")) is not None:
            keywords["timeout"] = _seconds("--distributed-timeout", forced)
        elif "timeout" not in keywords:
            keywords["timeout"] = _seconds("distributed_timeout", item.config.getini("distributed_timeout"))
        self._item = item
        self._options = GroupOptions(world_size, **keywords)

    def run(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> list[T]:
        """The results by rank. That of a rank which a fault has killed or frozen for good is None."""
        __tracebackhide__ = True
        return self.do(Work(function, arguments, keywords))

    def do(
        self, work: Work, while_packing: contextlib.AbstractContextManager[None] | None = None
    ) -> list[Any]:
        __tracebackhide__ = True
        options = self._options
        if options.backend and "nccl" in options.backend:
            _skip_without_gpus(options.nproc)
        # One thread at any size, so that one fork server serves all tests.
        variables = {"OMP_NUM_THREADS": "1", **options.variables()}
        with contextlib.closing(capture.Capture(self._item)) as console:
            return group.run(
                work, options, PytestStage(self._item), console, variables, capture.FLAGS, while_packing
            )


def _seconds(source: str, text: str) -> float | None:
    with log.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds or None
    raise ValueError(f"{source}={text!r}: expected a number of seconds, or 0 for none")


def _skip_without_gpus(needed: int) -> None:
    __tracebackhide__ = True
    import torch

    if (found := torch.cuda.device_count()) < needed:
        raise pytest.skip.Exception(
            f"NCCL needs {needed} GPUs, and there are {found}", _use_item_location=True
        )
