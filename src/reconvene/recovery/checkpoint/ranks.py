"""Runs the steps of a save or a resume on several ranks, so that each fails on all of them or on none."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from reconvene.recovery import exchange
from reconvene.recovery.errors import CheckpointError

T = TypeVar("T")


class Ranks:
    """The members of a process group. Without a group, this process acts alone."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value."""
        return exchange.gather(value, self.group) if self.group else [value]

    def each(self, step: Callable[[], T]) -> list[T]:
        """Runs a step on every rank. Returns all results, or raises the first rank's failure everywhere."""
        outcome: Any
        try:
            outcome = step()
        except (OSError, CheckpointError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, OSError | CheckpointError):
                raise each
        return outcomes

    def own(self, step: Callable[[], T]) -> T:
        """Works as `each` does, but returns only this rank's result, which is not sent to the others."""
        results: list[T] = []
        self.each(lambda: results.append(step()))
        return results[0]

    def first(self, step: Callable[[], T]) -> T:
        """Runs a step on rank 0, and gives its result or its failure to every rank."""
        return cast(T, self.each(step if self.rank == 0 else lambda: None)[0])
