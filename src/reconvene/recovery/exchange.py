"""Small objects from every rank to every rank."""

import pickle
from typing import Any

import torch
import torch.distributed as dist

# Most fit in this, and then take one collective where `all_gather_object` takes two.
USUAL = 512
_LENGTH = 8


def gather(value: object, group: dist.ProcessGroup | None) -> list[Any]:
    data = pickle.dumps(value)
    rows = _all_gather(len(data).to_bytes(_LENGTH) + data, USUAL, group)
    longest = _LENGTH + max(int.from_bytes(row[:_LENGTH]) for row in rows)
    if longest > USUAL:
        rows = _all_gather(bytes(_LENGTH) + data, longest, group)
    return [pickle.loads(row[_LENGTH:]) for row in rows]


def _all_gather(data: bytes, width: int, group: dist.ProcessGroup | None) -> list[bytearray]:
    rows = [bytearray(width) for _ in range(dist.get_world_size(group))]
    ours, *theirs = (
        torch.frombuffer(row, dtype=torch.uint8) for row in (bytearray(data[:width].ljust(width)), *rows)
    )
    dist.all_gather(theirs, ours, group)
    return rows
