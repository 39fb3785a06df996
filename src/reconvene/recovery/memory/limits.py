"""How much host memory commits take, and whether there is room for that."""

import errno
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from reconvene._compat import cgroups, linux

# Commits leave this share of the free memory alone, as training itself has yet to reach its peak.
RESERVE = 0.1
WORTH_CHECKING = 1024 * 1024


class Demand(NamedTuple):
    """One worker's part in its host's need for memory, in bytes."""

    host: str
    own: int  # Of one record, once the optimizers have made their state.
    in_slice: int
    besides: int  # What training and checkpoints are yet to take, beside the commits.
    taken: int  # What its files take already.
    free: int | None  # On its host, if that is known.


def free_memory() -> int | None:
    """Returns how much more this machine and our control groups allow, or None if they do not say."""
    return min(
        (each for each in (linux.available_memory(), cgroups.room()) if each is not None), default=None
    )


def require_room(size: int) -> None:
    """Raises OSError if so many more bytes would endanger the job."""
    if size >= WORTH_CHECKING and (free := free_memory()) is not None and size > free * (1 - RESERVE):
        raise OSError(errno.ENOMEM, f"they need {_shown(size)} more, and {_shown(free)} are free")


def can_spare(size: int) -> bool:
    """Tells whether so many bytes are so small a part of the free memory that no one will miss them."""
    return (free := free_memory()) is None or size <= free * RESERVE


def shortage(demands: Sequence[Demand], mirrors: dict[int, int], copies: int, mirror_copies: int) -> str:
    """Says which host has too little memory, or returns "". `mirrors` has the rank that mirrors each rank."""
    needs = [copies * (each.own + each.in_slice) + each.besides - each.taken for each in demands]
    for rank, holder in mirrors.items():
        needs[holder] += mirror_copies * demands[rank].own
    by_host: Counter[str] = Counter()  # Not by node: without an agent, each worker is a node of its own.
    for each, need in zip(demands, needs, strict=True):
        by_host[each.host] += need
    for each in demands:
        need = by_host[each.host]
        if each.free is not None and need > max(WORTH_CHECKING, each.free * (1 - RESERVE)):
            return f"{each.host} would need {_shown(need)} more, and has {_shown(each.free)} free"
    return ""


def _shown(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
