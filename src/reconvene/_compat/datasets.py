"""How a `datasets.IterableDataset` is put together. Importing this does not import `datasets`."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from reconvene._compat import require

# With only these stages, reading the shards one by one gives the samples that reading the whole does.
_BY_SHARD = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}


def is_stream(dataset: object) -> bool:
    """Tells whether this is a `datasets.IterableDataset`."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if not (kind and isinstance(dataset, kind)):
        return False
    names = ("_ex_iterable", "_distributed", "shard", "num_shards")
    require(dataset, *names, feature="ElasticLoader on a datasets.IterableDataset")
    return True


def is_split_by_node(dataset: Any) -> bool:
    """Tells whether the dataset comes from `split_dataset_by_node`."""
    return dataset._distributed is not None


def stage_across_shards(dataset: Any) -> str:
    """Names a stage whose result depends on more than one shard, such as `take`, or returns ""."""
    for stage in _stages(dataset._ex_iterable):
        if (name := type(stage).__name__) not in _BY_SHARD:
            return name
        for option in ("with_indices", "drop_last_batch"):
            if getattr(stage, option, False):
                return option
    return ""


def generators(dataset: Any) -> list[Any]:
    """Returns the NumPy bit generators with which the dataset shuffles or interleaves."""
    stages = _stages(dataset._ex_iterable)
    return [stage.generator.bit_generator for stage in stages if getattr(stage, "generator", None)]


def shard_lists(dataset: Any) -> list[list[object]]:
    """Returns the lists that have an item for each shard, such as its file."""
    arguments = (getattr(stage, "kwargs", {}) for stage in _stages(dataset._ex_iterable))
    lists = (value for each in arguments for _, value in sorted(each.items()) if isinstance(value, list))
    return [list(map(_paths_of, each)) for each in lists]


def is_unseeded(bit_generator: Any) -> bool:
    """Tells whether a generator has taken its 128 bits from the system. A copy in NumPy 1 does not tell."""
    if sys.modules["numpy"].__version__.startswith("1."):
        return False
    entropy = getattr(bit_generator.seed_seq, "entropy", 0)
    return isinstance(entropy, int) and entropy >= 2**96


def iterate(dataset: Any) -> Iterator[Any]:
    """Iterates as outside a loader's worker, where the dataset would shuffle in another way."""
    data: Any = sys.modules["torch.utils.data"]
    samples, get_worker_info = iter(dataset), data.get_worker_info
    data.get_worker_info = lambda: None  # The dataset asks once, before its first sample.
    try:
        first = list(itertools.islice(samples, 1))
    finally:
        data.get_worker_info = get_worker_info
    return itertools.chain(first, samples)


def _paths_of(shard: Any) -> object:
    """Returns the paths in which a lazy list of files would search, and any other shard as it is."""
    return shard.args[0] if type(shard).__name__ == "FilesIterable" else shard


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for inner in [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ()):
        yield from _stages(inner)
