"""Sends small objects from every rank to every rank."""

import pickle
from typing import Any

import torch
import torch.distributed as dist

# Most values fit in this many bytes, and then take one collective where `all_gather_object` takes two.
USUAL_SIZE = 2048
_LENGTH = 8


def gather(value: object, group: dist.ProcessGroup | None) -> list[Any]:
    """Returns each rank's value, in the order of the ranks."""
    data = pickle.dumps(value)
    rows = _all_gather(len(data).to_bytes(_LENGTH) + data, USUAL_SIZE, group)
    longest = _LENGTH + max(int.from_bytes(row[:_LENGTH]) for row in rows)
    if longest > USUAL_SIZE:
        rows = _all_gather(bytes(_LENGTH) + data, longest, group)
    return [pickle.loads(row[_LENGTH:]) for row in rows]


def _all_gather(data: bytes, width: int, group: dist.ProcessGroup | None) -> list[bytearray]:
    rows = [bytearray(width) for _ in range(dist.get_world_size(group))]
    ours = torch.frombuffer(bytearray(data[:width].ljust(width)), dtype=torch.uint8)
    dist.all_gather([torch.frombuffer(row, dtype=torch.uint8) for row in rows], ours, group)
    return rows
