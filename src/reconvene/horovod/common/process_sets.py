"""Process sets. One names the slots of its ranks, so it shrinks to its survivors and grows back."""

import importlib
import operator
from collections.abc import Iterable
from typing import Any

from reconvene.horovod.core import world
from reconvene.horovod.core.world import Slots


class ProcessSet:
    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self._given = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError("a process set takes a list of ranks; there is no MPI here") from None
        self.mpi_comm = None
        self.slots: Slots = ()
        """Empty until it is registered."""

    @property
    def process_set_id(self) -> int | None:
        return world.current().id_of(self.slots) if world.is_started() else None

    @property
    def ranks(self) -> list[int]:
        """Of its living members."""
        return self._given if self.process_set_id is None else world.current().ranks_of(self.slots)

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def included(self) -> bool | None:
        return world.current().rank in self.ranks if world.is_started() else None

    def rank(self) -> int | None:
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(
                f"Process is not part of provided process set. Check .included() of {self} first."
            )
        return self.ranks.index(world.current().rank)

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"


global_process_set = ProcessSet([])
global_process_set.slots = None


def __getattr__(name: str) -> Any:
    """Finds the two functions that Horovod has here, and whose module imports this one."""
    if name not in ("add_process_set", "remove_process_set"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("reconvene.horovod.torch.basics"), name)


def slots_for(process_set: ProcessSet, *, are_slots: bool) -> tuple[int, ...]:
    """`are_slots` at the top of a script, where a new worker must mean what the first ones meant."""
    ranks, here = process_set._given, world.current()
    members = here.members
    is_past_the_end = bool(ranks) and ranks[-1] >= len(members) and not (are_slots and here.run.is_alone)
    if not ranks or ranks[0] < 0 or len(set(ranks)) < len(ranks) or is_past_the_end:
        raise ValueError(f"a process set needs different ranks from 0 to {len(members) - 1}, not {ranks}")
    if are_slots and here.subset is None:
        return tuple(ranks)
    return tuple(sorted(members[rank].slot for rank in ranks))
