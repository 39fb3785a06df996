"""The frozen base of a PEFT model, of which a commit holds only a checksum.

The base is most of such a model, and a new worker's script loads it again.
"""

import collections
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reconvene._compat import deepspeed
from reconvene._compat.torch import dtensor
from reconvene.recovery import flat_values
from reconvene.recovery.sharding.layouts import LayoutError

# The sums of a rank's shards, by dtype, a checksum of the parameters' names, and place in the mesh.
ShardSums = dict[tuple[str, int, tuple[int, ...]], int]

_MODULUS = 2**32
_INTEGERS = {1: torch.uint8, 2: torch.int16}
_CHUNK = 2**20  # The elements that are widened at a time.


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the frozen parameters of the PEFT models in a module, less adapters that are switched off.

    The originals of `modules_to_save` are not among them either, as a script often draws such a head anew.
    """
    found: dict[str, nn.Parameter] = {}
    for prefix, module in model.named_modules():
        if adapters := getattr(module, "peft_config", None):
            for name, parameter in module.named_parameters(prefix):
                is_original = "original_module" in name.split(".")
                if not (parameter.requires_grad or is_adapters(adapters, name) or is_original):
                    found[name] = parameter
    return found


def is_adapters(adapters: Mapping[str, object], name: str) -> bool:
    """Tells whether the parameter or module of this name belongs to one of the adapters."""
    return not adapters.keys().isdisjoint(name.split("."))


class FrozenBase:
    """A value that refuses to be restored into a worker whose base is another than the commit's.

    Its checksum is a weighted sum of the elements' bits, so it is the same however the base is sharded.
    """

    def __init__(self, frozen: Mapping[str, nn.Parameter]) -> None:
        self._frozen = frozen
        self._checksums: dict[str, int] = {}

    def shard_sums(self) -> ShardSums:
        """Returns this rank's part of the checksum, or nothing once that is known."""
        sums: dict[tuple[str, object, tuple[int, ...]], tuple[int, int]] = {}
        for name, parameter in () if self._checksums else self._frozen.items():
            local, layout, place = _shard(parameter)
            if flat_values.is_set_aside(local) and not local.is_meta:
                names, total = sums.get(key := (str(local.dtype), layout, place), (0, 0))
                weight = zlib.crc32(name.encode()) | 1
                sums[key] = (names + weight, total + weight * _sum_of_bits(local))
        return {(dtype, names, place): total for (dtype, _, place), (names, total) in sums.items()}

    def add_up(self, of_ranks: Iterable[ShardSums]) -> None:
        """Works the checksum out from all ranks' sums. A shard that several ranks hold counts once."""
        shards = collections.ChainMap(*of_ranks)
        for (dtype, _, _), total in () if self._checksums else shards.items():
            self._checksums[dtype] = (self._checksums.get(dtype, 0) + total) % _MODULUS

    def state_dict(self) -> dict[str, int]:
        """Returns a checksum for each dtype."""
        return dict(sorted(self._checksums.items()))

    def load_state_dict(self, saved: dict[str, int]) -> None:
        """Raises LayoutError if the base differs. One in another precision cannot be compared."""
        if saved.keys() == self._checksums.keys() and saved != self._checksums:
            raise LayoutError(
                "the script has made the frozen weights differently; load the same ones each time, and seed "
                "the script before it makes new ones, as for more tokens"
            )


def _shard(parameter: Any) -> tuple[Tensor, object, tuple[int, ...]]:
    """Returns this rank's elements of a parameter, how that is split, and which of the shards they are."""
    if deepspeed.is_partitioned(parameter):
        found = deepspeed.partition_range(parameter)
        return deepspeed.partition(parameter)[: found.count], "ZeRO-3", (torch.distributed.get_rank(),)
    if not flat_values.is_sharded(parameter):
        return parameter.data, None, ()
    mesh, placements = parameter.device_mesh, parameter.placements
    placed = zip(mesh.get_coordinate() or (), placements, strict=False)
    place = tuple(at for at, placement in placed if dtensor.sharded_dimension(placement) is not None)
    return parameter.detach().to_local(), (mesh, placements), place


def _sum_of_bits(tensor: Tensor) -> int:
    bits = tensor.detach().reshape(-1).view(_INTEGERS.get(tensor.element_size(), torch.int32))
    return int(sum(chunk.sum(dtype=torch.int32) for chunk in bits.split(_CHUNK)))
