"""Starting and ending, this rank's place, and registering process sets."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

from reconvene.horovod.common.process_sets import ProcessSet, slots_for
from reconvene.horovod.common.util import is_iterable
from reconvene.horovod.core import timeline, world
from reconvene.horovod.torch.functions import allgather_object
from reconvene.recovery.members import Member


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """`comm` lists the ranks that take part. `process_sets` is a list of them, or "dynamic"."""
    if world.is_started():
        return
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets={process_sets!r}: expected a list of ProcessSet, or "dynamic"')
    if not (comm is None or is_iterable(comm)):
        raise ValueError("comm takes a list of ranks; there is no MPI here")
    if isinstance(process_sets, str):  # As in Horovod, this outlasts a shutdown.
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
    subset = () if comm is None else tuple(sorted(map(operator.index, comm)))
    world.start(subset or None, is_dynamic=os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS") == "1")
    if isinstance(process_sets, str) or not process_sets:
        return
    try:
        _register([each for each in process_sets if each.slots is not None], are_slots=True)
    except ValueError:
        world.stop()
        raise


def shutdown() -> None:
    world.stop()


def is_initialized() -> bool:
    return world.is_started()


def rank() -> int:
    return world.current().rank


def size() -> int:
    return len(world.current().members)


def local_rank() -> int:
    """It stays with a worker for life, since that has chosen its GPU by it."""
    here = world.current()
    return here.run.me.local_rank if here.subset is None else _alike("host").index(here.me)


def local_size() -> int:
    return _assumed("LOCAL_SIZE") or len(_alike("host"))


def cross_rank() -> int:
    assumed = _assumed("CROSS_RANK")
    return _alike("local_rank").index(world.current().me) if assumed is None else assumed


def cross_size() -> int:
    return _assumed("CROSS_SIZE") or len(_alike("local_rank"))


def is_homogeneous() -> bool:
    hosts = [member.host for member in world.current().members]
    return len({hosts.count(host) for host in set(hosts)}) == 1


def gloo_enabled() -> bool:
    return True


def mpi_enabled() -> bool:
    return False


def mpi_threads_supported() -> bool:
    raise ValueError("Horovod MPI is not enabled; there is no MPI here, so check hvd.mpi_enabled() first")


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    if rank() == 0:
        timeline.start(file_path)


def stop_timeline() -> None:
    world.current()
    timeline.stop()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Every rank calls it, member or not. A set that has survived a reset may be added again."""
    here = _dynamic_world()
    made = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if made.slots is None:
        raise ValueError("Attempted to add a duplicate process set: the global one is always there")
    _register([made], are_slots=not here.run.in_function and (here.run.is_alone or here.run.generation == 1))
    return made


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank calls it, member or not."""
    here = _dynamic_world()
    if not (process_set.process_set_id and process_set.slots):
        return False
    _agree("remove", [process_set.slots])
    here.remove(process_set.slots)
    process_set.slots = ()
    return True


def _register(process_sets: list[ProcessSet], *, are_slots: bool) -> None:
    here = world.current()
    wanted = [each.slots or slots_for(each, are_slots=are_slots) for each in process_sets]
    _agree("add", wanted)
    is_everyone = not (here.run.is_alone or os.environ.get("HOROVOD_ELASTIC"))
    for index, slots in enumerate(wanted):
        if slots in here.declared or slots in wanted[:index] or (is_everyone and len(slots) == size()):
            raise ValueError(
                f"Attempted to add a duplicate process set: {here.ranks_of(slots)} is one already"
            )
    for process_set, slots in zip(process_sets, wanted, strict=True):
        process_set.slots = slots
        here.add(slots)
    here.connect()


def _agree(action: str, sets: Sequence[tuple[int, ...]]) -> None:
    """A new worker on its way to the elastic function has no peers yet, and gets their sets there."""
    if not world.current().run.is_alone:
        calls = allgather_object((action, list(sets)), name="process sets")
        if other := next((index for index, call in enumerate(calls) if call != calls[0]), None):
            raise ValueError(
                f"the ranks disagree on process sets: 0 has {calls[0]}, {other} has {calls[other]}"
            )


def _dynamic_world() -> world.World:
    if not world.current().is_dynamic:
        raise ValueError(
            "Set HOROVOD_DYNAMIC_PROCESS_SETS=1 to allow adding or removing process sets after Horovod "
            'initialization, or call hvd.init(process_sets="dynamic").'
        )
    return world.current()


def _alike(field: str) -> list[Member]:
    here = world.current()
    return [member for member in here.members if getattr(member, field) == getattr(here.me, field)]


def _assumed(name: str) -> int | None:
    """What the agent has told a new worker that has met no one yet."""
    text = os.environ.get(f"HOROVOD_{name}")
    return int(text) if text and world.current().run.is_alone else None
