"""Lays flat values out as the tensors of a torch.distributed.checkpoint.

A tensor's key is its path, such as `model.head.weight`, so other tools can read it. Each part has one more
key, `<part>_outline`, with each value's treespec and the key and device of each of its tensors. What differs
by rank is under `<part>_ranks`, where each rank has a range of bytes, so that keys do not grow with ranks.

torch spends about as long on each tensor as on a quarter of a megabyte. So where a part has very many small
tensors, they are stored end to end in a few large ones, and the outline has their shapes.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from reconvene import log
from reconvene.recovery import flat_values
from reconvene.recovery.flat_values import FlatValue, Path, Shard, TensorNumber
from reconvene.recovery.memory.files import aligned, view
from reconvene.recovery.replication import bytes_of

OUTLINE = "_outline"
PACKED = "_packed"
RANKS = "_ranks"
SMALL = 256 * 1024
MAX_UNPACKED = 1000
MAX_PACK = 16 * 1024 * 1024
_LENGTH = 8  # The bytes that tell the length of the list at the end of a rank's range.


class StoredValue(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of a part's values. Its tensors have these keys, and were on these kinds of device."""

    treespec: bytes = msgspec.field(name="skeleton")
    keys: list[str]
    devices: list[str]
    is_sharded: bool = False


class Outline(msgspec.Struct):
    """Describes a part's values, and says under which keys their tensors are stored."""

    values: dict[str, StoredValue]
    packs: dict[str, list[tuple[int, ...]]] = {}
    """For each key that holds several tensors, their shapes, in the order in which the values name it."""
    world_size: int = 0  # This and what follows are not in formats 1 and 2.
    ranks: dict[int, tuple[int, int]] = {}
    """The ranks that were saved, each with the start and the length of its range."""
    differing: list[str] = []
    """The values that differed by rank. Those of them that are in `values` are the first rank's."""
    per_rank: list[str] = []
    """The values that fit no other world size."""
    first_digests: dict[str, int] = {}
    """If the part had only one rank, the digests of the values that its script had made itself."""


class OwnValues(NamedTuple):
    """What one rank has of a part that is not in the outline."""

    values: dict[str, FlatValue]
    buffers: dict[str, dict[int, Tensor]]  # They replace the tensors of these numbers in a stored value.


class _OwnValue(msgspec.Struct, array_like=True):
    """A value in a rank's range, or without a treespec only its buffers."""

    treespec: bytes | None
    tensors: dict[int, tuple[int, tuple[int, ...], str, str]]  # Each one's offset, shape, type and device.
    shards: dict[int, Shard] = {}


def lay_out(part: str, values: Mapping[str, FlatValue]) -> tuple[dict[str, Tensor], Outline]:
    """Returns the tensors of unsharded values by their keys, and the outline of those values."""
    small = {name: [tensor.nbytes < SMALL for tensor in value.tensors] for name, value in values.items()}
    is_packing = sum(map(sum, small.values())) > MAX_UNPACKED
    packer, keyed, outline = _Packer(part), {}, Outline({})
    for name, value in values.items():
        is_packed = not value.tensors or (is_packing and all(small[name]))
        keys = [""] * len(value.tensors) if is_packed else keys_of(part, name, _paths(value))
        for number, tensor in enumerate(value.tensors):
            if is_packing and small[name][number]:
                keys[number] = packer.add(tensor)
            else:
                keyed[keys[number]] = tensor
        devices = [device for _, _, device in value.specs]
        kinds = {device: device.type for device in set(devices)}
        outline.values[name] = StoredValue(value.treespec, keys, [kinds[device] for device in devices])
    for key, tensors in packer.packs.items():
        shapes: list[tuple[int, ...]] = [tuple(tensor.shape) for tensor in tensors]
        outline.packs[key] = shapes
        is_uniform = shapes[0] and shapes.count(shapes[0]) == len(shapes)
        keyed[key] = torch.cat(tensors if is_uniform else [tensor.view(-1) for tensor in tensors]).view(-1)
    return keyed, outline


class _Packer:
    """Sorts small tensors into packs of one type and a limited size."""

    def __init__(self, part: str) -> None:
        self._part = part
        self._open: dict[torch.dtype, tuple[str, int]] = {}
        self.packs: dict[str, list[Tensor]] = {}

    def add(self, tensor: Tensor) -> str:
        """Returns the key of the tensor's pack."""
        key, size = self._open.get(tensor.dtype, ("", MAX_PACK))
        if size >= MAX_PACK:
            key, size = f"{self._part}{PACKED}.{len(self.packs)}", 0
            self.packs[key] = []
        self._open[tensor.dtype] = key, size + tensor.nbytes
        self.packs[key].append(tensor)
        return key


def unpack(pack: Tensor, shapes: list[tuple[int, ...]]) -> Sequence[Tensor]:
    """Returns views of the tensors in a pack."""
    if shapes.count(shapes[0]) == len(shapes):
        return pack.view(len(shapes), *shapes[0]).unbind()
    pieces = pack.split([math.prod(shape) for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def encode_own(own: OwnValues) -> list[Tensor]:
    """Returns the bytes of a rank's range, in blocks. Large tensors are not copied."""
    runs: list[list[Tensor]] = [[]]
    padding, size = as_tensor(bytes(aligned(1))), 0

    def add(tensor: Tensor, device: torch.device) -> tuple[int, tuple[int, ...], str, str]:
        nonlocal size
        if tensor.nbytes >= SMALL:
            runs.extend([[bytes_of(tensor)], []])
        elif tensor.nbytes:
            runs[-1].append(bytes_of(tensor))
        offset, size = size, size + aligned(tensor.nbytes)
        if gap := size - offset - tensor.nbytes:
            runs[-1].append(padding[:gap])
        return offset, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), device.type

    listed = {}
    for name, value in own.values.items():
        places = {number: add(each, value.specs[number][2]) for number, each in enumerate(value.tensors)}
        shards = {number: Shard(*map(tuple, shard)) for number, shard in value.shards.items()}
        listed[name] = _OwnValue(value.treespec, places, shards)
    for name, buffers in own.buffers.items():
        listed[name] = _OwnValue(None, {number: add(each, each.device) for number, each in buffers.items()})
    if not listed:
        return []
    encoded = msgspec.msgpack.encode(listed)
    runs[-1].append(as_tensor(encoded + len(encoded).to_bytes(_LENGTH)))
    return [run[0] if len(run) == 1 else torch.cat(run) for run in runs if run]


def decode_own(data: Tensor) -> OwnValues:
    """Undoes `encode_own`, with views of a rank's range."""
    own = OwnValues({}, {})
    if not len(data):
        return own
    length = int.from_bytes(as_bytes(data[-_LENGTH:]))
    encoded = as_bytes(data[-_LENGTH - length : -_LENGTH])
    for name, value in msgspec.msgpack.decode(encoded, type=dict[str, _OwnValue]).items():
        tensors, specs = {}, []
        for number, (offset, shape, dtype, device) in value.tensors.items():
            specs.append((torch.Size(shape), vars(torch)[dtype], torch.device(device)))
            tensors[number] = view(data, offset, specs[-1])
        if value.treespec is None:
            own.buffers[name] = tensors
        else:
            own.values[name] = FlatValue(value.treespec, list(tensors.values()), specs, value.shards)
    return own


def as_tensor(data: bytes) -> Tensor:
    """Returns a tensor with a copy of these bytes."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    """Returns a copy of the bytes in a one-dimensional tensor of uint8."""
    torch.frombuffer(data := bytearray(len(tensor)), dtype=torch.uint8).copy_(tensor)
    return bytes(data)


def _paths(value: FlatValue) -> list[Path]:
    """Returns where each tensor lies in a value, or its number if the value cannot be unpickled here."""
    paths: dict[int, Path] = {}
    with log.suppress(Exception):  # The paths are only for other tools, and not worth a checkpoint.
        _, content, _ = flat_values.unflatten(value.treespec, TensorNumber)
        paths = {each.number: path for path, each in flat_values.leaves(content, TensorNumber)}
    return [paths.get(number, (f"#{number}",)) for number in range(len(value.tensors))]


def keys_of(part: str, name: str, paths: Iterable[Path]) -> list[str]:
    """Returns a different key for each of a value's tensors, which lie at these paths in it."""
    keys: dict[str, None] = {}
    for number, path in enumerate(paths):
        key = key_of(part, (name, *path))
        keys[f"{key}#{number}" if key in keys else key] = None
    return list(keys)


def key_of(part: str, path: Path) -> str:
    """Returns the key for what lies at this path in a part."""
    return part + ".".join(map(str, path))
