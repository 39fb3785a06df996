"""A sampler whose place in the epoch survives changes of the workers."""

import math
import random
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import Sampler

from reconvene.horovod.torch import basics


class ElasticSampler(Sampler[int]):
    """Shares out what is left of an epoch, anew whenever the workers change. Put it in a `TorchState`."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self.processed_indices: set[int] = set()
        """It stays empty, as in Horovod, which counts in `processed_num`."""
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts this epoch from its beginning. The order depends on the epoch and the seed."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts one batch of this size on every rank as done."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Returns the epoch, and how many of its samples are done."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes to the place that `state_dict` has returned."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Shares the rest of the epoch among the present workers. Some samples repeat, to make it even."""
        self.rank, self.num_replicas = basics.rank(), basics.size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = rest = order[self.processed_num :]
        self.num_samples = math.ceil(len(rest) / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        self.indices = [rest[i % len(rest)] for i in range(self.rank, self.total_size, self.num_replicas)]

    def __iter__(self) -> Iterator[int]:
        self._reset_if_workers_changed()
        return iter(self.indices)

    def __len__(self) -> int:
        self._reset_if_workers_changed()
        return self.num_samples

    def _reset_if_workers_changed(self) -> None:
        if (self.rank, self.num_replicas) != (basics.rank(), basics.size()):
            self.reset()
