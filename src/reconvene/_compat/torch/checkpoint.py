"""Runs torch.distributed.checkpoint on files of ours, through the internals of its writer and reader.

torch's own fsspec support renames a file, has no deadlines, and syncs every disk of the machine. So its
writer and reader get a file system of ours, and the files are those that they would write.
"""

import contextlib
import dataclasses
import errno
import io
import os
import secrets
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan

from reconvene._compat import require
from reconvene._compat.torch import releases

METADATA = ".metadata"
COMPILED_PREFIX = "_orig_mod."  # `torch.compile` puts this into the keys of what it wraps.

OpenFile = Callable[[str], contextlib.AbstractContextManager[io.IOBase]]
_save = releases.checkpoint_saver()

require(FileSystemWriter(os.curdir), "fs.create_stream", "single_file_per_rank", feature="checkpoints")
require(FileSystemReader(os.curdir), "fs.create_stream", "storage_data", feature="checkpoints")


class _FileSystem:
    """The methods of torch's `FileSystemBase` that its writer and reader call, for one claimed directory."""

    def __init__(self, open_file: OpenFile, write_whole: Callable[[str, bytes], None] | None = None) -> None:
        self._open_file = open_file
        self._write_whole = write_whole
        self._metadata = io.BytesIO()

    def create_stream(self, name: str, mode: str) -> contextlib.AbstractContextManager[io.IOBase]:
        if mode != "rb" and name.startswith(METADATA):
            return contextlib.nullcontext(self._metadata)
        return self._open_file(name)

    def rename(self, _: str, name: str) -> None:
        """Writes the metadata, which torch believes to have written under another name."""
        assert self._write_whole
        self._write_whole(name, releases.portable_metadata(self._metadata.getvalue()))

    def concat_path(self, _: object, name: str) -> str:
        return name

    def mkdir(self, _: object) -> None:
        pass

    def exists(self, _: str) -> bool:
        return False


class _Writer(FileSystemWriter):
    """Gives the files of each save their own names, so that an upload that arrives late replaces nothing."""

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        token = secrets.token_hex(4)
        return [
            dataclasses.replace(plan, storage_data=types.SimpleNamespace(prefix=f"__{rank}_{token}_"))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        self.single_file_per_rank = bool(plan.items)  # A rank with nothing to write then makes no empty file.
        return super().write_data(plan, planner)


def save(
    tensors: dict[str, Tensor],
    group: dist.ProcessGroup | None,
    create_file: OpenFile,
    write_whole: Callable[[str, bytes], None],
) -> None:
    """Saves every rank's tensors, and gives the metadata to `write_whole`. It fails on all ranks or none."""
    writer = _Writer(os.curdir, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = _FileSystem(create_file, write_whole)  # type: ignore[assignment]
    # `catch_warnings` is not safe beside the training thread.
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint")
    if group is None:
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        _save(tensors, storage_writer=writer, planner=planner, process_group=group, no_dist=not group)
    except CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        if isinstance(error, OSError):
            raise error from None
        raise OSError(errno.EIO, f"torch has raised {error!r} on rank {rank}") from None


class TensorReader:
    """Reads the tensors of one checkpoint, without any collective."""

    def __init__(self, open_file: OpenFile) -> None:
        self._reader = FileSystemReader(os.curdir)
        self._reader.fs = _FileSystem(open_file)  # type: ignore[assignment]
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, True)

    def describe(self, key: str) -> TensorStorageMetadata:
        """Returns the size and the type of a stored tensor."""
        entry = self._metadata.state_dict_metadata[key]
        assert isinstance(entry, TensorStorageMetadata)
        return entry

    def fill(self, targets: dict[str, Tensor]) -> None:
        """Reads into these tensors. One that is sharded gets only this rank's shard."""
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, self._metadata, True)
        plan = planner.create_local_plan()
        plan.items.sort(key=lambda item: self._reader.storage_data[item.storage_index].offset)
        self._reader.read_data(plan, planner).wait()
