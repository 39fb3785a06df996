"""All parts of one State together, with what is known of how their values differ among the ranks."""

import threading
from collections.abc import Collection, Iterable, Mapping

import torch

from reconvene.recovery import replication, runtime
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.frozen_base import FrozenBase
from reconvene.recovery.partitions import SETS, Partition
from reconvene.recovery.sharing import Key, Sharing


class PartitionedState:
    """The values that this rank holds and the count of their commits, which memory and checkpoints keep."""

    def __init__(self) -> None:
        self.main = Partition()  # The part that every rank holds.
        self.parts: dict[str, Partition] = {}  # The parts that this rank holds in this generation.
        self.number = 0  # States are numbered in the order in which they first enter an elastic function.
        self.commits = 0
        self.generation = 0  # The last generation in which the state was healed.
        self.world_size = 0  # Of the generation that it is in, or is being healed for.
        self.is_fresh = True  # Whether nothing has been trained or loaded yet.
        self.keeps_commits = True  # It is False if memory has no room for them.
        self.lock = threading.RLock()  # It keeps a commit from overwriting records that are being saved.
        self.differing: frozenset[Key] = frozenset()
        """The values that differed by rank at the last check."""
        self.diverged: frozenset[Key] = frozenset()
        """The modules and optimizers among them, which are not checked again until the workers change."""
        self.is_per_rank = False
        """Whether no rank's values could stand in for another's."""
        self.uses_randomness = False
        """Whether training has been seen to change a generator or a buffer."""
        self.first_digests: dict[Key, int] = {}
        """They show whether the script makes its generators and its own objects alike on two ranks."""
        self._required_size: tuple[int, str] | None = None

    def record_sets(self) -> None:
        """Puts the job's process sets among the shared values, so that they follow the commits."""
        self.main.values[SETS] = list(runtime.current().sets.definitions)

    def flatten(self) -> dict[Key, FlatValue]:
        """Returns every value as it is now, flattened and not copied."""
        return {
            (name, key): value for name, part in self.parts.items() for key, value in part.flatten().items()
        }

    def sharings(self) -> dict[Key, Sharing]:
        """Returns how each value relates to those of the other ranks."""
        return {(name, key): part.sharing(key) for name, part in self.parts.items() for key in part.values}

    def frozen_bases(self) -> dict[Key, FrozenBase]:
        """Returns the values that stand for the frozen bases of PEFT models."""
        values = ((name, *each) for name, part in self.parts.items() for each in part.values.items())
        return {(name, key): value for name, key, value in values if isinstance(value, FrozenBase)}

    def restore(
        self, saved: Mapping[Key, FlatValue], parts: Iterable[str] | None = None, keep: Collection[Key] = ()
    ) -> None:
        """Sets the values of these parts, or of all, except those to `keep`."""
        self.is_fresh = False
        for part in self.parts if parts is None else parts:
            values = {name: value for (its_part, name), value in saved.items() if its_part == part}
            self.parts[part].restore(values, keep=[name for its_part, name in keep if its_part == part])

    def first_device(self, kind: str) -> torch.device | None:
        """Returns the first device of one kind that holds a tensor of the shared part."""
        devices = (tensor.device for value in self.main.flatten().values() for tensor in value.tensors)
        return next((device for device in devices if device.type == kind), None)

    def note_first_digests(self, *kinds: Sharing) -> None:
        """Notes the digests of the values of these kinds, which must still be as the script has made them."""
        wanted = {key for key, sharing in self.sharings().items() if sharing in kinds}
        digests = {key: replication.digest(value) for key, value in self.flatten().items() if key in wanted}
        self.first_digests = digests | self.first_digests

    def note_differing(self, unequal: Collection[Key], sharings: Mapping[Key, Sharing]) -> None:
        """Takes the result of a check, and tells the agent whether the job has to keep its size."""
        trained = (Sharing.REPLICATED, Sharing.SHARDED)
        self.diverged |= {key for key in unequal if sharings.get(key) in trained}
        self.differing = self.diverged.union(unequal)
        reason = replication.size_reason(sharings, self.differing)
        self.is_per_rank = bool(reason) or Sharing.SHARDED in sharings.values()
        self.require_size(self.world_size if reason else 0, reason)

    def require_size(self, size: int, reason: str = "") -> None:
        """Tells the agent the only number of workers that the state fits, or 0, unless it knows."""
        if (size, reason) != self._required_size:
            self._required_size = size, reason
            runtime.current().update_status(required_size=size, size_reason=reason)
