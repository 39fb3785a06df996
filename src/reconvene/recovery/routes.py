"""Plans the way of each chunk from its donor to every node that needs it. It is pure.

Each chunk leaves one donor once. The joining nodes pass it on among themselves, so each receives it once,
and a second joiner adds only the time of one chunk.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

MAX_DONOR_NODES = 16  # A joiner has no more chunks than this under way.

Nodes = Sequence[Sequence[int]]  # The ranks on each of some nodes.


class Hop(NamedTuple):
    """One message. All ranks start theirs in the order in which these sort."""

    turn: int
    chunk: int
    source: int
    target: int


def by_node(ranks: Iterable[int], node_of: Callable[[int], Hashable]) -> list[list[int]]:
    """Returns these ranks, with those of one node together."""
    nodes: dict[Hashable, list[int]] = {}
    for rank in ranks:
        nodes.setdefault(node_of(rank), []).append(rank)
    return list(nodes.values())


def assign_donors(donors: Nodes, joiners: Nodes, node_of: Callable[[int], Hashable]) -> dict[int, Nodes]:
    """Returns the nodes that each donor serves alone. A node takes a donor of its own if it has one."""
    local = {node_of(ranks[0]): ranks[0] for ranks in donors}
    turns = itertools.cycle(ranks[0] for ranks in donors)
    served: dict[int, list[Sequence[int]]] = {}
    for ranks in sorted(joiners, key=lambda ranks: node_of(ranks[0]) not in local):
        node = node_of(ranks[0])
        served.setdefault(local[node] if node in local else next(turns), []).append(ranks)
    return dict(served)


def spread(sizes: Sequence[int], takers: int) -> list[int]:
    """Returns which of so many takers gets each of these sizes, so that all get about as much."""
    loads, found = [0] * takers, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        found[index] = taker = loads.index(min(loads))
        loads[taker] += sizes[index]
    return found


class Routes:
    """Says which worker of a joining node keeps each segment, and who sends each chunk to whom."""

    def __init__(self, donors: Nodes, joiners: Nodes, segments: Sequence[Sequence[int]]) -> None:
        """Plans for segments whose chunks have these sizes. Chunks are numbered through all segments."""
        self._donors, self._joiners = donors[:MAX_DONOR_NODES], joiners
        self._segment_of = [number for number, chunks in enumerate(segments) for _ in chunks]
        self._chunk_sizes = [size for chunks in segments for size in chunks]
        sizes = list(map(sum, segments))
        self._keepers = {workers: spread(sizes, workers) for workers in set(map(len, joiners))}
        # A chain costs the time of a chunk for each node, and a binary tree a second time for each chunk.
        self._fan_out = 1 if len(joiners) <= len(self._chunk_sizes) else 2

    def keeper(self, node: Sequence[int], segment: int) -> int:
        """Returns the rank that receives a segment for a joining node."""
        return node[self._keepers[len(node)][segment]]

    def hops(self, rank: int) -> list[Hop]:
        """Returns the messages that a rank sends or receives, in order."""
        count, found = len(self._joiners), []
        own = next((index for index, node in enumerate(self._joiners) if rank in node), None)
        loads, sent = [0] * len(self._donors), [0] * len(self._donors)
        for chunk, size in enumerate(self._chunk_sizes):
            origin = loads.index(min(loads))
            donor = self._donors[origin][sent[origin] % len(self._donors[origin])]
            loads[origin], sent[origin] = loads[origin] + size, sent[origin] + 1
            # Each donor's chunks begin at another joiner, which has the place 0 in their tree.
            places = [0]
            if own is not None:
                place = (own - origin) % count
                children = range(self._fan_out * place + 1, self._fan_out * (place + 1) + 1)
                places = [place, *(each for each in children if each < count)]
            found += [self._hop(chunk, donor, origin, place) for place in places]
        return sorted(hop for hop in found if rank in (hop.source, hop.target))

    def _hop(self, chunk: int, donor: int, origin: int, place: int) -> Hop:
        """Returns the message that brings a chunk to this place in its tree."""

        def keeper_at(place: int) -> int:
            node = self._joiners[(origin + place) % len(self._joiners)]
            return self.keeper(node, self._segment_of[chunk])

        depth = place if self._fan_out == 1 else (place + 1).bit_length() - 1
        source = keeper_at((place - 1) // self._fan_out) if place else donor
        # A rank asks every donor for a further chunk before it waits for this one, to pass it on.
        return Hop(chunk + depth * (len(self._donors) + 1), chunk, source, keeper_at(place))
