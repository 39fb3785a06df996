"""What `hvd.init` sets up: this rank's place, the process sets, and an engine for each that is used."""

import atexit
import collections
import itertools
import os
import sys
from collections.abc import Sequence

import torch.distributed as dist

from reconvene.horovod.core import stall_check, timeline
from reconvene.horovod.core.engine import Engine, Operation
from reconvene.horovod.core.groups import Lanes
from reconvene.horovod.core.negotiation import Kind, Request
from reconvene.recovery import backends, placeholder_group, runtime, set_table
from reconvene.recovery.members import Member

# A set names slots, so that it outlives its workers. None is everyone.
Slots = tuple[int, ...] | None

_inits: collections.Counter[int] = collections.Counter()
_abandoned: list[object] = []


class World:
    def __init__(self, subset: Slots, *, is_dynamic: bool) -> None:
        self.run = runtime.current()
        self.is_dynamic = is_dynamic
        self.subset = subset
        self.sets: dict[int, tuple[int, ...]] = {}
        """By id."""
        self.declared: set[tuple[int, ...]] = set()
        """Since the workers last changed."""
        self.stands_for_rank_0: int | None = None
        """While a state is synchronised: the rank that has the latest."""
        self._stall_check = stall_check.from_environment()
        self._engines: dict[Slots, Engine] = {}
        self._removals: collections.Counter[Slots] = collections.Counter()
        self._lanes: Lanes | None = None
        self._former_lanes: Lanes | None = None
        self._number = _inits[self.run.generation]
        self._generation = self.run.generation
        _inits[self._generation] += 1

    @property
    def members(self) -> list[Member]:
        return [each for each in self.run.members if self.subset is None or each.slot in self.subset]

    @property
    def me(self) -> Member:
        return self.run.members[dist.get_rank()]

    @property
    def rank(self) -> int:
        return dist.get_rank() if self.subset is None else self.members.index(self.me)

    def ranks_of(self, slots: Slots) -> list[int]:
        """Of its living members, as Horovod counts them."""
        members = [each._replace(rank=rank) for rank, each in enumerate(self.members)]
        return (
            [m.rank for m in members]
            if slots is None
            else set_table.ranks_by_label(slots, members).get("", [])
        )

    def in_torch(self, ranks: Sequence[int]) -> list[int]:
        members = self.members
        return [members[rank].rank for rank in ranks]

    def id_of(self, slots: Slots) -> int | None:
        return 0 if slots is None else next((id for id, each in self.sets.items() if each == slots), None)

    def add(self, slots: tuple[int, ...]) -> None:
        self.declared.add(slots)
        if self.id_of(slots) is None:
            self.sets[next(id for id in itertools.count(1) if id not in self.sets)] = slots

    def remove(self, slots: tuple[int, ...]) -> None:
        self.sets = {id: each for id, each in self.sets.items() if each != slots}
        self.declared.discard(slots)
        self._removals[slots] += 1
        if engine := self._engines.pop(slots, None):
            engine.stop()

    def engine(self, slots: Slots, operation: str) -> Engine:
        if engine := self._engines.get(slots):
            return engine
        if self.run.is_alone:
            placeholder_group.refuse(f"hvd.{operation}", "@hvd.elastic.run")
        if self.id_of(slots) is None:
            raise ValueError("that process set is not registered; see hvd.init and hvd.add_process_set")
        if self.rank not in (ranks := self.ranks_of(slots)):
            raise ValueError(f"rank {self.rank} is not in the process set {ranks}; check .included() first")
        with self.run.changed:  # Hooks call this from autograd's threads.
            if self._lanes is None:
                self._open_lanes()
            assert self._lanes
            name = f"{slots}/{self._removals[slots]}"
            if slots not in self._engines:
                members = self.in_torch(ranks)
                self._engines[slots] = Engine(name, members, self._lanes, self.run, self._stall_check)
        return self._engines[slots]

    def connect(self) -> None:
        """While all ranks are known to be here. Later, one that has exited would be waited for in vain."""
        if not self.run.is_alone:
            ours = (each for each in (None, *self.sets.values()) if self.rank in self.ranks_of(each))
            for slots in [each for each in ours if each not in self._engines]:
                engine = self.engine(slots, "init")
                engine.wait(engine.submit(Operation(Request(Kind.BARRIER, "connect"))))

    def close(self) -> None:
        """No step needs a peer."""
        engines, self._engines = list(self._engines.values()), {}
        lanes, self._lanes = self._lanes, None
        for engine in engines:
            engine.stop()
        if lanes and (any(engine.is_busy for engine in engines) or self.run.has_ended or _is_failing()):
            lanes.cut()
        _abandoned.extend(engine for engine in engines if not engine.join())
        self._former_lanes = lanes or self._former_lanes
        self._removals.clear()

    def _open_lanes(self) -> None:
        if self._former_lanes:  # By now every peer has left them too.
            self._former_lanes.release()
        if self._generation != self.run.generation:
            self._generation, self._number = self.run.generation, _inits[self.run.generation]
            _inits[self._generation] += 1
        self._lanes = Lanes(f"horovod/{self._number}", self.run)
        self.run.before_teardown(self.close)


_world: World | None = None
_pid = 0


def is_started() -> bool:
    return _world is not None


def current() -> World:
    if _world is None:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return _world


def start(subset: Slots, *, is_dynamic: bool) -> World:
    global _world, _pid
    runtime.init(backends.GLOO)  # NCCL would start CUDA before the script has chosen its visible devices.
    if subset is not None and runtime.slot() not in subset:
        raise ValueError(f"rank {dist.get_rank()} is not among the ranks in comm={list(subset)}")
    _world, _pid = World(subset, is_dynamic=is_dynamic), os.getpid()
    atexit.unregister(stop)
    atexit.register(stop)  # After the runtime's, so that it runs before it.
    if (path := os.environ.get("HOROVOD_TIMELINE")) and path != "DYNAMIC" and _world.rank == 0:
        timeline.start(path)
    _world.connect()
    return _world


def stop() -> None:
    global _world
    world, _world = _world, None
    if world and os.getpid() == _pid:
        world.close()
        timeline.stop()


def _is_failing() -> bool:
    return hasattr(sys, "last_value")
