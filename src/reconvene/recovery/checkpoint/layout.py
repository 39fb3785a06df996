"""Lays records out as the tensors of a torch.distributed.checkpoint, and reads them back.

A tensor's key is its path, such as `model.head.weight`, so other tools can read it. Each part has one more
key, `<part>_outline`, with each value's skeleton and the key and device of each of its tensors.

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

from reconvene.recovery import flat_values
from reconvene.recovery.checkpoint import format_1, torch_files
from reconvene.recovery.checkpoint.catalog import Checkpoint
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import Digest
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitions import STATEFUL, Partition

OUTLINE = "_outline"
PACKED = "_packed"
MAX_DEPTH = 8
SMALL = 256 * 1024
MAX_UNPACKED = 1000
MAX_PACK = 16 * 1024 * 1024


class Value(msgspec.Struct, frozen=True):
    """One of a part's values. Its tensors have these keys, and were on these kinds of device."""

    skeleton: bytes
    keys: list[str]
    devices: list[str]


class Outline(msgspec.Struct, frozen=True):
    """Describes a part's values, and says under which keys their tensors are stored."""

    values: dict[str, Value]
    packs: dict[str, list[tuple[int, ...]]] = {}
    """For each key that holds several tensors, their shapes, in the order in which the values name it."""


class Placeholder(NamedTuple):
    """Stands for a record's tensor while its skeleton is looked at."""

    number: int


def save(
    storage: Storage,
    directory: str,
    staged: Mapping[tuple[str, str], FlatValue],
    parts: Collection[str],
    group: dist.ProcessGroup | None,
) -> dict[str, Digest]:
    """Writes all of these parts, and this rank's shards of any other. Returns the files that it wrote."""
    flat: dict[str, Tensor] = {}
    for part in parts:
        flat |= _flatten(part, {name: record for (its, name), record in staged.items() if its == part})
    for (part, name), record in staged.items():
        if part not in parts:
            flat |= dict(_shards(part, name, record))
    return torch_files.save(storage, directory, flat, group)


def _flatten(part: str, values: Mapping[str, FlatValue]) -> dict[str, Tensor]:
    small = {
        name: [type(tensor) is Tensor and tensor.nbytes < SMALL for tensor in record.tensors]
        for name, record in values.items()
    }
    is_packing = sum(map(sum, small.values())) > MAX_UNPACKED
    packer, flat, outline = _Packer(part), {}, Outline({})
    for name, record in values.items():
        keys = [""] * len(record.tensors) if is_packing and all(small[name]) else _keys(part, name, record)
        for number, tensor in enumerate(record.tensors):
            if is_packing and small[name][number]:
                keys[number] = packer.add(tensor)
            else:
                flat[keys[number]] = tensor
        kinds = {device: device.type for device in {form[2] for form in record.forms}}
        outline.values[name] = Value(record.skeleton, keys, [kinds[form[2]] for form in record.forms])
    for key, tensors in packer.packs.items():
        shapes: list[tuple[int, ...]] = [shape for shape, _, _ in flat_values.forms_of(tensors)]
        outline.packs[key] = shapes
        is_uniform = shapes[0] and shapes.count(shapes[0]) == len(shapes)
        flat[key] = torch.cat(tensors if is_uniform else [tensor.view(-1) for tensor in tensors]).view(-1)
    flat[part + OUTLINE] = torch.frombuffer(bytearray(msgspec.msgpack.encode(outline)), dtype=torch.uint8)
    return flat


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
        self._reader = torch_files.Reader(storage, checkpoint.name, checkpoint.manifest.files)
        data = bytearray(self._reader.describe(name + OUTLINE).size.numel())
        self._reader.fill({name + OUTLINE: torch.frombuffer(data, dtype=torch.uint8)})
        if checkpoint.manifest.format == 1:
            self.outline = msgspec.convert(format_1.outline(data), Outline)
        else:
            self.outline = msgspec.msgpack.decode(data, type=Outline)

    def restore(self, part: Partition) -> None:
        """Loads it into the script's objects. What the script has gained since keeps its first value."""
        values = self.outline.values
        wanted = [name for name in values if name in part.values or not _was_stateful(values[name].skeleton)]
        saved = self.read(wanted, dict(_shardings(self._name, part)))
        for name, record in saved.items():
            record.tensors[:] = part.move_to_own_devices(name, record.tensors, values[name].devices)
        part.restore(saved, from_disk=True)

    def read(self, names: Collection[str], shards: Mapping[str, Tensor]) -> dict[str, FlatValue]:
        """Reads these values. A tensor is sharded like the one under its key in `shards`, or else whole."""
        values, packs = self.outline.values, self.outline.packs
        keys = dict.fromkeys(key for name in names for key in values[name].keys)
        tensors = {key: self._empty(key, shards.get(key, shards.get(key.rpartition(".")[0]))) for key in keys}
        self._reader.fill(tensors)
        unpacked = {key: iter(_unpack(tensors[key], packs[key])) for key in packs if key in tensors}
        saved = {}
        for (
            name,
            value,
        ) in values.items():  # Also those that are not wanted, which have their places in packs.
            its = [next(unpacked[key]) if key in unpacked else tensors.get(key) for key in value.keys]
            if name in names:
                saved[name] = FlatValue(value.skeleton, its)  # type: ignore[arg-type]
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


def _was_stateful(skeleton: bytes) -> bool:
    return bool(flat_values.put_together(skeleton, Placeholder)[0] == STATEFUL)


def _shards(part: str, name: str, record: FlatValue) -> Iterator[tuple[str, Tensor]]:
    if any(map(flat_values.is_sharded, record.tensors)):
        for key, tensor in zip(_keys(part, name, record), record.tensors, strict=True):
            if flat_values.is_sharded(tensor):
                yield key, tensor


def _shardings(part_name: str, part: Partition) -> Iterator[tuple[str, Tensor]]:
    """Yields a model for each tensor that is sharded here. For a new optimizer's, that is their parameter."""
    if not flat_values.may_be_sharded():
        return
    for name, record in part.take_apart().items():
        yield from _shards(part_name, name, record)
        for path, optimizer in leaves(part.values[name], torch.optim.Optimizer):
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            for index, parameter in enumerate(parameters):
                if flat_values.is_sharded(parameter):
                    yield key_of(part_name, (name, *path, "state", index)), parameter


def _keys(part: str, name: str, record: FlatValue) -> list[str]:
    _, content, _ = flat_values.put_together(record.skeleton, Placeholder)
    paths = {index.number: path for path, index in leaves(content, Placeholder)}
    keys: dict[str, None] = {}
    for number in range(len(record.tensors)):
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
