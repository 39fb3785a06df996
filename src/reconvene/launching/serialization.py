"""Values on their way between a caller and its ranks, each in a file that has no name."""

import functools
import io
import marshal
import os
import pickle
import sys
import types
import weakref
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import cloudpickle

from reconvene import log
from reconvene._compat import linux
from reconvene._compat.linux import IS_LINUX
from reconvene._compat.torch import launcher

_ZIP = b"PK"
# Our own reference, as a test that runs in a rank may patch the built-in.
open = open
_DEFINITIONS = (type, types.FunctionType)
_CACHED = type(functools.cache(print))

_sent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""In a caller: the classes and functions that it has sent by value, by their id."""
_received: dict[int, tuple[int, Any]] = {}
"""In a rank: its copies of those, each with the original's id."""


@dataclass
class Contents:
    """The modules that a pickle refers to, and the code that it holds."""

    modules: dict[str, None] = field(default_factory=dict)
    code: list[types.CodeType] = field(default_factory=list)


class _HasTensors(Exception):
    """The value has to be written again, with `torch.save`."""


def nameless_file() -> BinaryIO:
    """Returns an empty file in memory."""
    return open(linux.memory_file("reconvene"), "w+b")


def pack(value: object, *, contents: Contents | None = None) -> BinaryIO:
    """Pickles a value into a new file. A caller gives `contents`, to be filled, and a rank gives none."""
    file = nameless_file()
    try:
        _write(file, value, contents)
        file.flush()
    except BaseException:
        file.close()
        raise
    return file


def unpack(file: BinaryIO, *, in_rank: bool = False) -> Any:
    """Returns the value that `pack` has put in a file.

    With `in_rank`, the classes and functions in it are noted, so that they go back as the caller's originals.
    """
    with _own_reader(file) as reader:
        has_tensors = reader.read(len(_ZIP)) == _ZIP
        reader.seek(0)
        if has_tensors:
            import torch

            value, definitions = torch.load(reader, weights_only=False)
        else:
            value, definitions = pickle.load(reader)
    for original, copy in definitions.items() if in_rank else ():
        _received[id(copy)] = (original, copy)
        if copy.__module__ == "__main__" and copy.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], copy.__qualname__, copy)  # Where `torch.save` will look.
    return value


def as_bytes(file: BinaryIO) -> bytes:
    """Returns a packed file's bytes, which can leave this machine."""
    with _own_reader(file) as reader:
        return reader.read()


def as_file(data: bytes) -> BinaryIO:
    """Returns a new file with these bytes."""
    file = nameless_file()
    file.write(data)
    file.flush()
    return file


def unpack_bytes(data: bytes) -> Any:
    """Returns the value in a packed file's bytes."""
    with as_file(data) as file:
        return unpack(file)


def round_trip(value: object, *, in_rank: bool = False) -> Any:
    """Returns the copy of a value that packing and unpacking it makes."""
    with pack(value, contents=None if in_rank else Contents()) as file:
        return unpack(file)


def _write(file: BinaryIO, value: object, contents: Contents | None) -> None:
    """Writes with `torch.save` if there are tensors, as pickle would copy a storage for each view of it."""
    definitions: dict[int, Any] = {}  # Filled while `value`, which comes first, is written.
    storages = launcher.storage_classes()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Notes what it pickles, and sends a rank's copy of a definition back as the original."""

        def reducer_override(self, item: Any) -> Any:
            """Returns how to rebuild an item, or NotImplemented for the usual way."""
            if type(self) is Pickler and issubclass(type(item), storages):  # torch's own is a subclass.
                raise _HasTensors
            if contents is None and id(item) in _received:
                return _original, (_received[id(item)][0],)
            reduced = _better_than_cloudpickle(item) or super().reducer_override(item)
            if contents is not None:
                _note(item, contents)
                if reduced is not NotImplemented and issubclass(type(item), _DEFINITIONS):
                    definitions[id(item)] = _sent[id(item)] = item
            return reduced

    try:
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump((value, definitions))
    except _HasTensors as error:
        log.swallowed(error)
        file.seek(0)
        file.truncate()
        module = types.SimpleNamespace(__name__=__name__, Pickler=Pickler)
        sys.modules["torch"].save((value, definitions), file, module, pickle.HIGHEST_PROTOCOL)


def _better_than_cloudpickle(item: Any) -> tuple[Any, ...] | None:
    kind = type(item)
    if kind is types.CodeType:  # It would drop the file's name, which tracebacks and coverage need.
        return marshal.loads, (marshal.dumps(item),)
    if kind is _CACHED and (item.__module__ == "__main__" or "<" in item.__qualname__):
        return _cached, (item.__wrapped__, item.cache_parameters())
    is_tensor = issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_tensor and item.is_leaf and item.grad is not None:
        return *item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[:2], item.grad.detach(), None, None, _set_gradient
    return None


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_gradient(tensor: Any, gradient: Any) -> None:
    tensor.grad = gradient


def _note(item: Any, contents: Contents) -> None:
    kind = type(item)
    if issubclass(kind, types.ModuleType):
        contents.modules[item.__name__] = None
    elif issubclass(kind, _DEFINITIONS) and isinstance(item.__module__, str):
        contents.modules[item.__module__] = None
    elif kind is types.CodeType:
        contents.code.append(item)


def _original(number: int) -> Any:
    """Returns a definition that was sent, so that the caller gets instances of its own, unchanged classes."""
    return _sent[number] if number in _sent else dict(_received.values())[number]


def _own_reader(file: BinaryIO) -> BinaryIO:
    """Opens a file again, as all ranks' descriptors of it share one position."""
    if IS_LINUX:
        return open(f"/proc/self/fd/{file.fileno()}", "rb")
    return io.BytesIO(os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0))
