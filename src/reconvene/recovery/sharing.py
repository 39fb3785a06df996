"""The ways in which a value of a State can relate to its namesakes on the other ranks."""

import enum
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import data

from reconvene._compat import deepspeed
from reconvene._compat.torch import dtensor, fsdp1
from reconvene._compat.torch import state as torch_state
from reconvene.constants import SHARED as SHARED
from reconvene.recovery import flat_values, random_states, stateful
from reconvene.recovery.data.loader import ElasticLoader
from reconvene.recovery.errors import FatalRecoveryError
from reconvene.recovery.frozen_base import FrozenBase
from reconvene.recovery.sharding import flat_parameters, zero

Key = tuple[str, str]  # A value's part, and its name.

_COMMON = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler, ElasticLoader, FrozenBase)
_PER_RANK = (data.DataLoader, data.Sampler, data.IterableDataset)
_PER_RANK_PACKAGES = ("torchdata.", "datasets.")
_WITHOUT_DTENSORS = (int, float, str, bytes, type(None), random_states.RankLocal, *_COMMON, *_PER_RANK)


class Sharing(enum.StrEnum):
    """What a value's type says about it. Whether the ranks' values really are equal is always checked."""

    REPLICATED = enum.auto()
    """Unsharded modules, parameters and optimizers. They start as rank 0's, and a node keeps them once."""
    COMMON = enum.auto()
    """Plain values, schedulers, scalers and `ElasticLoader`. They start as rank 0's."""
    OWN = enum.auto()
    """Any other object with a `state_dict`. It starts as each rank has made it."""
    RANDOM = enum.auto()
    """Random generators and `RankLocal` values. They start as each rank's own, and may differ at any size."""
    PER_RANK = enum.auto()
    """torch's loaders, samplers and streams. Even if equal, their state fits only one world size."""
    SHARDED = enum.auto()
    """Each rank has a share, and the shares can be merged and divided anew."""

    @property
    def starts_as_rank_0s(self) -> bool:
        """Tells whether all ranks take rank 0's at the first entry."""
        return self in (Sharing.REPLICATED, Sharing.COMMON)


def of_type(value: object, is_stateful: bool) -> Sharing:
    """Returns how a value is shared, unless it turns out to hold DTensors."""
    if random_states.is_generator(value):
        return Sharing.RANDOM
    if not is_stateful:
        return Sharing.PER_RANK if isinstance(value, _PER_RANK) else Sharing.COMMON
    kinds = set(map(_of_object, stateful.objects(value)))
    if kinds == {Sharing.RANDOM}:
        return Sharing.RANDOM
    if Sharing.RANDOM in kinds:  # What is listed with a generator may not differ as freely.
        kinds.add(Sharing.OWN)
    order = (Sharing.SHARDED, Sharing.PER_RANK, Sharing.OWN, Sharing.REPLICATED)
    return next((kind for kind in order if kind in kinds), Sharing.COMMON)


def _of_object(value: object) -> Sharing:
    if deepspeed.is_engine(value):
        return Sharing.SHARDED if deepspeed.is_zero(value) else Sharing.REPLICATED
    if isinstance(value, nn.Module):
        has_shards = flat_parameters.is_wrapped(value) or deepspeed.has_partitions(value)
        return Sharing.SHARDED if has_shards else Sharing.REPLICATED
    if isinstance(value, Optimizer):
        parameters = zero.parameters(value)
        has_shards = any(flat_values.is_sharded(each) or fsdp1.is_flattened(each) for each in parameters)
        return Sharing.SHARDED if has_shards or zero.is_zero(value) else Sharing.REPLICATED
    if isinstance(value, Tensor):
        return Sharing.REPLICATED
    if isinstance(value, random_states.RankLocal):
        return Sharing.RANDOM if value.fits_any_size else Sharing.PER_RANK
    if isinstance(value, _COMMON):
        return Sharing.COMMON
    if isinstance(value, _PER_RANK) or type(value).__module__.startswith(_PER_RANK_PACKAGES):
        return Sharing.PER_RANK
    return Sharing.RANDOM if random_states.is_generator(value) else Sharing.OWN


def may_hold_dtensors(value: object) -> bool:
    """Tells whether a value has to be flattened to know if it is sharded."""
    return bool(dtensor.types()) and not (
        isinstance(value, _WITHOUT_DTENSORS) or random_states.is_generator(value)
    )


def holds_groups(values: Mapping[str, object]) -> bool:
    """Tells whether one of these stateful values is bound to process groups, though it is not sharded."""
    return any(
        (isinstance(each, ElasticLoader) and each.mesh is not None)
        or (isinstance(each, Optimizer) and zero.owner(each) is not None)
        or (isinstance(each, nn.Module) and bool(stateful.ddp_paths(each)))
        or deepspeed.is_engine(each)
        for each in stateful.objects(values)
    )


def structure(value: object, values: Mapping[str, object]) -> str:
    """Returns a digest of what a state must fit to be loaded into one of these stateful values."""
    places: dict[int, object] = {}
    for name in sorted(values):
        for index, module in enumerate(stateful.objects(values[name], nn.Module)):
            for key, parameter in module.named_parameters():
                places.setdefault(id(parameter), (name, index, key))
    return hashlib.sha256(repr(_describe(value, places, values)).encode()).hexdigest()


def _describe(value: Any, places: Mapping[int, object], values: Mapping[str, object]) -> object:
    if isinstance(value, dict):
        return sorted((repr(key), _describe(item, places, values)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_describe(item, places, values) for item in value]
    if isinstance(value, nn.Module):
        return sorted((key, _shape(item)) for key, item in stateful.read(value, values).items())
    if isinstance(value, Optimizer):
        if owner := zero.owner(value):
            places = {id(each): index for index, each in enumerate(zero.parameters(owner))} | dict(places)
        groups = (group["params"] for group in value.param_groups)
        return [[(places.get(id(each)), _shape(each)) for each in group] for group in groups]
    return _shape(value)


def _shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def check_loaders(values: Mapping[str, object]) -> None:
    """Raises RecoveryError if a loader would give different samples to ranks that compute one result."""
    splits = {name: list(_split_dimensions(value)) for name, value in values.items()}
    # A copy of FSDP2's parameters, such as their average, is split in the same way but managed by no one.
    of_fsdp2 = {each for found in splits.values() for each, is_of_fsdp2 in found if is_of_fsdp2}
    for name, value in values.items():
        for loader, other in itertools.product(stateful.objects(value, ElasticLoader), values):
            parallel = {each for each, _ in splits[other] if len(each.ranks) > 1} - of_fsdp2
            if parallel and (loader.mesh is None or parallel.intersection(_dimensions(loader.mesh))):
                raise FatalRecoveryError(
                    f"state.{other} uses tensor parallelism, whose ranks need the same samples, but "
                    f"state.{name} gives them different ones; make the ElasticLoader with mesh= and only the "
                    'data-parallel part, such as mesh["dp"], which may have size 1. If those ranks are meant '
                    "to differ, as for experts, give it a mesh in which their dimension has another name"
                )


class _Dimension(NamedTuple):
    """One dimension of a mesh, with the ranks that differ from this one only there."""

    name: str | None
    ranks: tuple[int, ...]


def _dimensions(mesh: Any) -> list[_Dimension]:
    place, names = mesh.get_coordinate(), mesh.mesh_dim_names or [None] * mesh.ndim
    if place is None:
        return []
    lines = (mesh.mesh[(*place[:at], slice(None), *place[at + 1 :])] for at in range(mesh.ndim))
    return [_Dimension(name, tuple(line.tolist())) for name, line in zip(names, lines, strict=True)]


def _split_dimensions(value: object) -> Iterator[tuple[_Dimension, bool]]:
    """Yields each dimension of a mesh over which a parameter is split, and whether FSDP2 has done that."""
    modules = [module for root in stateful.objects(value, nn.Module) for module in root.modules()]
    managed = filter(torch_state.is_managed_by_fsdp2, modules)
    of_fsdp2 = {id(parameter) for module in managed for parameter in module.parameters(recurse=False)}
    parameters: Iterator[Any] = (each for module in modules for each in module.parameters(recurse=False))
    layouts = {
        (each.device_mesh, each.placements, id(each) in of_fsdp2)
        for each in filter(flat_values.is_sharded, parameters)
    }
    for mesh, placements, is_of_fsdp2 in layouts:
        placed = zip(placements, _dimensions(mesh), strict=True)
        split = [each for placement, each in placed if dtensor.sharded_dimension(placement) is not None]
        yield from ((each, is_of_fsdp2 and not at) for at, each in enumerate(split))  # FSDP2's comes first.
