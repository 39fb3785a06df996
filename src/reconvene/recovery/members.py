"""Describes the workers of a generation."""

import itertools
import os
import socket
from collections.abc import Mapping
from typing import NamedTuple


class Member(NamedTuple):
    """One worker, as a process set's rule sees it. Its `slot` lasts, while its ranks may change."""

    rank: int
    slot: int
    host: str
    local_rank: int


def this_host() -> str:
    """Returns this worker's host name. Under horovodrun, two names of one machine are two hosts."""
    return os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()


def assumed(world_size: int, neighbours: Mapping[int, int]) -> list[Member]:
    """Guesses the members for a worker that has no peers yet, from the slot of each rank on its node."""
    local_ranks = {rank: index for index, rank in enumerate(sorted(neighbours))}
    vacant = (slot for slot in itertools.count() if slot not in neighbours.values())
    return [
        Member(rank, neighbours[rank], this_host(), local_ranks[rank])
        if rank in neighbours
        else Member(rank, next(vacant), "", rank % len(neighbours))
        for rank in range(world_size)
    ]
