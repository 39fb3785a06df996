"""Decides which of a worker's tensors go into its record, and where."""

import pickle
import zlib
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from reconvene.recovery.flat_values import FlatValue, TensorSpec, specs_of
from reconvene.recovery.memory.files import HEADER_SIZE, ValueLayout, aligned, size_of, view
from reconvene.recovery.sharing import SHARED, Key, Sharing

# A smaller replicated value is kept for each slot, which needs nothing of the other workers.
WORTH_SLICING = 256 * 1024
# Every worker copies the start of so many tensors of a sliced value, to show at once if replicas drift apart.
SAMPLES, SAMPLE_LENGTH = 4, 1024


class RecordLayout:
    """The places of all tensors in a worker's records, for as long as the values keep their shapes."""

    def __init__(
        self,
        values: Mapping[Key, FlatValue],
        sharings: Mapping[Key, Sharing],
        replicas: Collection[Key],
        place: int,
        workers: int,
    ) -> None:
        """Lays out the record of one of a node's `workers`. The `replicas` count as equal on all ranks."""
        self.values: dict[Key, ValueLayout] = {}
        self.own_bytes = self.slice_bytes = 0
        self._copied: list[tuple[Key, list[int]]] = []
        self._samples: list[tuple[Key, int, TensorSpec]] = []
        loads = [0] * workers
        for key, value in values.items():
            layout = ValueLayout(
                sharings[key], specs_of(value.tensors), {}, {}, dict(value.shards), value.buffers
            )
            sizes = [aligned(size_of(spec)) for spec in layout.specs]
            shared = [number for number in range(len(sizes)) if number not in value.buffers]
            if not (key in replicas and is_worth_slicing(key, sum(sizes[number] for number in shared))):
                shared = []
            for number in sorted(set(range(len(sizes))).difference(shared)):
                layout.own[number], self.own_bytes = self.own_bytes, self.own_bytes + sizes[number]
            for number in sorted(shared, key=lambda number: -sizes[number]):
                worker = loads.index(min(loads))
                if worker == place:
                    layout.in_slice[number] = loads[worker]
                loads[worker] += sizes[number]
            self._choose_samples(key, value.tensors, shared)
            self._copied.append((key, [*layout.own, *layout.in_slice]))
            self.values[key] = layout
        self.sliced = [key for key, layout in self.values.items() if layout.is_sliced]
        self._samples_at = HEADER_SIZE + loads[place]
        self.slice_bytes = loads[place] + sum(aligned(size_of(spec)) for *_, spec in self._samples)
        self.pickled = pickle.dumps(self.values)
        pieces = [
            (key, number, size_of(spec))
            for key in self.sliced
            for number, spec in enumerate(self.values[key].specs)
            if number not in self.values[key].buffers  # A cache may have another length on each rank.
        ]
        self.checksum = zlib.crc32(repr(pieces).encode()) if pieces else 0
        """It is equal for two workers whose slices fit together."""

    @property
    def index_at(self) -> int:
        """Returns the offset of the index in the file."""
        return HEADER_SIZE + self.slice_bytes + self.own_bytes

    @property
    def sample_count(self) -> int:
        """Returns how many of the last `sources` and `targets` are samples."""
        return len(self._samples)

    def sources(self, values: Mapping[Key, FlatValue]) -> list[Tensor]:
        """Returns the live tensors that are to be copied."""
        found: list[Tensor] = []
        for key, numbers in self._copied:
            found += map(values[key].tensors.__getitem__, numbers)
        for key, number, (shape, _, _) in self._samples:
            tensor = values[key].tensors[number]
            found.append(tensor if tensor.shape == shape else tensor.detach().reshape(-1)[:SAMPLE_LENGTH])
        return found

    def targets(self, data: Tensor) -> list[Tensor]:
        """Returns the place of each of the `sources` in a file's bytes."""
        found: list[Tensor] = []
        own_at, offset = HEADER_SIZE + self.slice_bytes, self._samples_at
        for layout in self.values.values():
            found += (view(data, own_at + at, layout.specs[number]) for number, at in layout.own.items())
            found += (view(data, HEADER_SIZE + at, layout.specs[n]) for n, at in layout.in_slice.items())
        for *_, spec in self._samples:
            found.append(view(data, offset, spec))
            offset += aligned(size_of(spec))
        return found

    def only_steps_change(self) -> list[bool]:
        """Tells for each of the `sources` whether it should stay as it is until an optimizer's next step."""
        flags = []
        for key, numbers in self._copied:
            layout = self.values[key]
            is_trained = layout.sharing in (Sharing.REPLICATED, Sharing.SHARDED)
            flags += [is_trained and number not in layout.buffers for number in numbers]
        return flags + [True] * len(self._samples)

    def _choose_samples(self, key: Key, tensors: Sequence[Tensor], numbers: list[int]) -> None:
        """Chooses small tensors that training changes. An optimizer's counters would be equal in any case."""
        vectors = [number for number in numbers if tensors[number].numel() > 1]
        vectors.sort(key=lambda number: (not tensors[number].requires_grad, tensors[number].numel()))
        for number in vectors[:SAMPLES]:
            tensor = tensors[number]
            shape = tensor.shape if tensor.numel() <= SAMPLE_LENGTH else torch.Size([SAMPLE_LENGTH])
            self._samples.append((key, number, (shape, tensor.dtype, tensor.device)))


def is_worth_slicing(key: Key, size: int) -> bool:
    """Tells whether a replicated value of so many bytes is kept once a node. Every worker must hold it."""
    return key[0] == SHARED and size >= WORTH_SLICING
