"""Checks whether values are equal on all ranks, by digests of their contents."""

import ctypes
import functools
import io
import pickle
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from reconvene import log
from reconvene.recovery import flat_values
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.sharing import Key, Sharing
from reconvene.text import short_list

ROW = 8 * 1024  # A large tensor is cut into rows of so many bytes, and summed on its own device.
LONGEST_CACHED = 256 * 1024  # A treespec holds all of a plain value, such as an array.


class WrongSize(Exception):
    """The state that is to be loaded fits only the number of workers that it was made with."""

    def __init__(self, size: int, reason: str) -> None:
        super().__init__(size, reason)
        self.size = size
        self.reason = reason


def digest(value: FlatValue) -> int:
    """Returns a number that is equal for values that are equal bit for bit, apart from shards and buffers."""
    ignored = value.buffers | value.shards.keys()
    tensors = (tensor for number, tensor in enumerate(value.tensors) if number not in ignored)
    of_treespec = _cached_digest_of_treespec if len(value.treespec) <= LONGEST_CACHED else _digest_of_treespec
    return checksum(tensors, of_treespec(value.treespec))


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    """Returns a checksum of tensors' bytes, which is the same on any device."""
    for tensor in tensors:
        data = bytes_of(tensor)
        if whole_rows := len(data) // ROW * ROW:
            rows = data[:whole_rows].clone() if data.storage_offset() % 8 else data[:whole_rows]
            table = rows.view(torch.int64).view(-1, ROW // 8)
            # Sums of columns miss rows that change places, and all sums may miss a change of every sign.
            start = crc(torch.cat([table.sum(0), table.sum(1), table[0]]).cpu(), start)
        start = crc(data[whole_rows:].cpu(), start)
    return start


def crc(tensor: Tensor, start: int = 0) -> int:
    """Returns the CRC of a small contiguous tensor on the CPU."""
    return zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes), start) if tensor.nbytes else start


def bytes_of(tensor: Tensor) -> Tensor:
    """Returns a tensor's bytes in order, which is no copy if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # A single element may have any stride.


def differing(digests: Collection[Mapping[Key, int]], parts: Collection[Collection[str]]) -> set[Key]:
    """Returns the values that are unequal, or that only some have, among the ranks that hold their part."""
    seen: dict[Key, set[int | None]] = {key: set() for each in digests for key in each}
    for each, its_parts in zip(digests, parts, strict=True):
        for key, found in seen.items():
            if key[0] in its_parts:
                found.add(each.get(key))
    return {key for key, found in seen.items() if len(found) > 1}


def size_reason(sharings: Mapping[Key, Sharing], unequal: Collection[Key]) -> str:
    """Says why a state cannot be divided among another number of ranks, or returns "" if it can."""
    names = [
        f"state.{name}" if not part else f"{name} of {part}"
        for (part, name), sharing in sorted(sharings.items())
        if sharing is Sharing.PER_RANK or ((part, name) in unequal and sharing is not Sharing.RANDOM)
    ]
    verb = "differs" if len(names) == 1 else "differ"
    return f"{short_list(names)} {verb} by rank, and cannot be redistributed" if names else ""


class _CanonicalPickler(pickle.Pickler):
    """Pickles equal values alike, whichever of their items are one object, and however sets are ordered."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, torch.device):
            return value.type
        return sorted(map(_canonical, value)) if type(value) in (set, frozenset) else None


def _canonical(value: object) -> bytes:
    _CanonicalPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _digest_of_treespec(treespec: bytes) -> int:
    # A value that refers to itself, or that needs its real tensors to be rebuilt, is compared as it is.
    with log.suppress(Exception):
        treespec = _canonical(flat_values.unflatten(treespec, int)[1])
    return zlib.crc32(treespec)


_cached_digest_of_treespec = functools.lru_cache(maxsize=64)(_digest_of_treespec)
