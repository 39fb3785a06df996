"""Reads a `datasets.IterableDataset` shard by shard."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from reconvene._compat import datasets
from reconvene.console import say
from reconvene.recovery.data.shards import names_of


class DatasetsStream:
    """The stream of a `datasets.IterableDataset`. Raises ValueError if it cannot be resumed exactly."""

    def __init__(self, dataset: Any) -> None:
        if datasets.is_split_by_node(dataset):
            raise ValueError(
                "ElasticLoader divides the stream among the ranks itself; leave out split_dataset_by_node()"
            )
        generators = datasets.generators(dataset)
        if any(map(datasets.is_unseeded, generators)):
            raise ValueError(
                "the stream cannot be resumed, as each process would read it in another order; "
                "give a seed to its shuffle() or interleave_datasets()"
            )
        self._dataset = dataset
        self._shuffles = bool(generators)
        stage = datasets.stage_across_shards(dataset)
        self._is_whole = bool(stage)
        self.count: int = 1 if stage else dataset.num_shards
        files = [names_of(each) for each in datasets.shard_lists(dataset)]
        self.identity: object = files, [generator.state for generator in generators]
        if stage and dataset.num_shards > 1 and not (dist.is_initialized() and dist.get_rank()):
            say(
                f"the stream cannot be read shard by shard ({stage}), so one rank reads it for all, "
                "and reads it again up to its place after a recovery"
            )

    def open(self, shard: int, epoch: int) -> Iterable[Any]:
        """Returns the samples of one shard."""
        if self._is_whole:  # Another epoch would change which samples `shuffle().take()` has.
            return datasets.iterate(self._dataset)
        part = self._dataset.shard(num_shards=self.count, index=shard)
        if self._shuffles:
            part.set_epoch(epoch)
        return datasets.iterate(part)
