"""Lays flat values out as the tensors of a torch.distributed.checkpoint, and reads them back.

A tensor's key is its path, such as `model.head.weight`, so other tools can read it. Each part has one more
key, `<part>_outline`, with each value's treespec and the key and device of each of its tensors.

torch spends about as long on each tensor as on a quarter of a megabyte. So where a part has very many small
tensors, they are stored end to end in a few large ones, and the outline has their shapes.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from reconvene._compat.torch import checkpoint as torch_checkpoint
from reconvene.recovery import flat_values
from reconvene.recovery.checkpoint import format_1
from reconvene.recovery.checkpoint.catalog import Checkpoint
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import CheckpointFiles, Digest
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitions import STATEFUL, Partition

OUTLINE = "_outline"
PACKED = "_packed"
MAX_DEPTH = 8
SMALL = 256 * 1024
MAX_UNPACKED = 1000
MAX_PACK = 16 * 1024 * 1024


class StoredValue(msgspec.Struct, frozen=True):
    """One of a part's values. Its tensors have these keys, and were on these kinds of device."""

    treespec: bytes = msgspec.field(name="skeleton")
    keys: list[str]
    devices: list[str]


class Outline(msgspec.Struct, frozen=True):
    """Describes a part's values, and says under which keys their tensors are stored."""

    values: dict[str, StoredValue]
    packs: dict[str, list[tuple[int, ...]]] = {}
    """For each key that holds several tensors, their shapes, in the order in which the values name it."""


class Placeholder(NamedTuple):
    """Stands for one of a flat value's tensors, where only the treespec is of interest."""

    number: int


def save(
    storage: Storage,
    directory: str,
    staged: Mapping[tuple[str, str], FlatValue],
    parts: Collection[str],
    group: dist.ProcessGroup | None,
) -> dict[str, Digest]:
    """Writes all of these parts, and this rank's shards of any other. Returns the files that it wrote."""
    keyed: dict[str, Tensor] = {}
    for part in parts:
        values = {name: value for (its_part, name), value in staged.items() if its_part == part}
        keyed |= _tensors_by_key(part, values)
    for (part, name), value in staged.items():
        if part not in parts:
            keyed |= dict(_shards(part, name, value))
    files = CheckpointFiles(storage, directory, {})
    torch_checkpoint.save(keyed, group, files.create, files.write)
    return files.digests


def _tensors_by_key(part: str, values: Mapping[str, FlatValue]) -> dict[str, Tensor]:
    """Returns all that is stored of one part: its tensors, its packs and its outline."""
    small = {
        name: [type(tensor) is Tensor and tensor.nbytes < SMALL for tensor in value.tensors]
        for name, value in values.items()
    }
    is_packing = sum(map(sum, small.values())) > MAX_UNPACKED
    packer, keyed, outline = _Packer(part), {}, Outline({})
    for name, value in values.items():
        keys = [""] * len(value.tensors) if is_packing and all(small[name]) else _keys(part, name, value)
        for number, tensor in enumerate(value.tensors):
            if is_packing and small[name][number]:
                keys[number] = packer.add(tensor)
            else:
                keyed[keys[number]] = tensor
        devices = [device for _, _, device in value.specs]
        kinds = {device: device.type for device in set(devices)}
        outline.values[name] = StoredValue(value.treespec, keys, [kinds[device] for device in devices])
    for key, tensors in packer.packs.items():
        shapes: list[tuple[int, ...]] = [shape for shape, _, _ in flat_values.specs_of(tensors)]
        outline.packs[key] = shapes
        is_uniform = shapes[0] and shapes.count(shapes[0]) == len(shapes)
        keyed[key] = torch.cat(tensors if is_uniform else [tensor.view(-1) for tensor in tensors]).view(-1)
    keyed[part + OUTLINE] = torch.frombuffer(bytearray(msgspec.msgpack.encode(outline)), dtype=torch.uint8)
    return keyed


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


class StoredPart:
    """One part of a checkpoint of any format."""

    def __init__(self, storage: Storage, checkpoint: Checkpoint, name: str) -> None:
        self._name = name
        files = CheckpointFiles(storage, checkpoint.name, checkpoint.manifest.files)
        self._reader = torch_checkpoint.TensorReader(files.open)
        data = bytearray(self._reader.describe(name + OUTLINE).size.numel())
        self._reader.fill({name + OUTLINE: torch.frombuffer(data, dtype=torch.uint8)})
        if checkpoint.manifest.format == 1:
            self.outline = msgspec.convert(format_1.outline(data), Outline)
        else:
            self.outline = msgspec.msgpack.decode(data, type=Outline)

    def restore(self, part: Partition) -> None:
        """Loads the part into the script's objects. Values that the script has gained stay as they are."""
        values = self.outline.values
        wanted = [name for name in values if name in part.values or not _was_stateful(values[name])]
        saved = self.read(wanted, dict(_shardings(self._name, part)))
        for name, value in saved.items():
            value.tensors[:] = part.move_to_own_devices(name, value.tensors, values[name].devices)
        part.restore(saved, from_disk=True)

    def read(self, names: Collection[str], shards: Mapping[str, Tensor]) -> dict[str, FlatValue]:
        """Reads these values. A tensor is sharded like the one under its key in `shards`, or else whole."""
        values, packs = self.outline.values, self.outline.packs
        keys = dict.fromkeys(key for name in names for key in values[name].keys)
        tensors = {key: self._empty(key, shards.get(key, shards.get(key.rpartition(".")[0]))) for key in keys}
        self._reader.fill(tensors)
        unpacked = {key: iter(_unpack(tensors[key], packs[key])) for key in packs if key in tensors}
        saved = {}
        for name, value in values.items():  # Also those that are not wanted, which take up places in packs.
            found = [next(unpacked[key]) if key in unpacked else tensors.get(key) for key in value.keys]
            if name in names:
                saved[name] = FlatValue(value.treespec, found)  # type: ignore[arg-type]
        return saved

    def _empty(self, key: str, like: Tensor | None) -> Tensor:
        stored = self._reader.describe(key)
        if like is not None and like.shape == stored.size:
            return torch.empty_like(like, dtype=stored.properties.dtype, requires_grad=False)
        return torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")


def _unpack(pack: Tensor, shapes: list[tuple[int, ...]]) -> Collection[Tensor]:
    if shapes.count(shapes[0]) == len(shapes):
        return pack.view(len(shapes), *shapes[0]).unbind()
    pieces = pack.split([math.prod(shape) for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _was_stateful(value: StoredValue) -> bool:
    return bool(flat_values.unflatten(value.treespec, Placeholder)[0] == STATEFUL)


def _shards(part: str, name: str, value: FlatValue) -> Iterator[tuple[str, Tensor]]:
    if any(map(flat_values.is_sharded, value.tensors)):
        for key, tensor in zip(_keys(part, name, value), value.tensors, strict=True):
            if flat_values.is_sharded(tensor):
                yield key, tensor


def _shardings(part_name: str, part: Partition) -> Iterator[tuple[str, Tensor]]:
    """Yields each key that is sharded here, with a tensor to shard it like: its own, or its parameter."""
    if not flat_values.sharded_types():
        return
    for name, value in part.flatten().items():
        yield from _shards(part_name, name, value)
        for path, optimizer in leaves(part.values[name], torch.optim.Optimizer):
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            for index, parameter in enumerate(parameters):
                if flat_values.is_sharded(parameter):
                    yield key_of(part_name, (name, *path, "state", index)), parameter


def _keys(part: str, name: str, value: FlatValue) -> list[str]:
    """Returns a different key for each of a value's tensors, which is its path if it has one."""
    _, content, _ = flat_values.unflatten(value.treespec, Placeholder)
    paths = {index.number: path for path, index in leaves(content, Placeholder)}
    keys: dict[str, None] = {}
    for number in range(len(value.tensors)):
        key = key_of(part, (name, *paths.get(number, [f"#{number}"])))
        keys[f"{key}#{number}" if key in keys else key] = None
    return list(keys)


def key_of(part: str, path: tuple[object, ...]) -> str:
    """Returns the key for what lies at this path in a part."""
    return part + ".".join(map(str, path))


def leaves(
    value: object, kind: type, path: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Yields the objects of one kind in nested dicts, lists and tuples, each with its path."""
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, dict | list | tuple) and len(path) < MAX_DEPTH:
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, kind, (*path, step))
