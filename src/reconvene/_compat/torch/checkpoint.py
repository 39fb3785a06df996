"""Runs torch.distributed.checkpoint on files of ours, through the internals of its writer and reader.

torch's own fsspec support renames a file, has no deadlines, and syncs every disk of the machine. So its
writer and reader get a file system of ours, and the files are those that they would write.
"""

import contextlib
import io
import os
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import WriteResult

from reconvene._compat import require
from reconvene._compat.torch import releases

METADATA = ".metadata"
COMPILED_PREFIX = "_orig_mod."  # `torch.compile` puts this into the keys of what it wraps.

OpenFile = Callable[[str], contextlib.AbstractContextManager[io.IOBase]]
Sizes = tuple[int, ...]

require(FileSystemWriter(os.curdir), "fs.create_stream", "single_file_per_rank", feature="checkpoints")
require(FileSystemReader(os.curdir), "fs.create_stream", "storage_data", feature="checkpoints")


class Chunk(NamedTuple):
    """A block that has been written, and lies at these offsets in the tensor of this key."""

    key: str
    offsets: Sizes
    shape: Sizes
    dtype: torch.dtype
    place: Any  # torch's note of its file, and of its range there.


class ChunkRead(NamedTuple):
    """Asks for these slices of the chunk at these offsets, to be copied to the target."""

    key: str
    offsets: Sizes
    slices: tuple[slice, ...]
    target: Tensor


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


class _Planner(NamedTuple):
    """The methods of torch's planners that its writer and reader call. An item's `index` is its number."""

    tensors: Sequence[Tensor]

    def resolve_data(self, item: WriteItem) -> Tensor:
        return self.tensors[item.index.index or 0]

    def resolve_tensor(self, item: ReadItem) -> Tensor:
        return self.tensors[item.dest_index.index or 0]

    def commit_tensor(self, *_: object) -> None:
        pass


def write_chunks(blocks: Sequence[tuple[str, Sizes, Tensor]], prefix: str, create: OpenFile) -> list[Chunk]:
    """Writes tensors, each with a key and offsets, to one file with this prefix. It keeps their order."""
    if not blocks:
        return []
    writer: Any = FileSystemWriter(os.curdir, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = _FileSystem(create)
    items = []
    for number, (key, offsets, tensor) in enumerate(blocks):
        chunk = ChunkStorageMetadata(torch.Size(offsets), tensor.shape)
        data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
        items.append(WriteItem(MetadataIndex(key, offsets, number), WriteItemType.SHARD, tensor_data=data))
    # `catch_warnings` is not safe beside the training thread.
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint")
    plan = SavePlan(items, storage_data=types.SimpleNamespace(prefix=prefix))
    results = writer.write_data(plan, _Planner([tensor for *_, tensor in blocks])).wait()
    places = {result.index.index: result.storage_data for result in results}
    return [
        Chunk(key, offsets, tuple(tensor.shape), tensor.dtype, places[number])
        for number, (key, offsets, tensor) in enumerate(blocks)
    ]


def write_metadata(
    chunks: Iterable[Chunk], shapes: Mapping[str, Sizes], write_whole: Callable[[str, bytes], None]
) -> None:
    """Gives `write_whole` the file that lists all chunks. A key that `shapes` lacks has only one."""
    tensors: dict[str, Any] = {}
    results = []
    for key, offsets, shape, dtype, place in chunks:
        if key not in tensors:
            size = torch.Size(shapes.get(key, shape))
            tensors[key] = TensorStorageMetadata(TensorProperties(dtype), size, [])
        results.append(WriteResult(MetadataIndex(key, offsets, len(tensors[key].chunks)), 0, place))
        tensors[key].chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape)))
    writer: Any = FileSystemWriter(os.curdir, sync_files=False)
    writer.fs = _FileSystem(lambda _: contextlib.nullcontext(io.BytesIO()), write_whole)
    writer.finish(Metadata(tensors), [results])


class TensorReader:
    """Reads the tensors of one checkpoint, without any collective."""

    def __init__(self, open_file: OpenFile) -> None:
        self._reader = FileSystemReader(os.curdir)
        self._reader.fs = _FileSystem(open_file)  # type: ignore[assignment]
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, True)

    def describe(self, key: str) -> TensorStorageMetadata:
        """Returns the size, the type and the chunks of a stored tensor."""
        entry = self._metadata.state_dict_metadata[key]
        assert isinstance(entry, TensorStorageMetadata)
        return entry

    def read(self, reads: Sequence[ChunkRead]) -> None:
        """Fills the targets, going through each file once."""
        items = [
            ReadItem(
                LoadItemType.TENSOR,
                MetadataIndex(key, None, number),
                torch.Size([0] * target.ndim),
                MetadataIndex(key, offsets),
                torch.Size([each.start for each in slices]),
                target.shape,
            )
            for number, (key, offsets, slices, target) in enumerate(reads)
        ]
        items.sort(key=lambda item: self._reader.storage_data[item.storage_index].offset)
        planner: Any = _Planner([each.target for each in reads])
        self._reader.read_data(LoadPlan(items), planner).wait()
