"""Chooses which rank mirrors which. It is pure."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Site(NamedTuple):
    """Names the node whose memory holds a rank's commits, and the host that it runs on."""

    node: str
    host: str


def mirror_holders(sites: Sequence[Site], leaving: Collection[str] = ()) -> dict[int, int]:
    """Returns the rank that mirrors each rank: one on the next node that stays, on another host if any is."""
    ranks: dict[Site, list[int]] = {}
    for rank, site in enumerate(sites):
        ranks.setdefault(site, []).append(rank)
    nodes = list(ranks)
    holders: dict[int, int] = {}
    loads: Counter[Site] = Counter()
    for place, node in enumerate(nodes):
        target, lowest = None, (True, math.inf)
        for other in (nodes[(place + step) % len(nodes)] for step in range(1, len(nodes))):
            if other.node not in leaving and (cost := (other.host == node.host, loads[other])) < lowest:
                target, lowest = other, cost
                if not any(cost):  # None can be better, and every rank of a large job does this search.
                    break
        if target:
            loads[target] += 1
            holders |= {rank: ranks[target][n % len(ranks[target])] for n, rank in enumerate(ranks[node])}
    return holders


def ranks_held(sites: Sequence[Site], holders: Mapping[int, int], site: Site) -> tuple[int, ...]:
    """Returns the ranks whose records are at this site once they are mirrored, with its own."""
    return tuple(rank for rank, own in enumerate(sites) if site in (own, sites[holders.get(rank, rank)]))
