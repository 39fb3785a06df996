"""Runs torch.distributed.checkpoint on files of ours, through the internals of its writer and reader.

torch's own fsspec support renames a file, has no deadlines, and syncs every disk of the machine. So its
writer and reader get a file system of ours, and the files are those that they would write.
"""

import contextlib
import io
import os
import pickle
import re
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter, filesystem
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
require(filesystem, "_StorageInfo", feature="checkpoints")

# Besides sizes and dtypes, the metadata has these. We need only their fields, and none of their code.
_DESCRIPTIONS = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem)\.(_?[A-Z]\w*)|torch\.serialization\._get_layout"
    r"|pathlib(\._local)?\.\w*Path|builtins\.str"
)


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


class _Description:
    """Stands for one of the objects in a checkpoint's metadata, and only keeps its state."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    """Loads the metadata as descriptions. torch's own reader would call whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        if _DESCRIPTIONS.fullmatch(f"{module}.{name}"):
            return type("Description", (_Description,), {})  # A pickle can change the class that it is given.
        raise pickle.UnpicklingError(f"its pickle uses {module}.{name}")


def _read_metadata(pickled: bytes, files: Collection[str]) -> Metadata:
    """Returns what reading needs of the metadata. Raises UnpicklingError unless it is that of these files."""
    tensors: dict[str, Any] = {}
    places = {}
    try:
        fields = _MetadataUnpickler(io.BytesIO(pickled)).load().state
        for key, entry in fields["state_dict_metadata"].items():
            chunks = [
                ChunkStorageMetadata(*map(each.state.get, ("offsets", "sizes")))
                for each in entry.state["chunks"]
            ]
            properties = TensorProperties(entry.state["properties"].state[0])
            tensors[key] = TensorStorageMetadata(properties, entry.state["size"], chunks)
        for index, place in fields["storage_data"].items():
            name, offset, length = map(place.state.get, ("relative_path", "offset", "length"))
            if name not in files:
                raise pickle.UnpicklingError(f"it names the file {name!r}, which is not in the checkpoint")
            key = MetadataIndex(index.state["fqn"], index.state.get("offset"))
            places[key] = filesystem._StorageInfo(name, offset, length)
    except (AttributeError, LookupError, TypeError, ValueError, EOFError) as error:
        raise pickle.UnpicklingError(f"it describes something other than tensors ({error!r})") from None
    return Metadata(tensors, storage_data=places)


class TensorReader:
    """Reads the tensors in one checkpoint's files, without any collective.

    It raises UnpicklingError for a pickle that holds anything else.
    """

    def __init__(self, open_file: OpenFile, files: Collection[str]) -> None:
        self._reader = FileSystemReader(os.curdir)
        self._reader.fs = _FileSystem(open_file)  # type: ignore[assignment]
        with open_file(METADATA) as file:
            self._metadata = _read_metadata(file.read(), files)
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
        try:
            self._reader.read_data(LoadPlan(items), planner).wait()  # It loads each with `weights_only`.
        except pickle.UnpicklingError as error:  # torch's text advises to do without that.
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise pickle.UnpicklingError(f"its pickle uses {named[1] if named else 'more'}") from None
