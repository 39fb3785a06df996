"""Finds how a loader of torch's or accelerate's divides its samples among the ranks, and skips some.

Where all ranks draw from one order, a place in it is a count of samples, which holds for any number of ranks.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from reconvene._compat.attributes import replaced
from reconvene._compat.torch import state
from reconvene.recovery.data.steps import current_split
from reconvene.worker import heartbeat

# Their order depends on neither the rank nor the number of ranks. A subclass's may.
_WHOLE_SAMPLERS = {
    "LengthGroupedSampler",
    "RandomSampler",
    "SeedableRandomSampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
}
# Each rank takes every n-th sample of an order that does not depend on n.
_DISTRIBUTED_SAMPLERS = {"DistributedSampler", "DistributedSamplerWrapper"}
_LIBRARIES = ("torch.", "accelerate.", "transformers.", "lightning.")
COLLATOR = "collator"


class Division:
    """Describes one loader. It knows nothing of an iterable that is no DataLoader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._is_dispatched = _name(loader) == "DataLoaderDispatcher"
        base = getattr(loader, "base_dataloader", loader)
        self.base: Any = base if isinstance(base, DataLoader) else None
        """The DataLoader itself, or the one inside accelerate's."""
        self.has_indices = self.base is not None and not isinstance(base.dataset, IterableDataset)
        shard = base.batch_sampler if self.has_indices else None
        shard = shard if _name(shard) == "BatchSamplerShard" else None
        batcher = (shard or base).batch_sampler if self.has_indices else None
        self._batcher: Any = batcher if type(batcher) is BatchSampler else None
        self.sampler = cast(Any, getattr(self._batcher, "sampler", None))
        self.batch_size: int = getattr(batcher or base, "batch_size", None) or 1
        """The size that the script has given."""
        self.order = ""
        """It names the order from which all ranks draw, or is empty if each rank may have its own."""
        ranks, sampler = current_split(None).size, _name(self.sampler)
        if self._is_dispatched:
            ranks = 1 if loader.split_batches or loader.submesh_tp else ranks
            self.order = "dispatched"
        elif shard or (base is not loader and ranks == 1):
            ranks = shard.num_processes if shard and not shard.split_batches else 1
            self.order = sampler if sampler in _WHOLE_SAMPLERS else ""
        elif sampler in _DISTRIBUTED_SAMPLERS:
            ranks, self.order = self.sampler.num_replicas, sampler
        self.samples = ranks * self.batch_size
        """How many samples all ranks together take for one batch each."""

    @property
    def skips_quickly(self) -> bool:
        """Whether `skipping` can pass over batches, so that they need not go through the whole loader."""
        return self.has_indices or self._is_dispatched

    def generators(self) -> dict[str, torch.Generator]:
        """Returns the generators that belong to the loader, by their owners."""
        owners = {
            "loader": self.base,
            "sampler": self.sampler,
            "dataset": getattr(self.base, "dataset", None),
            COLLATOR: self._collator(),
        }
        found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
        return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}

    def _collator(self) -> object:
        """Returns the collator, unless only the loader's workers use it."""
        if self.base is None or self.base.num_workers:
            return None
        collator = getattr(self.base.collate_fn, "data_collator", self.base.collate_fn)  # Trainer wraps it.
        # transformers' collators for masking make theirs at the first batch, which is too late to restore it.
        if hasattr(collator, "create_rng") and collator.seed is not None and collator.generator is None:
            collator.create_rng()
        return collator

    @contextlib.contextmanager
    def without_first(self, samples: int) -> Iterator[None]:
        """Divides only what follows these samples among the ranks, for the length of the block."""
        with contextlib.ExitStack() as undo:
            if samples and self._batcher:
                is_distributed = self.order in _DISTRIBUTED_SAMPLERS
                rest = (_RestOfShare if is_distributed else _Rest)(self.sampler, samples)
                undo.enter_context(replaced(self._batcher, "sampler", rest))
            elif samples and self._is_dispatched:
                stream = _SkipsOnce(self._loader.base_dataloader, samples // self.batch_size)
                undo.enter_context(replaced(self._loader, "base_dataloader", stream))
            yield

    def skipping(self, batches: int) -> contextlib.AbstractContextManager[None]:
        """Has a pass that begins in the block leave out its first batches. It needs `skips_quickly`."""
        count = batches * self.samples // self.batch_size if self._is_dispatched else batches
        owner, name = self._loader, "base_dataloader"
        if self.has_indices:
            owner, name = self.base, "sampler" if self.base.batch_sampler is None else "batch_sampler"
        skipper = _SkipsOnce(getattr(owner, name), count)
        if self.has_indices:
            state.give_sampler_to_workers(self.base, skipper)
        return replaced(owner, name, skipper)


def skip(items: Iterator[Any], count: int) -> None:
    """Takes so many items, with heartbeats, as reading a stream again can take long."""
    for _ in itertools.islice(items, count):
        heartbeat.beat()


def _name(value: object) -> str:
    """Returns the name of an object's class, if one of the known libraries has defined that."""
    return type(value).__name__ if type(value).__module__.startswith(_LIBRARIES) else ""


class _Shortened:
    """Stands in for a sampler or a loader, whose first items it leaves out."""

    def __init__(self, whole: Any, count: int) -> None:
        self._whole, self._count = whole, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)


class _SkipsOnce(_Shortened):
    """Later passes are whole, since persistent workers keep it. Its length counts what it skips."""

    def __len__(self) -> int:
        return len(self._whole)

    def __iter__(self) -> Iterator[Any]:
        return self._rest(iter(self._whole))  # A sampler may draw as soon as it is asked for its iterator.

    def _rest(self, items: Iterator[Any]) -> Iterator[Any]:
        count, self._count = self._count, 0
        skip(items, count)
        yield from items


class _Rest(_Shortened):
    """What is left of a sampler that all ranks share."""

    def __len__(self) -> int:
        return max(0, len(self._whole) - self._count)

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._whole, self._count, None)


class _RestOfShare(_Shortened):
    """This rank's share of what is left of a DistributedSampler's order, padded or cut as that does it."""

    def __len__(self) -> int:
        share = max(0, len(self._whole.dataset) - self._count) / self._whole.num_replicas
        return int(math.floor(share) if self._whole.drop_last else math.ceil(share))

    def __iter__(self) -> Iterator[int]:
        share, undivided = self._whole, copy.copy(self._whole)
        undivided.rank, undivided.num_replicas = 0, 1
        undivided.num_samples = undivided.total_size = len(share.dataset)
        padded: Iterable[int] = itertools.cycle(undivided)
        mine = itertools.islice(padded, self._count + share.rank, None, share.num_replicas)
        return itertools.islice(mine, len(self))
