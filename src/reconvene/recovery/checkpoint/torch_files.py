"""Runs torch.distributed.checkpoint on a `Storage`.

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
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan

from reconvene._compat.torch import releases
from reconvene.recovery.checkpoint.manifest import METADATA
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import Digest, Download, Upload

save_with_torch = releases.checkpoint_saver()


class _Files:
    """The methods of torch's `FileSystemBase` that its writer and reader call, for one directory."""

    def __init__(self, storage: Storage, directory: str, digests: Mapping[str, Digest]) -> None:
        self._storage = storage
        self._directory = directory
        self._metadata = io.BytesIO()
        self._downloads: dict[str, Download] = {}
        self.digests = dict(digests)

    @contextlib.contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[io.IOBase]:
        path = f"{self._directory}/{name}"
        if mode == "rb":
            if name not in self._downloads:  # Only the last file keeps its cached blocks.
                self._downloads = {name: Download(self._storage, path, self.digests[name].size)}
            with _true_cause(download := self._downloads[name]):
                download.seek(0)
                yield download
        elif name.startswith(METADATA):
            yield self._metadata
        else:
            upload = Upload(self._storage, path)
            try:
                with _true_cause(upload):
                    yield upload
                self.digests[name] = upload.finish()
            except BaseException:
                upload.abandon()
                raise

    def rename(self, _: str, name: str) -> None:
        """Writes the metadata, which torch believes to have written under another name."""
        data = releases.portable_metadata(self._metadata.getvalue())
        self._storage.write(f"{self._directory}/{name}", data, exclusive=True)
        self.digests[name] = Digest(len(data), zlib.crc32(data))

    def concat_path(self, _: object, name: str) -> str:
        return name

    def mkdir(self, _: object) -> None:
        """Does nothing, as the directory has been claimed."""

    def exists(self, _: str) -> bool:
        return False


@contextlib.contextmanager
def _true_cause(stream: Upload | Download) -> Iterator[None]:
    """Raises the storage's error in the place of what torch has made of it."""
    try:
        yield
    except Exception as error:
        raise stream.error or error from None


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
    storage: Storage, directory: str, tensors: dict[str, Tensor], group: dist.ProcessGroup | None
) -> dict[str, Digest]:
    """Saves every rank's tensors, and returns the files that this rank wrote. It fails on all or on none."""
    files: Any = _Files(storage, directory, {})
    writer = _Writer(os.curdir, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files
    # `catch_warnings` is not safe beside the training thread.
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint")
    if group is None:
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        save_with_torch(
            tensors, storage_writer=writer, planner=planner, process_group=group, no_dist=not group
        )
    except CheckpointException as failure:
        rank, (error, _) = min(failure.failures.items())
        if isinstance(error, OSError):
            raise error from None
        raise OSError(errno.EIO, f"torch has raised {error!r} on rank {rank}") from None
    return dict(files.digests)


class Reader:
    """Reads the tensors of one checkpoint, without any collective."""

    def __init__(self, storage: Storage, directory: str, digests: Mapping[str, Digest]) -> None:
        files: Any = _Files(storage, directory, digests)
        self._reader = FileSystemReader(os.curdir)
        self._reader.fs = files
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
