"""Commits what a subclass of Trainer keeps beside the model, such as GRPO's generated batches or a teacher.

Only attributes that training has changed are committed. The others may be large, or follow from the rank or
the size, and a new worker's script makes them again.
"""

import collections
import copy
import enum
import io
import math
import pickle
import random
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from reconvene import log
from reconvene._compat import deepspeed
from reconvene._compat import transformers as private
from reconvene._compat.torch import state as torch_state
from reconvene.recovery import flat_values, prepared, random_states
from reconvene.recovery.sharding import flat_parameters

# The most that a step spends on one attribute, in numbers and strings. A container or a tensor costs more.
_LIMIT, _COST_OF_AN_OBJECT = 50_000, 50
_SPARE_ELEMENTS = 2**24  # An attribute's new tensors may have this many more than the trained parameters.
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 32, 8
_SCALARS = (int, float, str, bytes, type(None), enum.Enum, numpy.generic, torch.dtype, torch.Size)
_SEQUENCES = (list, tuple, set, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_CONTAINERS = (*_SEQUENCES, *_MAPPINGS)
_FACTORIES = (None, list, dict, set, int, float)
_WITH_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
# They are libraries even in an editable install.
_LIBRARIES = sys.stdlib_module_names | {
    "accelerate",
    "datasets",
    "peft",
    "torch",
    "transformers",
    "trl",
    "vllm",
}

Place = tuple[str, int]
"""The attribute in which an object was before the first step, and its number there."""


class _CannotHold(Exception):
    """A value is too large or sharded, or has an object that a new worker would lack."""


class _InPlace(NamedTuple):
    """An object that a new worker has too, and its state. With None, it stays as it is."""

    place: Place
    state: Any


class _Start(NamedTuple):
    """What was there before the first step. Each int is an `id`."""

    committed: set[int]  # A commit holds these anyway.
    places: dict[int, Place]
    objects: dict[Place, Any]
    shards: dict[int, list[Tensor]]  # Each module's. FSDP2 puts other tensors in their place at times.


class TrainerAttributes:
    """The attributes that a subclass or the script has added to a trainer, and those of its own objects."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._marks: dict[str, object] = {}
        self._changed: set[str] = set()
        self._lost: set[str] = set()
        self._start = _Start(set(), {}, {}, {})
        self._containers: dict[str, object] = {}  # Each attribute's before the first step.
        self._elements = 0
        self._is_incomplete = False
        self.saved: dict[str, Any] | None = None
        """What `read` has returned in an earlier worker, until the training goes on."""

    def watch(self, committed: Collection[object] = ()) -> None:
        """Notes the values as they are, to see later which have changed. Some objects are committed apart."""
        trainer = self._trainer
        others = (trainer.model_wrapped, trainer.optimizer, prepared.unwrap(trainer.optimizer), *committed)
        parts = (*trainer.model.modules(), *trainer.model.parameters(), *trainer.model.buffers())
        self._start = _Start(set(map(id, (*others, trainer.lr_scheduler, *parts))), {}, {}, {})
        trained = (each for each in trainer.model.parameters() if each.requires_grad)
        self._elements = _SPARE_ELEMENTS + sum(each.numel() for each in trained)
        self._marks, self._containers = {}, {}
        for path, owner, name in self._attributes():  # An object is known before its attributes are listed.
            self._marks[path] = self._mark(value := vars(owner)[name], path)
            if type(value) in _CONTAINERS:
                self._containers[path] = value

    def note_changes(self) -> None:
        """Adds those that differ from what `watch` has seen to the attributes that are committed."""
        for path, owner, name in self._attributes():
            value, earlier = vars(owner)[name], self._marks.get(path)
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self._lost.add(path)  # Its place can be neither seen nor set.
            if path in self._changed or earlier == _identity(value):
                continue
            if earlier != self._mark(value):
                self._changed.add(path)

    def read(self) -> dict[str, Any]:
        """Returns the values that have changed, and the names of those that a commit cannot hold."""
        if self.saved:
            return self.saved
        self.note_changes()
        values = {}
        for path, owner, name in self._attributes():
            if path in self._changed and path not in self._lost:
                value = vars(owner)[name]
                try:
                    if isinstance(value, bool):  # It may say that this process has set something up.
                        raise _CannotHold
                    limits = () if private.is_bounded(path) else (_LIMIT, self._elements)
                    is_first = value is self._containers.get(path)
                    values[path] = _Reader(self._start, *limits).read(value), is_first
                except _CannotHold as error:
                    log.swallowed(error)
                    self._lost.add(path)
        return {"values": values, "lost": sorted(self._lost)}

    def restore(self) -> None:
        """Sets the attributes to the saved ones, if there are any."""
        if not self.saved:
            return
        self._is_incomplete = True
        for path, (value, is_first) in self.saved["values"].items():
            *helper, name = path.split(".")
            owner = vars(self._trainer)[helper[0]] if helper else self._trainer
            original = vars(owner).get(name)
            if type(original) in _CONTAINERS and not is_first:  # Others may still use the first one.
                original = copy.copy(original)
            vars(owner)[name] = _restored(original, value, self._start.objects)
            self._changed.add(path)
        self._lost.update(self.saved["lost"])
        self._is_incomplete = bool(self._lost)

    def may_explain(self, error: Exception) -> bool:
        """Tells whether an error may be that of a subclass with only a part of its attributes.

        It may open a file when its counter is 0, say, and have got back the counter alone.
        """
        return self._is_incomplete and isinstance(error, AttributeError | LookupError | TypeError)

    def _attributes(self) -> Iterator[tuple[str, object, str]]:
        for name, value in private.added_attributes(self._trainer).items():
            yield name, self._trainer, name
            if id(value) in self._start.places and _is_scripts_own(value):
                yield from ((f"{name}.{inner}", value, inner) for inner in list(vars(value)))

    def _mark(self, value: object, first_at: str = "") -> object:
        """Returns something that is equal to its earlier self while the value is, as far as that is cheap."""
        reader = _Reader(self._start, _LIMIT, for_mark=True, first_at=first_at)
        try:
            return reader.read(value), _sample(reader.tensors)
        except _CannotHold as error:
            log.swallowed(error)
            return _identity(value)


class _Reader:
    """Turns one value into plain containers. For a mark, it sets the tensors aside."""

    def __init__(
        self,
        start: _Start,
        limit: float = math.inf,
        elements: float = math.inf,
        *,
        for_mark: bool = False,
        first_at: str = "",
    ) -> None:
        """With an attribute's name as `first_at`, the reader adds the objects that it meets to `start`."""
        self._start, self._left, self._for_mark, self._first_at = start, limit, for_mark, first_at
        self._elements_left, self._depth, self._objects = elements, 0, 0
        self.tensors: list[Tensor] = []

    def read(self, value: Any) -> Any:
        if isinstance(value, _SCALARS):
            return value
        if type(value) in _SEQUENCES:
            items = self._read_items(value)
            return collections.deque(items, value.maxlen) if hasattr(value, "maxlen") else type(value)(items)
        if type(value) in _MAPPINGS:
            return self._read_mapping(value)
        return self._read_object(value)

    def _read_mapping(self, mapping: Any) -> Any:
        if len(mapping) > self._left:
            raise _CannotHold
        result = mapping.copy()  # Another thread may add to it.
        if getattr(result, "default_factory", None) not in _FACTORIES:
            result.default_factory = None  # A lambda cannot be pickled. The new worker's own dict has it.
        if not all(isinstance(key, (*_SCALARS, tuple)) for key in result):
            raise _CannotHold
        for key, item in zip(list(result), self._read_items(result.values()), strict=True):
            result[key] = item
        return result

    def _read_items(self, items: Collection[Any]) -> list[Any]:
        self._spend(len(items))
        items = list(items)  # Another thread may add to them.
        if all(issubclass(kind, _SCALARS) for kind in set(map(type, items))):
            return items
        self._depth += 1
        if self._depth > flat_values.MAX_DEPTH:
            raise _CannotHold
        result = [self.read(item) for item in items]
        self._depth -= 1
        return result

    def _read_object(self, value: Any) -> Any:
        self._spend(0)
        if self._first_at:
            self._objects += 1
            self._start.objects[self._first_at, self._objects] = value
            self._start.places.setdefault(id(value), (self._first_at, self._objects))
        place = self._start.places.get(id(value))
        if type(value) is numpy.ndarray and not value.dtype.hasobject:
            self._spend(value.size // _COST_OF_AN_OBJECT)
            array = (value.shape, value.tobytes()) if self._for_mark else value
            return _InPlace(place, array) if place else array
        if isinstance(value, Tensor) and id(value) not in self._start.committed:
            if not place:
                self._elements_left -= value.numel()
                if self._elements_left < 0:
                    raise _CannotHold
                return self._read_tensor(value)
            has_gradient = self._for_mark and value.is_leaf and value.grad is not None
            return _InPlace(place, has_gradient or self._read_with_gradient(value))
        if not place:
            raise _CannotHold
        state: Any = None
        if id(value) in self._start.committed:
            pass
        elif isinstance(value, nn.Module):
            state = self._read_module(value)
        elif isinstance(value, _WITH_STATE) and type(value).__name__ != "ZeroRedundancyOptimizer":
            reader = _Reader(self._start._replace(places={}), for_mark=self._for_mark)
            state = reader.read(value.state_dict())
        elif isinstance(value, torch.Generator):
            state = random_states.as_bytes(value.get_state())
        elif random_states.is_generator(value) and not isinstance(value, random.SystemRandom):
            state = pickle.dumps(value) if self._for_mark else value
        return _InPlace(place, state)

    def _read_module(self, module: nn.Module) -> Any:
        if flat_parameters.is_wrapped(module):
            return None
        tensors = _tensors_of(module, self._start.committed)
        shards = [each for each in tensors.values() if _is_shard(each)]
        if shards := self._start.shards.setdefault(id(module), shards):
            if not self._for_mark:
                raise _CannotHold
            self.tensors += [
                deepspeed.partition(each) if deepspeed.is_partitioned(each) else each.to_local()  # type: ignore[attr-defined]
                for each in shards
            ]
            return None
        # Those of another class are quantized, and so are frozen.
        return {name: self._read_with_gradient(each) for name, each in tensors.items() if _is_plain(each)}

    def _read_with_gradient(self, tensor: Tensor) -> tuple[Any, Any]:
        """Trainer clears only the model's gradients, so another may be used after the commit."""
        gradient = tensor.grad if tensor.is_leaf and not self._for_mark else None
        return self._read_tensor(tensor), None if gradient is None else self._read_tensor(gradient)

    def _read_tensor(self, tensor: Tensor) -> Any:
        if not _is_plain(tensor):
            raise _CannotHold
        if not self._for_mark:
            return tensor.detach()
        self.tensors.append(tensor)
        return tensor.shape, torch_state.changes_of(tensor)

    def _spend(self, items: int) -> None:
        self._left -= _COST_OF_AN_OBJECT + items
        if self._left < 0:
            raise _CannotHold


@torch.no_grad()
def _restored(original: Any, saved: Any, objects: dict[Place, Any]) -> Any:
    """Returns a value that shares nothing with the saved one, in the original's objects where it can."""
    if isinstance(saved, _InPlace):
        target = objects.get(saved.place, original)
        return target if saved.state is None else _load(target, saved.state)
    if type(saved) in _MAPPINGS:
        result = original if type(original) in _MAPPINGS else copy.copy(saved)
        earlier = dict(original) if result is original else {}
        if type(saved) is collections.defaultdict and not getattr(result, "default_factory", None):
            raise TypeError("training has made a defaultdict whose factory a new worker lacks")
        if factory := getattr(result, "default_factory", None):
            earlier |= {key: factory() for key in saved.keys() - earlier.keys()}
        items = {key: _restored(earlier.get(key), item, objects) for key, item in saved.items()}
        result.clear()
        for key, item in items.items():  # A Counter's `update` would add.
            result[key] = item
        return result
    if type(saved) in _SEQUENCES:
        olds = dict(enumerate(original)) if type(original) is type(saved) else {}
        news = [_restored(olds.get(index), item, objects) for index, item in enumerate(saved)]
        is_alike = getattr(original, "maxlen", None) == getattr(saved, "maxlen", None)
        if type(original) is type(saved) is not tuple and is_alike:
            original.clear()
            (original.update if type(original) is set else original.extend)(news)
            return original
        return collections.deque(news, saved.maxlen) if hasattr(saved, "maxlen") else type(saved)(news)
    return saved.clone() if isinstance(saved, Tensor) else copy.copy(saved)


def _load(target: Any, state: Any) -> Any:
    if isinstance(state, tuple):
        tensor, gradient = state
        if not isinstance(target, Tensor):
            return tensor.clone()
        if _kind(target) != _kind(tensor):  # Training has converted it, as a module's `to` does.
            target.data = torch.empty_like(tensor)
        target.copy_(tensor).grad = None if gradient is None else gradient.to(target.device, copy=True)
    elif isinstance(state, numpy.ndarray):
        if numpy.shape(target) != state.shape:
            return state.copy()
        if target.flags.writeable:
            target[...] = state  # A sampler, say, may hold it too.
    elif isinstance(target, nn.Module):
        for name, tensor in state.items():
            path, _, leaf = name.rpartition(".")
            owner = target.get_submodule(path)
            setattr(owner, leaf, _load(getattr(owner, leaf), tensor))
    elif isinstance(target, _WITH_STATE):
        target.load_state_dict(copy.deepcopy(state))
    elif isinstance(target, torch.Generator):
        target.set_state(random_states.as_tensor(state))
    else:
        random_states.copy_state(target, state)
    return target


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device.type


def _tensors_of(root: nn.Module, committed: set[int]) -> dict[str, Tensor]:
    """Returns what a module's `state_dict` would, less the model, which a loss may hold."""
    left_out = {id(buffer) for _, buffer in torch_state.non_persistent_buffers(root)}
    return {
        f"{path}.{name}".removeprefix("."): tensor
        for path, module in root.named_modules()
        if id(module) not in committed
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if id(tensor) not in committed and id(tensor) not in left_out
    }


def _sample(tensors: list[Tensor]) -> list[object]:
    """Returns a few elements of a few tensors, as torch does not count a change that goes through `data`."""
    chosen = random.Random(0).sample(tensors, min(len(tensors), _SAMPLED_TENSORS))
    flats = (each.detach().reshape(-1) for each in chosen)
    return [repr(flat[:: len(flat) // _SAMPLED_ELEMENTS + 1].tolist()) for flat in flats]  # NaN is unequal.


def _identity(value: Any) -> tuple[str, int, int]:
    return "identity", id(value), len(value) if type(value) in _CONTAINERS else 0


def _is_shard(tensor: Tensor) -> bool:
    return flat_values.is_sharded(tensor) or deepspeed.is_partitioned(tensor)


def _is_plain(tensor: Tensor) -> bool:
    if not flat_values.is_set_aside(tensor) or _is_shard(tensor) or tensor.is_meta:
        return False
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())  # FSDP frees what it has gathered.


def _is_scripts_own(value: object) -> bool:
    """Tells whether a value is a plain object of a class that no library has defined."""
    if type(value) is types.SimpleNamespace:
        return True
    module = type(value).__module__
    if module.partition(".")[0] in _LIBRARIES or not hasattr(value, "__dict__"):
        return False
    is_installed = "-packages/" in str(getattr(sys.modules.get(module), "__file__", ""))
    return not (is_installed or isinstance(value, (type, nn.Module, Dataset, *_WITH_STATE, *_SCALARS)))
