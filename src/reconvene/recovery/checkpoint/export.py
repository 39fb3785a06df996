"""Writes the weights in a checkpoint to one file that needs neither reconvene nor the training script."""

import io
import os
import pickle
import posixpath
import secrets
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from reconvene._compat.torch.checkpoint import COMPILED_PREFIX
from reconvene.console import say
from reconvene.errors import UsageError
from reconvene.recovery import flat_values
from reconvene.recovery.checkpoint import catalog, layout, location, ownership
from reconvene.recovery.checkpoint.catalog import Catalog, Checkpoint
from reconvene.recovery.checkpoint.lease import LeaseFiles, Owner
from reconvene.recovery.checkpoint.reading import StoredPart
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.flat_values import TensorNumber
from reconvene.recovery.partitions import STATEFUL
from reconvene.recovery.stateful import DDP_PATHS
from reconvene.text import short_list

TIMEOUT = 60.0


class StoredModule(NamedTuple):
    """A stored module's state_dict, with placeholders for tensors that are not read yet."""

    part: StoredPart
    value: str  # The name of the State's value that is the module, or holds it.
    state_dict: dict[str, Any]


class Exported(NamedTuple):
    """The name of the module that was exported, its checkpoint, and the number of its tensors."""

    name: str
    source: str
    tensors: int


def export(source: str, output: Path, *, name: str | None, as_safetensors: bool) -> Exported:
    """Exports a module from a checkpoint, or from a folder's latest. Raises UsageError if it cannot."""
    try:
        storage, checkpoints = _locate(source)
        modules: dict[str, StoredModule] = {}
        unmerged: set[str] = set()
        for checkpoint in checkpoints:
            for part in checkpoint.manifest.parts:
                stored = StoredPart(storage, checkpoint, part)
                modules = _modules(part, stored) | modules
                unmerged |= {
                    part + each for each in stored.outline.per_rank if each not in stored.outline.values
                }
        if wanted := sorted(unmerged & {name.partition(".")[0]} if name else () if modules else unmerged):
            raise ValueError(f"each rank has its own {short_list(wanted)}, and those make no whole")
        name = _choose(list(modules), name)
        weights = _weights(modules[name])
    except (OSError, ValueError, CheckpointError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot export {location.without_password(source)}: {reason}") from None
    _write(weights, output.absolute(), as_safetensors)
    return Exported(name, f"{storage}/{checkpoints[0].name}", len(weights))


def _locate(source: str) -> tuple[Storage, list[Checkpoint]]:
    """Returns the whole checkpoint that is meant, and then any that hold more parts of its commit."""
    storage = replace(Storage.open(location.resolve(source)), timeout=TIMEOUT, retries=True, on_trouble=say)
    if catalog.MANIFEST in storage.list().sizes:
        (url, name), found = posixpath.split(storage.url), Catalog()
        storage = replace(storage, url=url, root=posixpath.dirname(storage.root))
        catalog.add(found, storage, name)
        candidates = list(found.checkpoints)
    else:
        lease = LeaseFiles(storage, ownership.DIRECTORY, Owner("", "")).read()
        found = catalog.read(storage, lease.lease.tenure.discarded if lease and lease.lease else ())
        candidates = found.candidates()
    for checkpoint in candidates:
        if problem := catalog.damage(storage, checkpoint):
            found.damaged[checkpoint.name] = problem
            continue
        for name, problem in found.damaged.items():
            say(f"skipping {storage}/{name}, as it is damaged ({problem})")
        same = found.at(checkpoint.era, checkpoint.commit)
        more = [each for each in same if each.parts - checkpoint.parts and not catalog.damage(storage, each)]
        return storage, [checkpoint, *more]
    damaged = "; ".join(f"{name} is damaged ({problem})" for name, problem in found.damaged.items())
    raise ValueError(
        damaged or "there is no checkpoint there; give the same path or URL as to `checkpoint_to`"
    )


def _modules(part_name: str, part: StoredPart) -> dict[str, StoredModule]:
    """Finds a part's modules, also those in lists and dicts, by the names that `--name` takes."""
    found = {}
    for name, value in part.outline.values.items():
        kind, content, modes = _StructureUnpickler(io.BytesIO(value.treespec)).load()
        if kind == STATEFUL and modes:  # Only modules have a training mode.
            for path, state_dict in flat_values.leaves(content, OrderedDict):
                found[layout.key_of(part_name, (name, *path))] = StoredModule(part, name, state_dict)
    return found


def _choose(names: list[str], wanted: str | None) -> str:
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise ValueError("its state holds no module")
    problem = f"it has no module {wanted!r}" if wanted else "it has several modules"
    raise ValueError(f"{problem}; choose one with --name: {', '.join(sorted(names))}")


def _weights(module: StoredModule) -> dict[str, Tensor]:
    tensors = module.part.read([module.value])[module.value].tensors
    weights, ddp_paths = {}, getattr(module.state_dict, DDP_PATHS, [])
    if module.value in module.part.outline.differing:
        say(f"{module.value} differs by rank, and these are the first rank's weights")
    for key, value in module.state_dict.items():
        if isinstance(value, TensorNumber):
            weights[_without_wrappers(key, ddp_paths)] = tensors[value.number]
        else:
            say(f"leaving out {key}, which is not a plain tensor")
    return weights


def _without_wrappers(key: str, ddp_paths: list[str]) -> str:
    """Removes what DistributedDataParallel and `torch.compile` have added to a key."""
    for path in reversed(ddp_paths):
        prefix = f"{path}." if path else ""
        if key.startswith(wrapped := f"{prefix}module."):
            key = prefix + key.removeprefix(wrapped)
    return key.replace(COMPILED_PREFIX, "")


def _write(weights: dict[str, Tensor], output: Path, as_safetensors: bool) -> None:
    """Writes beside the output first, so that a failure leaves an earlier file as it was."""
    temporary = output.with_name(f".{output.name}.{secrets.token_hex(4)}")
    # A view would bring its whole pack along, and safetensors takes no tensor twice.
    seen: set[int] = set()
    for key, tensor in weights.items():
        if tensor.untyped_storage().nbytes() != tensor.nbytes or (as_safetensors and id(tensor) in seen):
            weights[key] = tensor.clone()
        seen.add(id(tensor))
    try:
        with open(temporary, "wb") as file:
            if not as_safetensors:
                torch.save(weights, file)
        if as_safetensors:
            mode = temporary.stat().st_mode
            safetensors.torch.save_file(weights, temporary, metadata={"format": "pt"})
            temporary.chmod(mode)  # It leaves the file readable by its owner alone.
        os.replace(temporary, output)
    except (OSError, RuntimeError, KeyError, safetensors.SafetensorError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UsageError(f"cannot write {output}: {getattr(cause, 'strerror', None) or cause}") from None
    finally:
        temporary.unlink(missing_ok=True)


class _Unknown(dict[Any, Any]):
    """Stands for an object of any class, and takes whatever a pickle gives it."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def _ignore(self, *_: object) -> "_Unknown":
        return _Unknown()

    __call__ = __setstate__ = append = extend = add = _ignore


class _StructureUnpickler(pickle.Unpickler):
    """Loads the structure of a treespec, without the script's classes and without calling any of its code."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Unknown

    def persistent_load(self, name: int | str) -> object:
        if isinstance(name, int):
            return TensorNumber(name)
        return TensorNumber if name == "tensor" else _Unknown
