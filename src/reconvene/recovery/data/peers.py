"""The collectives of ranks that read a stream together. They run on the CPU, with `rc.init` or without."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from reconvene.recovery import exchange, runtime
from reconvene.recovery.data.packing import pack
from reconvene.recovery.pickles import signing

# Without `rc.init`, a default group that lacks Gloo gets a second group, which ends with it.
_cpu_groups: weakref.WeakKeyDictionary[Any, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def gather(value: object) -> list[Any]:
    """Returns a small value of each rank's."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    return runtime.current().gather(value) if runtime.is_started() else exchange.gather(value, _cpu_group())


def trade(parcels: Mapping[int, object]) -> dict[int, Any]:
    """Sends a parcel to each of some ranks, and returns those for this rank by their senders. All call it."""
    group = _cpu_group()
    ranks = range(dist.get_world_size())
    packed = [signing.sign(pack(parcels[rank])) if rank in parcels else b"" for rank in ranks]
    sizes_out = torch.tensor([len(each) for each in packed], device="cpu")
    sizes_in = torch.empty_like(sizes_out)
    dist.all_to_all_single(sizes_in, sizes_out, group=group)
    sent, received = bytearray().join(packed), bytearray(int(sizes_in.sum()))
    dist.all_to_all_single(_tensor(received), _tensor(sent), sizes_in.tolist(), sizes_out.tolist(), group)
    found, start = {}, 0
    for rank, size in enumerate(sizes_in.tolist()):
        if size:
            found[rank] = signing.loads(memoryview(received)[start : start + size])
        start += size
    return found


def _tensor(data: bytearray) -> torch.Tensor:
    return (
        torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")
    )


def _cpu_group() -> dist.ProcessGroup | None:
    if runtime.is_started():
        return runtime.current().control
    if "cpu:gloo" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _cpu_groups:
        _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _cpu_groups[dist.group.WORLD]
