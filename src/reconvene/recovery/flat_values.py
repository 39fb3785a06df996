"""Flattens any value into its tensors and a treespec, which is a small pickle of all the rest."""

import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reconvene._compat.torch.state import copy_all
from reconvene.recovery.members import Member
from reconvene.recovery.process_sets import ProcessSet, same_host

_PLAIN = frozenset([Tensor, torch.nn.Parameter])
# What a state may hold of ours. Checkpoints have these ids and no module's name, so the code is free to move.
_OURS = {"ProcessSet": ProcessSet, "same host": same_host, "Member": Member}
_IDS = {id(value): name for name, value in _OURS.items()}

TensorSpec = tuple[torch.Size, torch.dtype, torch.device]
_spec = operator.attrgetter("shape", "dtype", "device")


class FlatValue(NamedTuple):
    """A flattened value. Only a copy has `specs`, which describe the tensors that it was copied from."""

    treespec: bytes
    tensors: list[Tensor]
    specs: Sequence[TensorSpec] = ()


def specs_of(tensors: Sequence[Tensor]) -> list[TensorSpec]:
    """Returns each tensor's spec. Equal ones are shared, as thousands of tuples set the collector off."""
    known: dict[TensorSpec, TensorSpec] = {}
    return [known.setdefault(spec, spec) for spec in map(_spec, tensors)]


def sharded_types() -> tuple[type, ...]:
    """Returns the classes of sharded tensors, or none if this process has not loaded them."""
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module else ()


def is_sharded(value: object) -> bool:
    """Tells whether a value is a tensor of which each rank holds a shard."""
    return isinstance(value, sharded_types())


class _Pickler(pickle.Pickler):
    """Sets tensors aside, and refers to them and to our own names by persistent ids."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._kinds = _PLAIN.union(sharded_types())
        self._numbers: dict[int, int] = {}
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | str | None:
        if type(value) not in self._kinds:
            return _IDS.get(id(value))
        if value.layout is not torch.strided or value.is_quantized:
            return None
        number = self._numbers.setdefault(id(value), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(value)
        return number


class _Unpickler(pickle.Unpickler):
    """Resolves the persistent ids of `_Pickler`, and the id "tensor" of a treespec from format 1."""

    def __init__(self, treespec: bytes, tensor: Callable[[int], object]) -> None:
        super().__init__(io.BytesIO(treespec))
        self._tensor = functools.cache(tensor)

    def persistent_load(self, name: int | str) -> object:
        if isinstance(name, int):
            return self._tensor(name)
        return self._tensor if name == "tensor" else _OURS[name]


def flatten(value: object) -> FlatValue:
    """Returns a value's treespec and its tensors, which are not copied."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return FlatValue(file.getvalue(), pickler.tensors)


def unflatten(treespec: bytes, tensor: Callable[[int], object]) -> Any:
    """Rebuilds a flattened value. `tensor` is asked once for each of its tensors, by number."""
    return _Unpickler(treespec, tensor).load()


def copy_of(value: FlatValue, earlier: FlatValue | None, device: str | None = None) -> FlatValue:
    """Returns a copy of a value, in the buffers of an earlier copy as far as they still fit."""
    sources = value.tensors
    if not sources:
        return value
    specs = specs_of(sources)
    with torch.inference_mode(False), torch.no_grad():
        if _PLAIN.issuperset(map(type, sources)):
            copies = _buffers(specs, earlier or FlatValue(b"", []), device)
            copy_all(copies, sources)
        else:
            copies = [
                source.detach().to(device or source.device, copy=True).resolve_conj().contiguous()
                for source in sources
            ]
    return FlatValue(value.treespec, copies, specs)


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
