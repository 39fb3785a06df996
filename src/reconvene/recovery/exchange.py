"""Sends small objects between ranks, as signed pickles. torch's own functions for that would load any."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene.recovery.pickles import signing

# Most values fit in this many bytes, and then take one collective where `all_gather_object` takes two.
USUAL_SIZE = 2048
TAG = 0x7EC0  # Our messages must not match any that the user has left pending.
_LENGTH = 8

Group = dist.ProcessGroup | None


def gather(value: object, group: Group) -> list[Any]:
    """Returns each rank's value, in the order of the ranks."""
    data = _encode(value)
    rows = _all_gather(data, USUAL_SIZE, group)
    if (longest := max(map(_size_of, rows))) > USUAL_SIZE:
        rows = _all_gather(data, longest, group)
    return list(map(_decode, rows))


def collect(value: object, group: dist.ProcessGroup) -> list[Any] | None:
    """Returns every rank's value on rank 0, and None on the others."""
    if group.size() == 1:  # There would be no bytes, of which torch makes no tensor.
        return [value]
    is_first = group.rank() == 0
    data = b"" if is_first else _encode(value)  # All are padded to the longest, which is often the first's.
    width = torch.tensor([len(data)], device="cpu")
    dist.all_reduce(width, dist.ReduceOp.MAX, group)
    rows = [bytearray(int(width)) for _ in range(group.size() if is_first else 0)]
    dist.gather(_padded(data, int(width)), list(map(_tensor, rows)) if is_first else None, 0, group)
    return [value, *map(_decode, rows[1:])] if is_first else None


def scatter(values: Sequence[Any] | None, group: dist.ProcessGroup) -> Any:
    """Returns this rank's value, of those that rank 0 gives. The others give None."""
    if values and group.size() == 1:
        return values[0]
    rows = [b"", *map(_encode, values[1:])] if values else []
    width = torch.tensor([max(map(len, rows), default=0)], device="cpu")
    dist.broadcast(width, 0, group)
    own = bytearray(int(width))
    dist.scatter(_tensor(own), [_padded(row, len(own)) for row in rows] if values else None, 0, group)
    return values[0] if values else _decode(own)


def send(value: object, target: int, group: Group) -> None:
    """Sends a value to a rank that calls `receive`."""
    data = bytearray(signing.dumps(value))
    dist.send(torch.tensor([len(data)], device="cpu"), target, group, TAG)
    dist.send(_tensor(data), target, group, TAG)


def receive(source: int, group: Group) -> Any:
    """Returns the value that a rank sends."""
    dist.recv(size := torch.tensor([0], device="cpu"), source, group, TAG)
    dist.recv(_tensor(data := bytearray(int(size))), source, group, TAG)
    return signing.loads(data)


def _all_gather(data: bytes, width: int, group: Group) -> list[bytearray]:
    rows = [bytearray(width) for _ in range(dist.get_world_size(group))]
    dist.all_gather(list(map(_tensor, rows)), _padded(data, width), group)
    return rows


def _encode(value: object) -> bytes:
    message = signing.dumps(value)
    return len(message).to_bytes(_LENGTH) + message


def _size_of(row: bytearray) -> int:
    return _LENGTH + int.from_bytes(row[:_LENGTH])


def _decode(row: bytearray) -> Any:
    return signing.loads(memoryview(row)[_LENGTH : _size_of(row)])


def _padded(data: bytes, width: int) -> Tensor:
    return _tensor(bytearray(data[:width].ljust(width)))


def _tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
