"""Flattens one value of a State at each commit, and skips most of the work while its structure stays.

A module or an optimizer is described by the objects that its `state_dict` is made from. Comparing those with
the last commit's runs in C, and takes a small part of the time that `state_dict` and pickling do.
"""

import operator
import pickle
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reconvene._compat import deepspeed
from reconvene._compat.torch import dtensor, fsdp1
from reconvene._compat.torch import state as torch_state
from reconvene.recovery import flat_values, stateful
from reconvene.recovery.data.loader import ElasticLoader
from reconvene.recovery.flat_values import FlatValue, Met
from reconvene.recovery.pickles import verifier
from reconvene.recovery.pickles.allowlist import Allowlist
from reconvene.recovery.random_states import GlobalGenerator
from reconvene.recovery.sharding import engines, flat_parameters, zero
from reconvene.recovery.sharding.layouts import Blocks

# This protocol has no frames and numbers its memo itself, so one pickle can be set into another.
_SPLICING_PROTOCOL = 3
# It stands in an optimizer's pickle where the `param_groups` go, which are pickled anew at each commit.
_PLACEHOLDER = 0x5F0C_93D1_77AE_2B48_C6E5_1D09_B3F2_8A64
_IMMUTABLE = (int, float, bool, str, type(None))

_chained = chain.from_iterable
_training = operator.attrgetter("training")
_requires_grad = operator.attrgetter("requires_grad")
_params = operator.itemgetter("params")

Fingerprint = tuple[list[Any], list[Any]]
"""What must be equal, and what must be the very same objects, as `==` would compare a tensor's elements."""


class Flattener:
    """Flattens one named value again and again. Equal `tensors`, `shards` and `buffers` stay one object."""

    def __init__(self) -> None:
        self._last = FlatValue(b"", [])
        self._cache: _ModuleCache | _OptimizerCache | _EngineCache | _GeneratorCache | None = None
        self._met: Met = set()  # It is that of the last result.
        self._verified: Met = set()

    def verify(self, flat: FlatValue, allowlist: Allowlist) -> None:
        """Raises as a resume from the last result would. It looks only if that has a new kind of object."""
        if not self._met <= self._verified:
            verifier.verify(flat.treespec, allowlist)
            self._verified |= self._met

    def plain(self, kind: str, value: object) -> FlatValue:
        """Flattens a value that is pickled whole, as it has no state to load into it."""
        self._met = set()
        return self._keep(flat_values.flatten((kind, value, []), met=self._met))

    def stateful(self, kind: str, value: Any, part: Mapping[str, object]) -> FlatValue:
        """Flattens the state of one of a part's stateful values."""
        if self._cache and (flat := self._cache.get()):
            return flat
        self._cache = None
        if isinstance(value, GlobalGenerator):
            self._cache = _GeneratorCache(kind, value)
            return self._cache.get()
        if isinstance(value, LRScheduler | ElasticLoader):  # They have no modes, buffers or shards.
            return self.plain(kind, value.state_dict())
        state = stateful.read(value, part)
        self._met = set()
        if isinstance(value, Optimizer) and _OptimizerCache.fits(value, state):
            flat = flat_values.flatten(
                (kind, {**state, "param_groups": _PLACEHOLDER}, []), _SPLICING_PROTOCOL, self._met
            )
            self._cache = _OptimizerCache(value, state, self._keep(flat, exactly=True), self._met)
        elif deepspeed.is_engine(value) and _EngineCache.fits(state):
            flat = flat_values.flatten(
                (kind, {**state, engines.PROGRESS: _PLACEHOLDER}, []), _SPLICING_PROTOCOL, self._met
            )
            self._cache = _EngineCache(value, self._keep(flat, exactly=True), self._met)
        else:
            flat = flat_values.flatten((kind, state, stateful.modes(value)), met=self._met)
            flat = flat._replace(buffers=stateful.buffer_numbers(value, flat))
            if not (isinstance(value, nn.Module) and _ModuleCache.fits(value, state)):
                return self._keep(flat)
            self._cache = _ModuleCache(value, self._keep(flat, exactly=True))
        flat = self._cache.get()
        assert flat
        return flat

    def _keep(self, flat: FlatValue, *, exactly: bool = False) -> FlatValue:
        """Notes a result. Unless `exactly`, a new view of the same memory counts as the same tensor."""
        last = self._last
        if not (flat.tensors or last.tensors):
            return FlatValue(flat.treespec, last.tensors)
        if _are_same(flat.tensors, last.tensors) or (not exactly and _are_views(flat.tensors, last.tensors)):
            shards = last.shards if flat.shards == last.shards else flat.shards
            buffers = last.buffers if flat.buffers == last.buffers else flat.buffers
            flat = FlatValue(flat.treespec, last.tensors, (), shards, buffers)
        self._last = flat
        return flat


class _ModuleCache:
    """A flattened module, for as long as that has the same modules, tensors, hooks and modes."""

    @staticmethod
    def fits(root: nn.Module, state: Mapping[str, object]) -> bool:
        """Tells whether the fingerprint covers all that is in this module's treespec."""
        return (
            torch_state.has_default_state_dict(root)
            and all(map(torch_state.has_plain_tables, root.modules()))
            and all(flat_values.is_set_aside(each) or type(each) is Blocks for each in state.values())
            and not flat_parameters.is_wrapped(root)
        )

    def __init__(self, root: nn.Module, flat: FlatValue) -> None:
        self._flat = flat
        self._modules = list(root.modules())
        self._classes = list(set(map(type, self._modules)))
        self._parameters = list(root.parameters())
        self._tensors = [*self._parameters, *root.buffers()]
        self._dtensors = list(filter(flat_values.is_sharded, self._tensors))
        self._partitioned = list(filter(deepspeed.is_partitioned, self._parameters))
        equal, same = self._fingerprint()
        self._expected = [list(map(set, equal[0])), *equal[1:]], same

    def get(self) -> FlatValue | None:
        """Returns the flattened module, or None if that has changed."""
        return self._flat if _matches(self._fingerprint(), self._expected) else None

    def _fingerprint(self) -> Fingerprint:
        attributes = list(map(vars, self._modules))
        tables = list(filter(None, _chained(map(torch_state.module_tables, attributes))))
        equal = [
            list(map(torch_state.non_persistent_names, attributes)),
            list(_chained(tables)),
            list(map(_training, self._modules)),
            list(map(_requires_grad, self._parameters)),
            list(map(type, chain(self._modules, self._tensors))),
            list(map(torch_state.saving_methods, self._classes)),
            any(map(operator.contains, attributes, repeat("state_dict"))),
            list(map(Tensor.data_ptr, map(deepspeed.partition, self._partitioned))),
        ]
        return equal, [*tables, *_chained(map(dict.values, tables)), *_shards_and_specs(self._dtensors)]


class _OptimizerCache:
    """A flattened optimizer, for as long as that has the same tensors. Its settings are pickled each time."""

    @staticmethod
    def fits(optimizer: Optimizer, state: Any) -> bool:
        """Tells whether the fingerprint and the settings cover all that is in this optimizer's treespec."""
        if not torch_state.has_default_optimizer_state(optimizer) or zero.owner(optimizer):
            return False
        entries = state["state"].values()
        return (
            all(type(entry) is dict for entry in entries)
            and all(map(_is_constant, _chained(map(dict.values, entries))))
            and not any(map(fsdp1.is_flattened, zero.parameters(optimizer)))
            and flat_values.pickle_without_tensors(state["param_groups"], _SPLICING_PROTOCOL) is not None
        )

    def __init__(self, optimizer: Optimizer, state: Any, flat: FlatValue, met: Met) -> None:
        self._met, self._met_in_state = met, frozenset(met)
        self._optimizer = optimizer
        self._flat = flat
        self._numbers = list(map(_params, state["param_groups"]))
        self._before, self._after = flat.treespec.split(_body(pickle.dumps(_PLACEHOLDER, _SPLICING_PROTOCOL)))
        values = _chained(map(dict.values, state["state"].values()))
        self._dtensors = list(filter(flat_values.is_sharded, values))
        self._expected = self._fingerprint()

    def get(self) -> FlatValue | None:
        """Returns the flattened optimizer with its present settings, or None if more has changed."""
        optimizer = self._optimizer
        if not (
            torch_state.has_default_optimizer_state(optimizer)
            and {dict}.issuperset(map(type, optimizer.state.values()))
            and _matches(self._fingerprint(), self._expected)
        ):
            return None
        groups = zip(optimizer.param_groups, self._numbers, strict=True)
        settings = [{**group, "params": numbers} for group, numbers in groups]
        self._met &= self._met_in_state
        if not (pickled := flat_values.pickle_without_tensors(settings, _SPLICING_PROTOCOL, self._met)):
            return None
        return FlatValue(self._before + _body(pickled) + self._after, *self._flat[1:])

    def _fingerprint(self) -> Fingerprint:
        state, groups = self._optimizer.state, list(map(_params, self._optimizer.param_groups))
        entries = list(state.values())
        equal = [list(map(len, chain(groups, entries))), list(_chained(entries))]
        return equal, [
            *_chained(groups),
            *state,
            *_chained(map(dict.values, entries)),
            *_shards_and_specs(self._dtensors),
        ]


class _EngineCache:
    """A flattened DeepSpeedEngine, for as long as it has the same tensors. The rest is pickled each time."""

    @staticmethod
    def fits(state: Any) -> bool:
        """Tells whether the part of an engine's state that is pickled each time has no tensors."""
        return flat_values.pickle_without_tensors(state[engines.PROGRESS], _SPLICING_PROTOCOL) is not None

    def __init__(self, engine: Any, flat: FlatValue, met: Met) -> None:
        self._met, self._met_in_state = met, frozenset(met)
        self._engine = engine
        self._flat = flat
        self._before, self._after = flat.treespec.split(_body(pickle.dumps(_PLACEHOLDER, _SPLICING_PROTOCOL)))
        self._expected = engines.fingerprint(engine)

    def get(self) -> FlatValue | None:
        """Returns the flattened engine with its present counters, or None if more has changed."""
        if not _matches(engines.fingerprint(self._engine), self._expected):
            return None
        self._met &= self._met_in_state
        progress = engines.read_progress(self._engine)
        if not (pickled := flat_values.pickle_without_tensors(progress, _SPLICING_PROTOCOL, self._met)):
            return None
        return FlatValue(self._before + _body(pickled) + self._after, *self._flat[1:])


class _GeneratorCache:
    """A flattened global generator, which is read again only if it may have been used."""

    def __init__(self, kind: str, generator: Any) -> None:
        self._kind, self._generator = kind, generator
        self._mark = object()
        self._flat = FlatValue(b"", [])

    def get(self) -> FlatValue:
        """Returns the generator's present state."""
        if (mark := self._generator.mark()) != self._mark:
            treespec = pickle.dumps((self._kind, self._generator.state_dict(), []), pickle.HIGHEST_PROTOCOL)
            self._flat, self._mark = FlatValue(treespec, self._flat.tensors), mark
        return self._flat


def _is_constant(value: object) -> bool:
    """Tells whether a value has the same treespec for as long as it is the same object."""
    return type(value) in _IMMUTABLE or flat_values.is_set_aside(value)


def _body(pickled: bytes) -> bytes:
    """Returns a pickle without the opcodes that begin and end it."""
    return pickled[2:-1]


def _shards_and_specs(dtensors: list[Tensor]) -> Iterable[object]:
    return chain(map(dtensor.local_tensor, dtensors), map(dtensor.spec_of, dtensors))


def _matches(found: Fingerprint, expected: Fingerprint) -> bool:
    return found[0] == expected[0] and _are_same(found[1], expected[1])


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _are_views(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Tells whether each two tensors show the same memory in the same way."""

    def view(tensor: Tensor) -> object:
        signs = tensor.is_conj(), tensor.is_neg()
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, signs

    return len(first) == len(second) and all(map(operator.eq, map(view, first), map(view, second)))
