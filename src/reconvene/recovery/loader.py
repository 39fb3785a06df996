"""`rc.ElasticLoader`, whose batches do not depend on how many ranks share them."""

import hashlib
from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

from reconvene.recovery import runtime

# These options of DataLoader are refused, and each has this replacement.
_REPLACED = {
    "batch_size": "global_batch_size",
    "sampler": "shuffle",
    "batch_sampler": "shuffle",
    "generator": "seed",
}


class _Shares:
    """The DataLoader's batch sampler, which it may read far ahead of the training."""

    def __init__(self) -> None:
        self.upcoming: Iterator[list[int]] = iter(())

    def __iter__(self) -> Iterator[list[int]]:
        return self.upcoming


class ElasticLoader:
    """Yields this rank's share of each global batch. Put it in the State, which then holds its place.

    Args:
        dataset: Anything with a length and indices.
        global_batch_size: The samples in one step, over all ranks.
        seed: With the epoch, it decides the order of the samples.
        shuffle: Whether each epoch has an order of its own.
        drop_last: Whether to leave out a last batch that is not full.
        **options: Further keywords for DataLoader, such as `num_workers`.

    Attributes:
        epoch: How many epochs are finished.
        position: How many samples of this epoch have been handed out, over all ranks.
        indices: The samples in the last share. It is empty if that was only padding.
        weight: The factor for the share's mean loss that makes the mean over ranks the global batch's.

    Raises:
        TypeError: The dataset is a stream, or an option would choose the batches.
        ValueError: There is not one batch, or `in_order` is False.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise TypeError("ElasticLoader needs a dataset with a length and indices, not a stream")
        if not isinstance(global_batch_size, int) or global_batch_size < 1:
            raise ValueError(f"global_batch_size must be a whole number above 0, not {global_batch_size!r}")
        if len(dataset) < (global_batch_size if drop_last else 1):
            raise ValueError(f"the dataset's {len(dataset)} samples do not make one batch")
        if taken := options.keys() & _REPLACED.keys():
            raise TypeError(f"ElasticLoader takes no {min(taken)}; see its {_REPLACED[min(taken)]}")
        if not options.get("in_order", True):
            raise ValueError("ElasticLoader needs in_order=True, or the ranks' shares would not match")
        self.dataset = dataset
        self.global_batch_size = global_batch_size
        self.seed = seed
        self.epoch = 0
        self.position = 0
        self.indices: list[int] = []
        self.weight = 1.0
        self._length = len(dataset)
        self._generation = 0
        self._is_in_state = False
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._order: tuple[tuple[int, int], torch.Tensor] | None = None
        self._shares = _Shares()
        self._generator = torch.Generator()
        self._loader = DataLoader(dataset, batch_sampler=self._shares, generator=self._generator, **options)

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        """Yields this rank's shares of the rest of this epoch."""
        generation = runtime.generation() if runtime.is_started() else self._generation
        if self._generation not in (0, generation) and not self._is_in_state:
            self.epoch = self.position = 0  # It starts again after a recovery, as a new worker's does.
        self._generation = generation
        while starts := self._starts(self.position):
            rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
            epoch, order = self.epoch, self._order_of_epoch()
            self._generator.manual_seed(_mix(self.seed, epoch, self.position, rank))
            self._shares.upcoming = _padded_shares(order, starts, rank, size)
            for start, batch in zip(starts, self._loader, strict=True):
                whole = order[start : start + self.global_batch_size]
                self.indices = _share(whole, rank, size)
                self.weight = len(self.indices) * size / len(whole)
                self.position = start + len(whole)
                yield batch
                if (self.epoch, self.position) != (epoch, start + len(whole)):
                    break  # It has been rolled back, so what was fetched ahead is wrong.
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self) -> dict[str, int]:
        """Returns the loader's place, which does not depend on the number of ranks."""
        self._is_in_state = True
        return {"epoch": self.epoch, "position": self.position, "seed": self.seed, "length": self._length}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        """Goes to a saved place. Raises ValueError if the dataset's length has changed in mid-epoch."""
        if saved["length"] != self._length and 0 < saved["position"] < saved["length"]:
            raise ValueError(
                f"the dataset has {self._length} samples, but had {saved['length']} when this epoch began"
            )
        self._is_in_state = True
        self.epoch, self.seed = saved["epoch"], saved["seed"]
        self.position = self._length if saved["position"] == saved["length"] else saved["position"]

    def _starts(self, position: int) -> range:
        end = self._length - (self.global_batch_size - 1 if self._drop_last else 0)
        return range(position, end, self.global_batch_size)

    def _order_of_epoch(self) -> torch.Tensor:
        if self._order is None or self._order[0] != (self.seed, self.epoch):
            if self._shuffle:
                generator = torch.Generator().manual_seed(_mix(self.seed, self.epoch))
                order = torch.randperm(self._length, generator=generator, device="cpu")
            else:
                order = torch.arange(self._length, device="cpu")
            self._order = (self.seed, self.epoch), order
        return self._order[1]


def _padded_shares(order: torch.Tensor, starts: range, rank: int, size: int) -> Iterator[list[int]]:
    """Yields a rank's share of each batch. An empty one gets a sample, so that every rank takes each step."""
    for start in starts:
        yield _share(order[start : start + starts.step], rank, size) or [int(order[start])]


def _share(batch: torch.Tensor, rank: int, size: int) -> list[int]:
    each, extra = divmod(len(batch), size)
    first = rank * each + min(rank, extra)
    return batch[first : first + each + (rank < extra)].tolist()


def _mix(*numbers: int) -> int:
    """Hashes numbers into one seed. A sum would give seed 1 the epochs of seed 0."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:7], "big")
