"""Reads a rank's shards ahead of the training, in its own process or in loader workers."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from reconvene.recovery.data import seeds
from reconvene.recovery.data.packing import pack
from reconvene.recovery.data.schedule import Run, Stock
from reconvene.recovery.data.shards import ShardedStream, samples_of

# A sample, after the number of its shard and its own number there.
Numbered = tuple[tuple[int, int], Any]
Chunk = tuple[list[Numbered], list[Run]]


class ReadingList(NamedTuple):
    """The shards that one reader has left in an epoch, each with how many of its samples are used."""

    stream: ShardedStream
    shards: list[tuple[int, int]]
    seed: int
    epoch: int
    shuffle: bool
    chunk_size: int

    def chunks(self) -> Iterator[Chunk]:
        """Yields the samples that are left. A shard's end comes with its last sample."""
        samples: list[Numbered] = []
        runs: list[Run] = []
        for shard, used in self.shards:
            seen = count = 0
            for number, sample in samples_of(self.stream, shard, self.seed, self.epoch, self.shuffle):
                seen += 1
                if seen <= used:
                    continue
                if len(samples) == self.chunk_size:
                    yield samples, [*runs, Run(shard, count, False)] if count else runs
                    samples, runs, count = [], [], 0
                samples.append(((shard, number), sample))
                count += 1
            if seen < used:
                raise ValueError(
                    f"shard {shard} has {seen} samples, but {used} of it have been used; "
                    "a shard must give the same samples each time that it is read"
                )
            runs.append(Run(shard, count, True))
        yield samples, runs


class Reader:
    """Holds the samples that have been read of some shards, and are not yet part of a step."""

    def __init__(self, reading: ReadingList, number: int, options: dict[str, Any]) -> None:
        self.samples: list[Numbered] = []
        self._runs: list[Run] = []
        self._shards_left = len(reading.shards)
        if options.get("num_workers") and reading.shards:
            self._chunks = _in_worker(reading, number, options)
        else:
            self._chunks = _in_this_process(reading)

    def fill(self, target: int) -> Stock:
        """Reads until it holds this many samples or its shards end, and tells what it holds."""
        while len(self.samples) < target and self._shards_left:
            samples, runs = next(self._chunks)
            self.samples += samples
            self._runs += runs
            self._shards_left -= sum(run.is_last for run in runs)
        return Stock(tuple(self._runs), not self._shards_left)

    def keep(self, runs: list[Run]) -> None:
        """Drops all samples before these runs."""
        del self.samples[: len(self.samples) - sum(run.samples for run in runs)]
        self._runs = runs


def _in_this_process(reading: ReadingList) -> Iterator[Chunk]:
    """Yields chunks, with the global generators switched to the reader's own states for each."""
    chunks, states = reading.chunks(), None
    while True:
        with seeds.preserved():
            if states:
                states.restore()
            chunk = next(chunks)
            states = seeds.GlobalStates.read()
        yield chunk


class _PackedChunks(IterableDataset[bytes]):
    """Runs in a worker. Unpacked, each tensor would come through a file descriptor of its own."""

    def __init__(self, reading: ReadingList, number: int, start: Callable[[int], None] | None) -> None:
        self._reading = reading
        self._number = number
        self._start = start

    def __iter__(self) -> Iterator[bytes]:
        if self._start:
            self._start(self._number)
        return map(pack, self._reading.chunks())


def _in_worker(reading: ReadingList, number: int, options: dict[str, Any]) -> Iterator[Chunk]:
    """Starts a worker with a DataLoader of its own, as a shared one would only serve its workers in turn."""
    chunks = _PackedChunks(reading, number, options.get("worker_init_fn"))
    ours: dict[str, Any] = {
        "num_workers": 1,
        "collate_fn": bytes,
        "worker_init_fn": None,
        "pin_memory": False,
    }
    loader = DataLoader(chunks, None, generator=torch.Generator(), **options | ours)
    return map(pickle.loads, iter(loader))
