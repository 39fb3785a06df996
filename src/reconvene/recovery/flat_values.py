"""Flattens any value into its tensors and a treespec, which is a small pickle of all the rest.

If the value has DTensors, JSON follows the pickle, with their numbers and how they were placed on their mesh.
A process that has no such DTensor yet needs that to make one. Unpickling ignores it.
"""

import functools
import io
import json
import operator
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reconvene._compat.torch import dtensor
from reconvene._compat.torch.state import copy_all
from reconvene.recovery.members import Member
from reconvene.recovery.pickles import signing
from reconvene.recovery.process_sets import ProcessSet, same_host
from reconvene.recovery.sharding.layouts import Block, Blocks, MeshLayout

MAX_DEPTH = 8  # Of the paths that `leaves` follows.
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
# What a state may hold of ours. Checkpoints have these ids and no module's name, so the code is free to move.
_OURS = {"ProcessSet": ProcessSet, "same host": same_host, "Member": Member, "Blocks": Blocks}
_IDS = {id(value): name for name, value in _OURS.items()}

Path = tuple[object, ...]
TensorSpec = tuple[torch.Size, torch.dtype, torch.device]
Met = set[object]
"""The kinds of object that a pickler has met, other than numbers, strings and plain containers."""
_spec = operator.attrgetter("shape", "dtype", "device")


class Shard(NamedTuple):
    """Where one rank's tensor lies in a larger one, which has this shape."""

    shape: tuple[int, ...]
    offsets: tuple[int, ...]


class FlatValue(NamedTuple):
    """A flattened value. Its tensors are plain ones: of a sharded tensor, it has this rank's shard."""

    treespec: bytes
    tensors: list[Tensor]
    specs: Sequence[TensorSpec] = ()
    """Only a copy has these, which describe the tensors that it was copied from."""
    shards: Mapping[int, Shard] = {}
    """The tensors that are shards, by their numbers."""
    buffers: frozenset[int] = frozenset()
    """The numbers of the tensors that are modules' buffers, which each rank may have its own way."""


def specs_of(tensors: Sequence[Tensor]) -> list[TensorSpec]:
    """Returns each tensor's spec. Equal ones are shared, as thousands of tuples set the collector off."""
    known: dict[TensorSpec, TensorSpec] = {}
    return [known.setdefault(spec, spec) for spec in map(_spec, tensors)]


def outline(value: FlatValue) -> FlatValue:
    """Returns a value with its tensors' specs in place of the tensors, to describe it to other ranks."""
    return value._replace(tensors=[], specs=value.specs or specs_of(value.tensors))


def is_sharded(value: object) -> bool:
    """Tells whether a value is a tensor of which each rank holds a shard."""
    return isinstance(value, dtensor.types())


def is_set_aside(value: Any) -> bool:
    """Tells whether a value is a tensor that `flatten` keeps out of the treespec."""
    is_known = type(value) in _PLAIN or type(value) in dtensor.types()
    return is_known and value.layout is torch.strided and not value.is_quantized


class TensorNumber:
    """Stands for one of a flat value's tensors, where only the treespec is of interest."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Pickler(pickle.Pickler):
    """Sets objects of some kinds aside, and refers to them and to our own names by persistent ids."""

    def __init__(self, file: io.BytesIO, kinds: Collection[type], protocol: int, met: Met) -> None:
        super().__init__(file, protocol)
        self._met = met
        self._kinds = kinds
        self._numbers: dict[int, int] = {}
        self.found: list[Any] = []

    def persistent_id(self, value: Any) -> int | str | None:
        if type(value) not in self._kinds:
            return _IDS.get(id(value))
        if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_quantized):
            return None
        number = self._numbers.setdefault(id(value), len(self.found))
        if number == len(self.found):
            self.found.append(value)
        return number

    def reducer_override(self, value: Any) -> Any:
        self._met.add(_kind_of(value))
        return NotImplemented


class _QuickPickler(pickle.Pickler):
    """Pickles a value that needs no persistent ids. `_Pickler` is slow, as it is asked about each number."""

    is_enough = True
    met: Met

    def reducer_override(self, value: Any) -> Any:
        self.met.add(_kind_of(value) if callable(value) else type(value))  # This spares most objects a call.
        if isinstance(value, Tensor) or id(value) in _IDS:
            self.is_enough = False
        return NotImplemented if self.is_enough or value is tuple else (tuple, ())  # The rest is skipped.


def _kind_of(value: Any) -> object:
    """Returns what is equal for two objects whose pickles use the same globals in the same way."""
    if not callable(value):
        return type(value)
    if isinstance(value, functools.partial):
        return type(value), *map(_kind_of, (value.func, *value.args, *value.keywords.values()))
    if isinstance(value, operator.attrgetter):
        return repr(value)
    names = (getattr(value, name, None) for name in ("__module__", "__qualname__", "__name__"))
    return type(value), *map(str, names)


class _Unpickler(pickle.Unpickler):
    """Resolves the persistent ids of `_Pickler`, and the id "tensor" of a treespec from format 1."""

    def __init__(self, file: io.BytesIO, tensor: Callable[[int], object]) -> None:
        super().__init__(file)
        self._pickled = file.getvalue()
        self._tensor = functools.cache(tensor)

    def load(self) -> Any:
        with signing.loading_nested(self._pickled):
            return super().load()

    def persistent_load(self, name: int | str) -> object:
        if isinstance(name, int):
            return self._tensor(name)
        return self._tensor if name == "tensor" else _OURS[name]


def flatten(value: object, protocol: int = pickle.HIGHEST_PROTOCOL, met: Met | None = None) -> FlatValue:
    """Returns a value's treespec and its tensors, which are not copied. It adds to `met`.

    Raises:
        LayoutError: A DTensor's shard is not one block of the whole.
    """
    if treespec := pickle_without_tensors(value, protocol, met):
        return FlatValue(treespec, [])
    treespec, tensors = set_aside(value, _PLAIN.union(dtensor.types(), [Block]), protocol, met)
    shards, placements = {}, {}
    for number, found in enumerate(tensors):
        if type(found) in _PLAIN:
            continue
        if not isinstance(found, Block):
            layout = MeshLayout.of(found)
            found, placements[number] = layout.block_of(found), layout.description
        tensors[number], shards[number] = found.tensor, Shard(found.shape, found.offsets)
    return FlatValue(with_placements(treespec, placements), tensors, shards=shards)


def pickle_without_tensors(value: object, protocol: int, met: Met | None = None) -> bytes | None:
    """Returns the treespec of a value, or None if it holds a tensor or one of our own objects."""
    pickler = _QuickPickler(file := io.BytesIO(), protocol)
    pickler.met = set() if met is None else met
    pickler.dump(value)
    return file.getvalue() if pickler.is_enough else None


def set_aside(
    value: object, kinds: Collection[type], protocol: int = pickle.HIGHEST_PROTOCOL, met: Met | None = None
) -> tuple[bytes, list[Any]]:
    """Returns a value's treespec, in which objects of these kinds are its tensors, and those objects."""
    pickler = _Pickler(file := io.BytesIO(), kinds, protocol, set() if met is None else met)
    pickler.dump(value)
    return file.getvalue(), pickler.found


def with_placements(treespec: bytes, placements: Mapping[int, str]) -> bytes:
    """Adds to a treespec the `MeshLayout.description` of each of its DTensors."""
    numbers: dict[str, list[int]] = {}
    for number, description in placements.items():
        numbers.setdefault(description, []).append(number)
    return treespec + json.dumps(numbers).encode() if numbers else treespec


def unflatten(treespec: bytes, tensor: Callable[[int], object]) -> Any:
    """Rebuilds a flattened value. `tensor` is asked once for each of its tensors, by number."""
    return _Unpickler(io.BytesIO(treespec), tensor).load()


def unflatten_with_placements(treespec: bytes, tensor: Callable[[int], object]) -> tuple[Any, dict[int, str]]:
    """Returns what `unflatten` does, and what `with_placements` has added."""
    value = _Unpickler(file := io.BytesIO(treespec), tensor).load()
    numbers = json.loads(file.read() or "{}")
    return value, {number: description for description in numbers for number in numbers[description]}


def split_modes(modes: list[Any]) -> tuple[list[bool], dict[str, Any]]:
    """Returns the flags and the non-persistent buffers in the last of the three items of a State's value."""
    return (modes[:-1], modes[-1]) if modes and isinstance(modes[-1], dict) else (modes, {})


def leaves(value: object, kind: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields the objects of one kind in nested dicts, lists and tuples, each with its path."""
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, dict | list | tuple) and len(path) < MAX_DEPTH:
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, kind, (*path, step))


def copy_of(value: FlatValue, earlier: FlatValue | None, device: str | None = None) -> FlatValue:
    """Returns a copy of a value, in the buffers of an earlier copy as far as they still fit."""
    sources = value.tensors
    if not sources:
        return value
    specs = specs_of(sources)
    with torch.inference_mode(False), torch.no_grad():
        copies = _buffers(specs, earlier or FlatValue(b"", []), device)
        copy_all(copies, sources)
    return value._replace(tensors=copies, specs=specs)


def _buffers(specs: Sequence[TensorSpec], earlier: FlatValue, device: str | None) -> list[Tensor]:
    """Returns a tensor for each spec: the earlier copy's where that fits, and else a new one."""
    if earlier.specs == specs:
        return earlier.tensors
    return [
        earlier.tensors[index]
        if index < len(earlier.specs) and earlier.specs[index] == (shape, dtype, source_device)
        else torch.empty(shape, dtype=dtype, device=device or source_device)
        for index, (shape, dtype, source_device) in enumerate(specs)
    ]
