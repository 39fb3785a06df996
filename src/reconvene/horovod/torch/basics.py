"""Starts and ends Horovod, and tells a worker its place in the job."""

import operator
import os
from collections.abc import Sequence
from typing import Any

from reconvene.horovod.common.process_sets import ProcessSet, register
from reconvene.horovod.common.util import is_iterable
from reconvene.horovod.core import timeline
from reconvene.horovod.core.world import current_world, has_world, start_world, stop_world
from reconvene.recovery.members import Member


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Joins the job. Every rank calls it before any operation, and a second call does nothing.

    Args:
        comm: The ranks that take part, if not all do.
        process_sets: The sets to register, or "dynamic" to allow `add_process_set` later.

    Raises:
        ValueError: This rank is not in `comm`, or the sets are duplicates or differ between ranks.
    """
    if has_world():
        return
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets={process_sets!r}: expected a list of ProcessSet, or "dynamic"')
    if not (comm is None or is_iterable(comm)):
        raise ValueError("comm takes a list of ranks; there is no MPI here")
    if isinstance(process_sets, str):  # As in Horovod, this outlasts a shutdown.
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
    subset = () if comm is None else tuple(sorted(map(operator.index, comm)))
    start_world(subset or None, is_dynamic=os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS") == "1")
    if isinstance(process_sets, str) or not process_sets:
        return
    try:
        register([each for each in process_sets if each.slots is not None], are_slots=True)
    except ValueError:
        stop_world()
        raise


def shutdown() -> None:
    """Fails the operations in flight, and forgets the process sets. `init` may be called again."""
    stop_world()


def is_initialized() -> bool:
    """Tells whether `init` has been called, and `shutdown` has not since."""
    return has_world()


def rank() -> int:
    """Returns this worker's rank, which may change at a reset."""
    return current_world().rank


def size() -> int:
    """Returns how many workers take part now."""
    return len(current_world().members)


def local_rank() -> int:
    """Returns this worker's number on its host. It keeps that for life, as it has chosen its GPU by it."""
    world = current_world()
    return world.runtime.me.local_rank if world.subset is None else _with_same("host").index(world.me)


def local_size() -> int:
    """Returns how many workers are on this host."""
    return _assumed("LOCAL_SIZE") or len(_with_same("host"))


def cross_rank() -> int:
    """Returns this worker's number among those that have its local rank."""
    assumed = _assumed("CROSS_RANK")
    return _with_same("local_rank").index(current_world().me) if assumed is None else assumed


def cross_size() -> int:
    """Returns how many workers have this one's local rank."""
    return _assumed("CROSS_SIZE") or len(_with_same("local_rank"))


def is_homogeneous() -> bool:
    """Tells whether all hosts have equally many workers."""
    hosts = [member.host for member in current_world().members]
    return len({hosts.count(host) for host in set(hosts)}) == 1


def gloo_enabled() -> bool:
    """Returns True, since operations are always matched over Gloo."""
    return True


def mpi_enabled() -> bool:
    """Returns False, since there is no MPI here."""
    return False


def mpi_threads_supported() -> bool:
    """Raises ValueError, as Horovod does without MPI."""
    raise ValueError("Horovod MPI is not enabled; there is no MPI here, so check hvd.mpi_enabled() first")


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Starts writing rank 0's operations to a trace for Chrome or Perfetto. `mark_cycles` has no effect."""
    if rank() == 0:
        timeline.start(file_path)


def stop_timeline() -> None:
    """Completes and closes the trace, if one is being written."""
    current_world()  # It raises before `init`.
    timeline.stop()


def _with_same(field: str) -> list[Member]:
    world = current_world()
    return [member for member in world.members if getattr(member, field) == getattr(world.me, field)]


def _assumed(name: str) -> int | None:
    """Returns the agent's value of a HOROVOD_ variable in a new worker that has no peers to count yet."""
    text = os.environ.get(f"HOROVOD_{name}")
    return int(text) if text and current_world().runtime.has_placeholder_group else None
