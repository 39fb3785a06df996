"""Decides which samples of a stream make each step. Every rank computes the same from the same stocks.

A place is a data-parallel rank: a rank, or all ranks of a mesh that need the same samples. It takes its share
from its own readers, in turn. What it lacks once they have run out comes evenly from the readers that have
not, so every step but the last is full. A step is decided only when more reading could not change it. So it
does not depend on how far anyone has read, and comes out the same after a recovery.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from reconvene import log
from reconvene.recovery.data.steps import Cursor, Split


class Run(NamedTuple):
    """Consecutive samples of one shard."""

    shard: int
    samples: int
    is_last: bool


class Stock(NamedTuple):
    """What one reader holds, and whether that is all that it has left."""

    runs: tuple[Run, ...]
    is_all: bool


class Portion(NamedTuple):
    """Consecutive samples of one reader's stock."""

    place: int
    reader: int
    start: int
    stop: int


class Draw(NamedTuple):
    """One step: its number of samples, each place's share of them, and the cursor after it."""

    samples: int
    shares: list[list[Portion]]
    cursor: Cursor


class _Undecided(Exception):
    """The next step depends on samples that have not been read."""


class _Supply:
    """One reader's stock, as the steps use it up."""

    def __init__(self, place: int, reader: int, stock: Stock) -> None:
        self.place, self.reader, self.is_all = place, reader, stock.is_all
        self.runs = collections.deque(stock.runs)
        self.total = sum(run.samples for run in stock.runs)
        self.taken = 0
        self._counted = 0

    def can_give(self, wanted: int) -> int:
        if self.taken + wanted > self.total and not self.is_all:
            raise _Undecided
        return min(wanted, self.total - self.taken)

    def take(self, wanted: int, portions: list[Portion]) -> int:
        if count := self.can_give(wanted):
            portions.append(Portion(self.place, self.reader, self.taken, self.taken + count))
            self.taken += count
        return count

    def count_taken(self, offsets: dict[int, int]) -> int:
        """Adds what has been taken to the shards' offsets, and returns the bits of those that it finishes."""
        finished, count, self._counted = 0, self.taken - self._counted, self.taken
        while self.runs and self.runs[0].samples <= count:
            run = self.runs.popleft()
            count -= run.samples
            offsets[run.shard] = offsets.get(run.shard, 0) + run.samples
            if run.is_last:
                del offsets[run.shard]
                finished |= 1 << run.shard
        if count:
            run = self.runs[0]
            offsets[run.shard] = offsets.get(run.shard, 0) + count
            self.runs[0] = run._replace(samples=run.samples - count)
        return finished


class Schedule:
    """The steps that the readers' stocks decide.

    Attributes:
        draws: The steps.
        ends_epoch: Whether no step comes after them.
    """

    def __init__(
        self,
        stocks: Sequence[Sequence[Stock]],
        cursor: Cursor,
        split: Split,
        batch_size: int,
        drop_last: bool,
    ) -> None:
        self._places = [
            [_Supply(place, reader, stock) for reader, stock in enumerate(own)]
            for place, own in enumerate(stocks)
        ]
        self._supplies = [supply for own in self._places for supply in own]
        self._split = split
        self.draws: list[Draw] = []
        is_all = all(supply.is_all for supply in self._supplies)
        left = sum(supply.total for supply in self._supplies)
        while left >= batch_size or (left and is_all and not drop_last):
            samples = min(left, batch_size)
            if not (shares := self._shares(samples, cursor.position // batch_size)):
                break
            finished, offsets = cursor.finished, dict(cursor.offsets)
            for supply in self._supplies:
                finished |= supply.count_taken(offsets)
            cursor = Cursor(cursor.epoch, cursor.position + samples, finished, offsets)
            self.draws.append(Draw(samples, shares, cursor))
            left -= samples
        self.ends_epoch = is_all

    def runs_left(self, place: int, reader: int) -> list[Run]:
        """Returns what a reader still holds after the steps."""
        return list(self._places[place][reader].runs)

    def _shares(self, samples: int, turn: int) -> list[list[Portion]] | None:
        """Returns each place's share of the next step, or None if that is not decided."""
        shares: list[list[Portion]] = [[] for _ in self._places]
        lacking = [len(self._split.share(samples, place)) for place in range(len(shares))]
        try:
            for place, own in enumerate(self._places):
                for supply in _rotated(own, turn):
                    lacking[place] -= supply.take(lacking[place], shares[place])
            spare = self._take_evenly(sum(lacking), turn)
        except _Undecided as error:
            log.swallowed(error)
            return None
        for share, count in zip(shares, lacking, strict=True):
            while count:
                portion = spare.pop()
                cut = min(portion.stop, portion.start + count)
                share.append(portion._replace(stop=cut))
                count -= cut - portion.start
                if cut < portion.stop:
                    spare.append(portion._replace(start=cut))
        # An empty share gets a sample, so that every rank takes each step.
        first = shares[0][0]
        return [share or [first._replace(stop=first.start + 1)] for share in shares]

    def _take_evenly(self, count: int, turn: int) -> list[Portion]:
        portions: list[Portion] = []
        while count:
            donors = [supply for supply in self._supplies if supply.can_give(1)]
            each = -(-count // len(donors))
            for supply in _rotated(donors, turn):
                count -= supply.take(min(each, count), portions)
        return portions


def _rotated(supplies: list[_Supply], turn: int) -> list[_Supply]:
    first = turn % len(supplies)
    return supplies[first:] + supplies[:first]
