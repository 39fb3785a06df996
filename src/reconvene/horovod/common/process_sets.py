"""Horovod's process sets. Each names the slots of its ranks, so it shrinks to its survivors and grows back.

They cannot be recovery's process sets, which exist once they are made, and whose groups all ranks make. These
are registered later, have ids, refuse duplicates, count within `hvd.init(comm=...)`, and use private groups.
"""

import operator
import os
from collections.abc import Iterable, Sequence

from reconvene.horovod.core.world import Slots, World, current_world, has_world


class ProcessSet:
    """Some ranks that run operations among themselves. `hvd.init` or `add_process_set` registers it."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self._given = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError("a process set takes a list of ranks; there is no MPI here") from None
        self.mpi_comm = None
        self.slots: Slots = ()
        """Its workers' slots, which are empty until it is registered."""

    @property
    def process_set_id(self) -> int | None:
        """Its number, or None unless it is registered. The global set has 0."""
        return current_world().id_of(self.slots) if has_world() else None

    @property
    def ranks(self) -> list[int]:
        """The ranks of its living members."""
        return self._given if self.process_set_id is None else current_world().ranks_of(self.slots)

    def size(self) -> int | None:
        """Returns the number of its living members, or None unless it is registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def included(self) -> bool | None:
        """Tells whether this worker is a member. Before `hvd.init` it returns None."""
        return current_world().rank in self.ranks if has_world() else None

    def rank(self) -> int | None:
        """Returns this member's rank within the set, or None unless the set is registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(
                f"Process is not part of provided process set. Check .included() of {self} first."
            )
        return self.ranks.index(current_world().rank)

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"


global_process_set = ProcessSet([])
global_process_set.slots = None


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set, or a list of ranks, and returns the set. Every rank calls it, member or not.

    It raises ValueError for a duplicate, but a set that has survived a reset may be added again.
    """
    runtime = _dynamic_world().runtime
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.slots is None:
        raise ValueError("Attempted to add a duplicate process set: the global one is always there")
    register(
        [added],
        are_slots=not runtime.in_function and (runtime.has_placeholder_group or runtime.generation == 1),
    )
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters a set, and tells whether it could. Every rank calls it, member or not."""
    world = _dynamic_world()
    if not (process_set.process_set_id and process_set.slots):
        return False
    _check_agreement(world, "remove", [process_set.slots])
    world.remove(process_set.slots)
    process_set.slots = ()
    return True


def register(process_sets: Sequence[ProcessSet], *, are_slots: bool) -> None:
    """Registers all of these sets or none, and connects them.

    With `are_slots`, their ranks are read as slots. That is for calls before the elastic function, which a
    new worker repeats, and by which it must mean the same workers as the first ones did.
    """
    world = current_world()
    wanted = [each.slots or _slots_of(world, each.ranks, are_slots) for each in process_sets]
    _check_agreement(world, "add", wanted)
    has_fixed_size = not (world.runtime.has_placeholder_group or os.environ.get("HOROVOD_ELASTIC"))
    for index, slots in enumerate(wanted):
        is_global = has_fixed_size and len(slots) == len(world.members)
        if is_global or slots in world.declared or slots in wanted[:index]:
            raise ValueError(
                f"Attempted to add a duplicate process set: {world.ranks_of(slots)} is one already"
            )
    for process_set, slots in zip(process_sets, wanted, strict=True):
        process_set.slots = slots
        world.add(slots)
    world.connect()


def _slots_of(world: World, ranks: list[int], are_slots: bool) -> tuple[int, ...]:
    members = world.members
    is_past_the_end = (
        ranks and ranks[-1] >= len(members) and not (are_slots and world.runtime.has_placeholder_group)
    )
    if not ranks or ranks[0] < 0 or len(set(ranks)) < len(ranks) or is_past_the_end:
        raise ValueError(f"a process set needs different ranks from 0 to {len(members) - 1}, not {ranks}")
    if are_slots and world.subset is None:
        return tuple(ranks)
    return tuple(sorted(members[rank].slot for rank in ranks))


def _check_agreement(world: World, action: str, sets: list[tuple[int, ...]]) -> None:
    # A new worker has no peers until the elastic function, and gets their sets there.
    if world.runtime.has_placeholder_group:
        return
    calls = world.gather((action, sets), "process sets")
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise ValueError(f"the ranks disagree on process sets: 0 has {calls[0]}, {rank} has {call}")


def _dynamic_world() -> World:
    if not current_world().is_dynamic:
        raise ValueError(
            "Set HOROVOD_DYNAMIC_PROCESS_SETS=1 to allow adding or removing process sets after Horovod "
            'initialization, or call hvd.init(process_sets="dynamic").'
        )
    return current_world()
