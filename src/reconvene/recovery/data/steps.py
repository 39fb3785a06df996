"""What datasets with indices and streams have in common: cursors, steps, and ranks' shares."""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist


class Cursor(NamedTuple):
    """How far the data has been used. It is the same on all ranks, and holds at any world size."""

    epoch: int = 0
    position: int = 0
    """How many samples of this epoch are used, over all ranks."""
    finished: int = 0
    """A stream's shards that are used up, with one bit for each."""
    offsets: Mapping[int, int] = {}
    """How many samples are used of each shard that has been begun and not finished."""


class Step(NamedTuple):
    """What a loader says of itself once a batch counts as used."""

    cursor: Cursor
    indices: list[Any]
    weight: float


class Split(NamedTuple):
    """The ranks among which a global batch is divided, and this rank's place among them."""

    ranks: tuple[int, ...]
    place: int

    @property
    def size(self) -> int:
        """How many shares a global batch has."""
        return len(self.ranks)

    def share(self, samples: int, place: int) -> range:
        """Returns which of a global batch's samples go to one place."""
        each, extra = divmod(samples, self.size)
        first = place * each + min(place, extra)
        return range(first, first + each + (place < extra))


Batches = Generator[tuple[Any, Step], None, None]


class Source(Protocol):
    """One kind of dataset, as the loader sees it."""

    batch_size: int

    def batches(self, cursor: Cursor, seed: int, split: Split) -> Batches:
        """Yields this rank's share of each batch from a cursor to the end of its epoch."""

    def save(self, cursor: Cursor) -> dict[str, Any]:
        """Returns what a saved cursor needs besides its epoch and position."""

    def load(self, saved: Mapping[str, Any]) -> Cursor:
        """Returns a saved cursor. Raises ValueError if it does not fit the data."""


def current_split(mesh: Any) -> Split:
    """Returns how batches are divided now: among the ranks of a mesh, or else among all."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if mesh is None:
        return Split(tuple(range(size)), rank)
    ranks = tuple(mesh.mesh.flatten().tolist())
    if rank not in ranks or max(ranks) >= size:
        raise ValueError(f"the loader's mesh has the ranks {list(ranks)}, but this is rank {rank} of {size}")
    return Split(ranks, ranks.index(rank))
