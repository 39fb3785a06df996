"""Runs the steps of a save or a resume on several ranks, so that each fails on all of them or on none."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch.distributed as dist

from reconvene.recovery import exchange
from reconvene.recovery.errors import CheckpointError
from reconvene.worker import threads

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 32


class Team:
    """Processes that save together, and talk only to the first of them. This one has no other members."""

    rank = 0
    size = 1

    def consult(self, step: Callable[[], T], decide: Callable[[list[T]], Sequence[R]]) -> R:
        """Runs a step on every member. The first decides on all results, and gives each member an answer.

        The first failure of either is raised on all members.
        """
        outcomes, answers = self._collect(_outcome(step)), None
        if outcomes is not None:
            answers = next(filter(_is_failure, outcomes), None) or _outcome(lambda: decide(outcomes))
        answer = self._distribute([answers] * self.size if _is_failure(answers) else answers)
        if _is_failure(answer):
            raise answer
        return cast(R, answer)

    def first(self, step: Callable[[], T]) -> T:
        """Runs a step on the first member, and gives its result or its failure to all."""
        return self.consult(lambda: None, lambda _: [step()] * self.size)

    def _collect(self, value: object) -> list[Any] | None:
        """Returns all members' values on the first, and None on the others."""
        return [value]

    def _distribute(self, values: Sequence[Any] | None) -> Any:
        """Returns this member's value, of those that the first has given."""
        assert values
        return values[0]


class Ranks(Team):
    """The members of a process group that has all ranks. Without a group, this process acts alone."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value."""
        return exchange.gather(value, self.group) if self.group else [value]

    def each(self, step: Callable[[], T]) -> list[T]:
        """Runs a step on every rank. Returns all results, or raises the first rank's failure everywhere."""
        outcomes = self.gather(_outcome(step))
        for failure in filter(_is_failure, outcomes):
            raise failure
        return outcomes

    def own(self, step: Callable[[], T]) -> T:
        """Works as `each` does, but returns only this rank's result, which is not sent to the others."""
        results: list[T] = []
        self.each(lambda: results.append(step()))
        return results[0]

    def _collect(self, value: object) -> list[Any] | None:
        return exchange.collect(value, self.group) if self.group and self.size > 1 else [value]

    def _distribute(self, values: Sequence[Any] | None) -> Any:
        if self.group and self.size > 1:
            return exchange.scatter(values, self.group)
        return super()._distribute(values)


def side_by_side(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Runs jobs in threads, and returns their results. It raises the first failure, once all have ended."""
    results: list[Any] = [None] * len(jobs)
    errors: list[Exception] = []

    def work(first: int) -> None:
        try:
            for number in range(first, len(jobs), MAX_THREADS):
                results[number] = jobs[number]()
        except Exception as error:
            errors.append(error)

    works = (functools.partial(work, first) for first in range(min(len(jobs), MAX_THREADS)))
    for thread in [threads.start_thread("reconvene-checkpoint", each) for each in works]:
        thread.join()  # Each call into the storage has its deadline.
    if errors:
        raise errors[0]
    return results


def _outcome(step: Callable[[], object]) -> Any:
    try:
        return step()
    except (OSError, CheckpointError) as error:
        return error


def _is_failure(outcome: object) -> bool:
    return isinstance(outcome, OSError | CheckpointError)
