"""Reads one part of a checkpoint of any format, whole or one rank's share of it, with no collective."""

import contextlib
import functools
import pickle
from collections.abc import Collection, Iterable, Iterator

import msgspec
import torch
from torch import Tensor

from reconvene._compat.torch.checkpoint import METADATA, ChunkRead, Sizes, TensorReader
from reconvene.recovery.checkpoint import format_1, layout
from reconvene.recovery.checkpoint.catalog import Checkpoint
from reconvene.recovery.checkpoint.layout import Outline
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import CheckpointFiles
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitions import Partition
from reconvene.recovery.sharding import resharding
from reconvene.recovery.sharding.resharding import WholeTensor, WholeValue
from reconvene.text import printable


class StoredPart:
    """One part of a checkpoint. With its outline given, it touches the storage only to read tensors."""

    def __init__(
        self, storage: Storage, checkpoint: Checkpoint, name: str, outline: Outline | None = None
    ) -> None:
        self.checkpoint = checkpoint
        self.place = f"{storage}/{checkpoint.name}"
        self._name = name
        self._files = CheckpointFiles(storage, checkpoint.name, checkpoint.manifest.files)
        self.outline = outline or self._read_outline()

    def read(self, names: Collection[str]) -> dict[str, FlatValue]:
        """Reads the values of these names, with each sharded tensor put together."""
        values, packed = self.outline.values, self._read_packed(names)
        tensors = self._read_whole(
            {key for name in names for key in values[name].keys} - self.outline.packs.keys()
        )
        saved = {}
        for name in names:
            value, its_packed = values[name], packed[name]
            found = [its_packed[n] if n in its_packed else tensors[key] for n, key in enumerate(value.keys)]
            devices = {kind: torch.device(kind) for kind in set(value.devices)}
            specs = [(t.shape, t.dtype, devices[kind]) for t, kind in zip(found, value.devices, strict=True)]
            saved[name] = FlatValue(value.treespec, found, specs)
        return saved

    def read_share(self, name: str, part: Partition) -> tuple[FlatValue, list[int]]:
        """Returns what the script's value holds of a stored one here, and each tensor's number in that."""
        value = self.outline.values[name]
        packed = self._read_packed([name])[name]
        tensors = []
        for number, (key, device) in enumerate(zip(value.keys, value.devices, strict=True)):
            like = packed[number] if number in packed else self._empty(key, "meta")
            tensors.append(WholeTensor((), tuple(like.shape), like.dtype, device, False, []))
        share, places = part.select(name, WholeValue(value.treespec, tensors))
        stored = []
        for target, (number, offsets) in zip(share.tensors, places, strict=True):
            if number not in packed:
                stored.append((value.keys[number], offsets, target))
            elif slices := resharding.overlap(
                (0,) * target.ndim, packed[number].shape, offsets, target.shape
            ):
                target[slices[1]].copy_(packed[number][slices[0]])
        self._fill(stored)
        return share, [number for number, _ in places]

    def read_ranges(self, ranks: Iterable[int]) -> dict[int, Tensor]:
        """Returns the bytes of what these ranks had of their own."""
        ranges = {rank: self.outline.ranks[rank] for rank in ranks}
        found = {
            rank: torch.empty(size, dtype=torch.uint8, device="cpu") for rank, (_, size) in ranges.items()
        }
        self._fill(
            [(self._name + layout.RANKS, (start,), found[rank]) for rank, (start, _) in ranges.items()]
        )
        return found

    @functools.cached_property
    def _reader(self) -> TensorReader:
        with self._refusing(METADATA):
            return TensorReader(self._files.open, self._files.digests)

    @contextlib.contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        """Turns a restricted unpickler's refusal into an error for all ranks."""
        try:
            yield
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"refusing {what} of {self.place}, as {printable(str(error))}") from None

    def _read_outline(self) -> Outline:
        (tensor,) = self._read_whole([self._name + layout.OUTLINE]).values()
        if self.checkpoint.manifest.format == 1:
            with self._refusing("the outline"):
                return msgspec.convert(format_1.outline(layout.as_bytes(tensor)), Outline)
        return msgspec.msgpack.decode(layout.as_bytes(tensor), type=Outline)

    def _read_packed(self, names: Collection[str]) -> dict[str, dict[int, Tensor]]:
        """Returns those of these values' tensors that are in packs, by their numbers."""
        values, packs = self.outline.values, self.outline.packs
        read = self._read_whole(packs.keys() & {key for name in names for key in values[name].keys})
        unpacked = {key: iter(layout.unpack(pack, packs[key])) for key, pack in read.items()}
        return {  # Also the values that are not wanted take up places in packs.
            name: {number: next(unpacked[key]) for number, key in enumerate(value.keys) if key in unpacked}
            for name, value in values.items()
        }

    def _read_whole(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = {key: self._empty(key, "cpu") for key in keys}
        self._fill([(key, (0,) * tensor.ndim, tensor) for key, tensor in tensors.items()])
        return tensors

    def _empty(self, key: str, device: str) -> Tensor:
        stored = self._reader.describe(key)
        return torch.empty(stored.size, dtype=stored.properties.dtype, device=device)

    def _fill(self, targets: Iterable[tuple[str, Sizes, Tensor]]) -> None:
        """Reads into tensors that lie at these offsets in those of these keys."""
        if reads := [read for target in targets for read in self._reads(*target)]:
            with self._refusing("a tensor"):
                self._reader.read(reads)

    def _reads(self, key: str, offsets: Sizes, target: Tensor) -> Iterator[ChunkRead]:
        for chunk in self._reader.describe(key).chunks if target.numel() else ():
            if slices := resharding.overlap(chunk.offsets, chunk.sizes, offsets, target.shape):
                yield ChunkRead(key, tuple(chunk.offsets), slices[0], target[slices[1]])
