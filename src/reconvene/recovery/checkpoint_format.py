"""How records are laid out in a torch.distributed.checkpoint.

A tensor's key is its path, such as `model.head.weight`, so other tools can read it. Each part has one more
key, `<part>_outline`: a pickle of each value's skeleton, and of the key and device of each of its tensors.
"""

import pickle
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load as load_checkpoint
from torch.distributed.checkpoint.state_dict_saver import save as save_checkpoint

from reconvene.recovery import records
from reconvene.recovery.parts import STATEFUL, Part
from reconvene.recovery.records import Record

OUTLINE = "_outline"
MAX_DEPTH = 8


class _Index(NamedTuple):
    number: int


def save(
    path: Path, staged: Mapping[tuple[str, str], Record], parts: Collection[str], group: dist.ProcessGroup
) -> None:
    """This rank writes its shards, and all else of these parts."""
    flat: dict[str, Tensor] = {}
    outlines: dict[str, dict[str, tuple[bytes, list[tuple[str, str]]]]] = {part: {} for part in parts}
    for (part, name), record in staged.items():
        keys = _keys(part, name, record)
        flat |= {
            k: t for k, t in zip(keys, record.tensors, strict=True) if part in parts or records.is_sharded(t)
        }
        if part in parts:
            outlines[part][name] = (
                record.skeleton,
                list(zip(keys, (device.type for *_, device in record.forms), strict=True)),
            )
    for part, outline in outlines.items():
        flat[part + OUTLINE] = torch.frombuffer(bytearray(pickle.dumps(outline)), dtype=torch.uint8)
    try:
        writer, planner = (
            FileSystemWriter(path, per_thread_copy_ahead=0),
            DefaultSavePlanner(flatten_state_dict=False),
        )
        save_checkpoint(flat, storage_writer=writer, planner=planner, process_group=group)
    except CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        raise OSError(f"on rank {rank}: {error.__context__ or error}") from None


def load(path: Path, part_name: str, part: Part) -> None:
    """What the script has gained since keeps its first value, and objects that it has lost are skipped."""
    stored = FileSystemReader(path).read_metadata().state_dict_metadata

    def empty(key: str, like: Tensor | None = None) -> Tensor:
        entry = stored[key]
        assert isinstance(entry, TensorStorageMetadata)
        if like is not None and like.shape == entry.size:
            return torch.empty_like(like, dtype=entry.properties.dtype, requires_grad=False)
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")

    key = part_name + OUTLINE
    outline = pickle.loads(_read_bytes(path, key, empty(key).numel()))
    live = part.take_apart()
    shards = dict(_shardings(part_name, part, live))
    wanted = {name: outline[name] for name in outline if name in live or not _was_stateful(outline[name][0])}
    keys = [key for _, places in wanted.values() for key, _ in places]
    tensors = _read(
        path, {key: empty(key, shards.get(key, shards.get(key.rpartition(".")[0]))) for key in keys}
    )

    def placed(key: str, device: str) -> Tensor:
        usable = device == "cpu" or torch.get_device_module(device).is_available()
        return tensors[key].to(device) if usable and not records.is_sharded(tensors[key]) else tensors[key]

    saved = {
        name: Record(skeleton, [placed(*place) for place in places])
        for name, (skeleton, places) in wanted.items()
    }
    part.restore(saved, from_disk=True)


def _was_stateful(skeleton: bytes) -> bool:
    return bool(records.put_together(skeleton, _Index)[0] == STATEFUL)


def _read_bytes(path: Path, key: str, size: int) -> bytearray:
    data = bytearray(size)
    _read(path, {key: torch.frombuffer(data, dtype=torch.uint8)})
    return data


def _read(path: Path, targets: dict[str, Tensor]) -> dict[str, Tensor]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        load_checkpoint(targets, storage_reader=FileSystemReader(path), planner=planner, no_dist=True)
    return targets


def _shardings(part_name: str, part: Part, live: Mapping[str, Record]) -> Iterator[tuple[str, Tensor]]:
    """A model for each tensor that is sharded here. For a new optimizer's, that is their parameter."""
    for name, record in live.items():
        for key, tensor in zip(_keys(part_name, name, record), record.tensors, strict=True):
            if records.is_sharded(tensor):
                yield key, tensor
        for path, optimizer in _leaves(part.values[name], torch.optim.Optimizer):
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            for index, parameter in enumerate(parameters):
                if records.is_sharded(parameter):
                    yield _key(part_name, (name, *path, "state", index)), parameter


def _keys(part: str, name: str, record: Record) -> list[str]:
    _, content, _ = records.put_together(record.skeleton, _Index)
    paths = {index.number: path for path, index in _leaves(content, _Index)}
    keys: dict[str, None] = {}
    for number in range(len(record.tensors)):
        key = _key(part, (name, *paths.get(number, [f"#{number}"])))
        keys[f"{key}#{number}" if key in keys else key] = None
    return list(keys)


def _key(part: str, path: tuple[object, ...]) -> str:
    return part + ".".join(map(str, path))


def _leaves(
    value: object, kind: type, path: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[object, ...], Any]]:
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, dict | list | tuple) and len(path) < MAX_DEPTH:
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, kind, (*path, step))
