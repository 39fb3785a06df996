"""Batches from a dataset with a length and indices. They do not depend on how many ranks share them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate, get_worker_info

from reconvene.recovery.data import seeds
from reconvene.recovery.data.steps import Batches, Cursor, Split, Step


class _Share(NamedTuple):
    """The samples of one rank's batch, with all that decides their augmentation."""

    seed: int
    epoch: int
    indices: list[int]


class _Shares:
    """The DataLoader's sampler, which it may read far ahead of the training."""

    def __init__(self) -> None:
        self.upcoming: Iterator[_Share] = iter(())

    def __iter__(self) -> Iterator[_Share]:
        return self.upcoming


class _SeededBatches(Dataset[Any]):
    """Fetches and collates a share, with the global generators seeded for each of its samples.

    Seeding costs more than many a sample does. So it begins with the first share that is seen to draw, which
    is fetched again. A `__getitems__` may pad or mix its samples, so it is seeded once, for the whole share.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset = dataset
        self._collate = collate
        self._fetches_whole_shares = _has_own_getitems(dataset)
        self._draws = False

    def __getitem__(self, share: _Share) -> Any:
        with contextlib.nullcontext() if get_worker_info() else seeds.preserved():
            samples = self._fetch(share)
            if self._collate is not default_collate:
                seeds.seed_globals("collate", *share)
            return self._collate(samples)

    def _fetch(self, share: _Share) -> Any:
        if self._fetches_whole_shares:
            seeds.seed_globals(*share)
            return self._dataset.__getitems__(share.indices)
        if not self._draws:
            seeds.seed_globals(*share)
            if_untouched = seeds.next_draws()
            seeds.seed_globals(*share)
            samples = [self._dataset[index] for index in share.indices]
            if seeds.next_draws() == if_untouched:
                return samples
            self._draws = True
        return [self._fetch_seeded(share, index) for index in share.indices]

    def _fetch_seeded(self, share: _Share, index: int) -> Any:
        seeds.seed_globals(share.seed, share.epoch, index)
        return self._dataset[index]


def _has_own_getitems(dataset: Any) -> bool:
    """Tells whether a dataset has a `__getitems__`, other than a Subset's that only loops over samples."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class IndexedSource:
    """Cuts each epoch's order of the samples into global batches, and loads this rank's shares."""

    def __init__(
        self, dataset: Any, batch_size: int, shuffle: bool, drop_last: bool, options: dict[str, Any]
    ) -> None:
        if len(dataset) < (batch_size if drop_last else 1):
            raise ValueError(f"the dataset's {len(dataset)} samples do not make one batch")
        self._length = len(dataset)
        self.batch_size = batch_size
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._order: tuple[tuple[int, int], torch.Tensor] | None = None
        self._shares = _Shares()
        self._generator = torch.Generator()
        batches = _SeededBatches(dataset, options.get("collate_fn") or default_collate)
        start_worker = functools.partial(_start_worker, dataset, options.get("worker_init_fn"))
        options = options | {"collate_fn": _unchanged, "worker_init_fn": start_worker}
        self._loader = DataLoader(batches, None, sampler=self._shares, generator=self._generator, **options)

    def starts(self, position: int) -> range:
        """Returns where each global batch begins, from a position to the end of the epoch."""
        end = self._length - (self.batch_size - 1 if self._drop_last else 0)
        return range(position, end, self.batch_size)

    def batches(self, cursor: Cursor, seed: int, split: Split) -> Batches:
        """Yields this rank's share of each batch from a cursor to the end of its epoch."""
        if not (starts := self.starts(cursor.position)):
            return
        order = self._order_of(seed, cursor.epoch)
        self._generator.manual_seed(seeds.mix(seed, cursor.epoch, cursor.position, split.place))
        # An empty share gets a sample, so that every rank takes each step.
        self._shares.upcoming = (
            _Share(
                seed,
                cursor.epoch,
                _share_of(order[start : start + starts.step], split) or [int(order[start])],
            )
            for start in starts
        )
        for start, batch in zip(starts, self._loader, strict=True):
            whole = order[start : start + starts.step]
            indices = _share_of(whole, split)
            weight = len(indices) * split.size / len(whole)
            yield batch, Step(Cursor(cursor.epoch, start + len(whole)), indices, weight)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        """Returns what a saved cursor needs besides its epoch and position."""
        return {"length": self._length}

    def load(self, saved: Mapping[str, Any]) -> Cursor:
        """Returns a saved cursor. Raises ValueError if the dataset's length has changed in mid-epoch."""
        if "length" not in saved:
            raise ValueError("the loader's state was saved for a stream, but its dataset has indices")
        if saved["length"] != self._length and 0 < saved["position"] < saved["length"]:
            raise ValueError(
                f"the dataset has {self._length} samples, but had {saved['length']} when this epoch began"
            )
        return Cursor(
            saved["epoch"], self._length if saved["position"] == saved["length"] else saved["position"]
        )

    def _order_of(self, seed: int, epoch: int) -> torch.Tensor:
        if self._order is None or self._order[0] != (seed, epoch):
            if self._shuffle:
                generator = torch.Generator().manual_seed(seeds.mix(seed, epoch))
                order = torch.randperm(self._length, generator=generator, device="cpu")
            else:
                order = torch.arange(self._length, device="cpu")
            self._order = (seed, epoch), order
        return self._order[1]


def _share_of(batch: torch.Tensor, split: Split) -> list[int]:
    share = split.share(len(batch), split.place)
    return batch[share.start : share.stop].tolist()


def _start_worker(dataset: object, worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    # Scripts look for their own dataset there, as to open its files in each worker.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if worker_init_fn:
        worker_init_fn(worker)


def _unchanged(batch: Any) -> Any:
    return batch
