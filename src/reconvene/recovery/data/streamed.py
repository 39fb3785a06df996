"""Batches from a stream, whose shards have lengths that nobody knows.

Each shard has one reader. In a round, all readers read some steps ahead, the ranks tell each other what they
hold, and each works out the same schedule. So all know the cursor after each step, with no collective at a
commit. Samples travel only to ranks whose own shards have run out.
"""

import collections
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate

from reconvene.recovery.data import devices, peers, seeds
from reconvene.recovery.data.readers import Numbered, Reader, ReadingList
from reconvene.recovery.data.schedule import Portion, Schedule, Stock
from reconvene.recovery.data.shards import ShardedStream
from reconvene.recovery.data.steps import Batches, Cursor, Split, Step
from reconvene.recovery.errors import RecoveryError

# A rank reads about this many of its shares in a round.
STEPS_AHEAD = 16


class _Holdings(NamedTuple):
    """What a rank tells the others in a round."""

    settings: tuple[int, ...]
    at: tuple[int, int]
    place: int
    stocks: list[Stock]


class StreamedSource:
    """Deals a stream's shards to the ranks' readers, and makes global batches of what those read."""

    def __init__(
        self, stream: ShardedStream, batch_size: int, shuffle: bool, drop_last: bool, options: dict[str, Any]
    ) -> None:
        self._stream = stream
        self.batch_size = batch_size
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._options = options
        self._collate = options.get("collate_fn") or default_collate
        self._pins = bool(options.get("pin_memory")) and torch.cuda.is_available()
        self._digest = seeds.mix(stream.count, stream.identity, bool(shuffle))
        no_samples: Any = ()
        DataLoader(no_samples, **options)  # It checks the options.

    def batches(self, cursor: Cursor, seed: int, split: Split) -> Batches:
        """Yields this rank's share of each batch from a cursor to the end of its epoch."""
        share = -(-self.batch_size // split.size)
        readers = self._start_readers(cursor, seed, split, share)
        steps_ahead, target = 1, share  # The first rounds are short, so that the first step comes soon.
        while True:
            stocks = self._exchange([reader.fill(target) for reader in readers], cursor, seed, split)
            schedule = Schedule(stocks, cursor, split, self.batch_size, self._drop_last)
            portions = _collect(schedule, readers, split)
            for number, reader in enumerate(readers):
                reader.keep(schedule.runs_left(split.place, number))
            for draw in schedule.draws:
                cursor = draw.cursor
                numbered = [each for portion in draw.shares[split.place] for each in portions.pop(portion)]
                count = len(split.share(draw.samples, split.place))
                step = Step(
                    cursor, [index for index, _ in numbered[:count]], count * split.size / draw.samples
                )
                yield self._batch_of(numbered, seed, cursor, split), step
            if schedule.ends_epoch:
                break
            steps_ahead = min(2 * steps_ahead, STEPS_AHEAD)
            usual = share + steps_ahead * share // len(readers)
            # The fewer readers are left, the more each must hold for one step.
            busy = sum(not stock.is_all for own in stocks for stock in own)
            target = max(usual, share + 2 * self.batch_size // busy + 1, 0 if schedule.draws else 2 * target)
        if not cursor.position:
            count = sum(run.samples for own in stocks for stock in own for run in stock.runs)
            raise ValueError(f"the stream's {count} samples do not make one batch")

    def one_batch_alone(self, cursor: Cursor, seed: int, split: Split) -> Batches:
        """Yields the stream's first samples, as many as are in this rank's share. It needs no other rank."""
        shards = [(shard, 0) for shard in range(self._stream.count)]
        share = max(1, len(split.share(self.batch_size, split.place)))
        reading = ReadingList(self._stream, shards, seed, cursor.epoch, shuffle=False, chunk_size=share)
        with seeds.preserved():
            numbered, _ = next(reading.chunks())
        if numbered:
            yield self._batch_of(numbered, seed, cursor, split), Step(cursor, [at for at, _ in numbered], 1.0)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        """Returns what a saved cursor needs besides its epoch and position."""
        return {
            "shards": self._stream.count,
            "digest": self._digest,
            "finished": f"{cursor.finished:x}",
            "offsets": sorted(cursor.offsets.items()),
        }

    def load(self, saved: Mapping[str, Any]) -> Cursor:
        """Returns a saved cursor. Raises ValueError if the shards have changed in mid-epoch."""
        if "shards" not in saved:
            raise ValueError("the loader's state was saved for a dataset with indices, but it has a stream")
        finished = int(saved["finished"], 16)
        if finished.bit_count() == saved["shards"]:
            finished = (1 << self._stream.count) - 1
        elif saved["position"] and saved["digest"] != self._digest:
            raise ValueError(
                f"the stream's {self._stream.count} shards are not the {saved['shards']} with which this "
                "epoch began, or have another order, or are shuffled in another way"
            )
        return Cursor(saved["epoch"], saved["position"], finished, dict(saved["offsets"]))

    def _start_readers(self, cursor: Cursor, seed: int, split: Split, share: int) -> list[Reader]:
        order = list(range(self._stream.count))
        if self._shuffle:
            random.Random(seeds.mix("shards", seed, cursor.epoch)).shuffle(order)
        # Finished shards are dealt too, so that a reader has the same ones after a recovery.
        own, count = order[split.place :: split.size], self._options.get("num_workers") or 1
        options = self._options
        if options.get("num_workers"):  # While one round is used, the workers read the next.
            ahead = max(options.get("prefetch_factor") or 2, STEPS_AHEAD // count + 1)
            options = options | {"prefetch_factor": ahead}
        readers = []
        for number in range(count):
            left = [shard for shard in own[number::count] if not cursor.finished >> shard & 1]
            shards = [(shard, cursor.offsets.get(shard, 0)) for shard in left]
            reading = ReadingList(self._stream, shards, seed, cursor.epoch, self._shuffle, share)
            readers.append(Reader(reading, number, options))
        return readers

    def _exchange(self, stocks: list[Stock], cursor: Cursor, seed: int, split: Split) -> list[list[Stock]]:
        """Returns the stocks of each place. Raises RecoveryError if the ranks are not reading one stream."""
        settings = (self._digest, seed, self.batch_size, self._drop_last, split.size)
        everyone = peers.gather(_Holdings(settings, (cursor.epoch, cursor.position), split.place, stocks))
        for rank, theirs in enumerate(everyone):
            if not isinstance(theirs, _Holdings) or theirs.at != everyone[0].at:
                raise RecoveryError(
                    f"rank {rank} is at another place in the stream than the ranks before it; "
                    "all ranks must read a stream together, and roll back together"
                )
            if theirs.settings != everyone[0].settings:
                raise RecoveryError(
                    f"ranks 0 and {rank} differ in their stream's files or their order, or in the loader's "
                    "arguments; sort a list of files that comes from a directory"
                )
        for rank, theirs in enumerate(everyone):
            if theirs.stocks != everyone[twin := split.ranks[theirs.place]].stocks:
                raise RecoveryError(
                    f"ranks {twin} and {rank} share a place in the loader's mesh, but have read different "
                    "samples; they need the same files and the same num_workers"
                )
        return [everyone[rank].stocks for rank in split.ranks]

    def _batch_of(self, numbered: list[Numbered], seed: int, cursor: Cursor, split: Split) -> Any:
        with seeds.preserved():
            seeds.seed_globals("collate", seed, cursor.epoch, cursor.position, split.place)
            batch = self._collate([sample for _, sample in numbered])
        return devices.pinned(batch) if self._pins else batch


def _collect(schedule: Schedule, readers: list[Reader], split: Split) -> dict[Portion, list[Numbered]]:
    """Returns the samples of this rank's shares, after the ranks have sent each other what they lack."""
    parcels: dict[int, dict[Portion, list[Numbered]]] = collections.defaultdict(dict)
    any_travel = False
    for draw in schedule.draws:
        for place, share in enumerate(draw.shares):
            for portion in share:
                any_travel |= portion.place != place
                if portion.place == split.place:
                    samples = readers[portion.reader].samples[portion.start : portion.stop]
                    parcels[split.ranks[place]][portion] = samples
    own = parcels.pop(split.ranks[split.place], {})
    if any_travel:
        for parcel in peers.trade(parcels).values():
            own |= parcel
    return own
