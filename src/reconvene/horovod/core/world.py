"""What `hvd.init` sets up: this rank's place, the process sets, and an engine for each set that is used."""

import atexit
import collections
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from reconvene import log
from reconvene.horovod.core import collectives, stall_check, timeline
from reconvene.horovod.core.engine import Engine, Operation
from reconvene.horovod.core.groups import GROUP_TIMEOUT, PrivateGroups
from reconvene.horovod.core.negotiation import Kind, RankRequest
from reconvene.recovery import backends, placeholder_group, runtime, startup
from reconvene.recovery.members import Member

logger = log.get_logger(__name__)

# A set names slots, so that it outlives its workers. None is the global set.
Slots = tuple[int, ...] | None

# Each `hvd.init` of a generation has a number, which keeps its keys apart in the store.
_init_numbers: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
# These are never freed, since freeing a group waits for its operations.
_stuck_engines: list[Engine] = []


class World:
    """The workers that take part in one `hvd.init`. Its ranks are torch's, unless `subset` names slots."""

    def __init__(self, subset: Slots, *, is_dynamic: bool) -> None:
        self.runtime = runtime.current()
        self.pid = os.getpid()
        self.is_dynamic = is_dynamic
        self.subset = subset
        self.sets: dict[int, tuple[int, ...]] = {}
        """The slots of each registered process set, by its id."""
        self.declared: set[tuple[int, ...]] = set()
        """The sets that the script has added since the workers last changed."""
        self.donor: int | None = None
        """The rank with the latest commit, while a state is synchronised."""
        self._stall_check = stall_check.from_environment()
        self._engines: dict[Slots, Engine] = {}
        self._removals: collections.Counter[Slots] = collections.Counter()
        """How often each set was removed, so that one which is added again has new keys in the store."""
        self._groups: PrivateGroups | None = None
        self._former_groups: PrivateGroups | None = None
        self._generation = self.runtime.generation
        self._number = next(_init_numbers[self._generation])

    @property
    def members(self) -> list[Member]:
        """The living workers, in the order of Horovod's ranks."""
        return [each for each in self.runtime.members if self.subset is None or each.slot in self.subset]

    @property
    def me(self) -> Member:
        """This worker's entry among the members."""
        return self.runtime.members[dist.get_rank()]

    @property
    def rank(self) -> int:
        """This worker's rank, as Horovod counts."""
        return dist.get_rank() if self.subset is None else self.members.index(self.me)

    def ranks_of(self, slots: Slots) -> list[int]:
        """Returns the ranks of a set's living members, as Horovod counts."""
        return [rank for rank, member in enumerate(self.members) if slots is None or member.slot in slots]

    def root(self, root_rank: int, slots: Slots = None) -> int:
        """Returns the rank that a broadcast comes from. While a state is synchronised, 0 means the donor."""
        return self.donor if self.donor is not None and root_rank == 0 and slots is None else root_rank

    def id_of(self, slots: Slots) -> int | None:
        """Returns a set's id, or None unless it is registered."""
        return 0 if slots is None else next((id for id, each in self.sets.items() if each == slots), None)

    def add(self, slots: tuple[int, ...]) -> None:
        """Registers a set under the lowest free id, unless it has one."""
        self.declared.add(slots)
        if self.id_of(slots) is None:
            self.sets[next(id for id in itertools.count(1) if id not in self.sets)] = slots

    def remove(self, slots: tuple[int, ...]) -> None:
        """Forgets a set, and fails its operations in flight."""
        self.sets = {id: each for id, each in self.sets.items() if each != slots}
        self.declared.discard(slots)
        self._removals[slots] += 1
        if engine := self._engines.pop(slots, None):
            engine.stop()

    def engine(self, slots: Slots, caller: str) -> Engine:
        """Returns a set's engine, which it starts if need be. An error names the function `caller`."""
        if engine := self._engines.get(slots):
            return engine
        if self.runtime.has_placeholder_group:
            placeholder_group.refuse(f"hvd.{caller}", "@hvd.elastic.run")
        if self.id_of(slots) is None:
            raise ValueError("that process set is not registered; see hvd.init and hvd.add_process_set")
        if self.rank not in (ranks := self.ranks_of(slots)):
            raise ValueError(f"rank {self.rank} is not in the process set {ranks}; check .included() first")
        with self.runtime.changed:  # Hooks call this from autograd's threads.
            groups = self._groups or self._open_groups()
            if slots not in self._engines:
                name = f"{slots}/{self._removals[slots]}"
                torch_ranks = [each.rank for each in self.members if slots is None or each.slot in slots]
                self._engines[slots] = Engine(name, torch_ranks, groups, self.runtime, self._stall_check)
        return self._engines[slots]

    def connect(self) -> None:
        """Connects this rank's sets while all ranks are here. Later it could wait for one that has exited."""
        if self.runtime.has_placeholder_group:
            return
        for slots in (None, *self.sets.values()):
            if self.rank in self.ranks_of(slots) and slots not in self._engines:
                engine = self.engine(slots, "init")
                engine.wait(engine.submit(Operation(RankRequest(Kind.BARRIER, "connect"))))

    def gather(self, value: object, name: str) -> list[Any]:
        """Returns every rank's value, through an allgather of this name."""
        data = collectives.pickled(value)
        tensors = [torch.tensor([len(data)], device="cpu"), data]
        request = RankRequest(Kind.ALLGATHER, name, collectives.describe(tensors))
        engine = self.engine(None, Kind.ALLGATHER)
        lengths, joined = engine.wait(engine.submit(Operation(request, tensors)))
        return [collectives.unpickled(piece) for piece in joined.split(lengths.tolist())]

    def close(self) -> None:
        """Stops all engines. Nothing here waits for a peer, which may be dead."""
        engines, self._engines = list(self._engines.values()), {}
        groups, self._groups = self._groups, None
        for engine in engines:
            engine.stop()
        is_failing = hasattr(sys, "last_value")  # Python sets it at an uncaught exception.
        if groups and (any(engine.is_busy for engine in engines) or self.runtime.has_ended or is_failing):
            logger.info("aborting Horovod's groups")
            groups.abort()
        _stuck_engines.extend(engine for engine in engines if not engine.join())
        self._former_groups = groups or self._former_groups
        self._removals.clear()

    def _open_groups(self) -> PrivateGroups:
        if self._former_groups:  # By now every peer has left them too.
            self._former_groups.release()
        if self._generation != self.runtime.generation:
            self._generation = self.runtime.generation
            self._number = next(_init_numbers[self._generation])
        self._groups = groups = PrivateGroups(f"horovod/{self._number}", self.runtime)
        self.runtime.before_teardown(self.close)
        return groups


_world: World | None = None


def has_world() -> bool:
    """Tells whether this process is between `hvd.init` and `hvd.shutdown`."""
    return _world is not None


def current_world() -> World:
    """Returns the world of the last `hvd.init`. Raises ValueError if there is none."""
    if _world is None:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return _world


def start_world(subset: Slots, *, is_dynamic: bool) -> None:
    """Joins the job, and connects the global process set."""
    global _world
    has_own_timeout = runtime.is_started()
    startup.init(backends.GLOO)  # NCCL would start CUDA before the script has chosen its visible devices.
    runtime.current().update_status(may_become_rank_0=True)
    if not has_own_timeout:
        runtime.current().update_status(timeout=GROUP_TIMEOUT.total_seconds())
    if subset is not None and startup.slot() not in subset:
        raise ValueError(f"rank {dist.get_rank()} is not among the ranks in comm={list(subset)}")
    _world = World(subset, is_dynamic=is_dynamic)
    atexit.unregister(stop_world)
    atexit.register(stop_world)  # After the runtime's, so that it runs before it.
    if (path := os.environ.get("HOROVOD_TIMELINE")) and path != "DYNAMIC" and _world.rank == 0:
        timeline.start(path)
    _world.connect()


def stop_world() -> None:
    """Closes the world, if there is one. A forked child only forgets it."""
    global _world
    world, _world = _world, None
    if world and world.pid == os.getpid():
        world.close()
        timeline.stop()
