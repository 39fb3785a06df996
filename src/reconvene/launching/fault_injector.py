"""The caller's side of injected faults: it sends the signals, and keeps the time."""

import math
import signal
from collections.abc import Collection, Sequence
from typing import NamedTuple

from reconvene import log
from reconvene.launching.faults import Fault
from reconvene.launching.rank_handle import RankHandle
from reconvene.launching.rank_protocol import RankPhase, Reply

logger = log.get_logger(__name__)


class _Hold(NamedTuple):
    """A rank that a fault holds up."""

    until: float
    rank: RankHandle
    is_frozen: bool
    awaits_reply: bool


class FaultInjector:
    """Injects each of a run's faults once, and not again into a replacement."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        self.pending = dict(enumerate(faults))
        self._holds: list[_Hold] = []

    def planned_for(self, rank: RankHandle) -> tuple[int, ...]:
        """Returns the indices of the faults that have yet to strike this rank."""
        return tuple(index for index, fault in self.pending.items() if fault.rank == rank.local_rank)

    def act(self, ranks: Collection[RankHandle], elapsed: float) -> float:
        """Begins and ends what is due so long into the function, and returns when something is due next."""
        times = [math.inf]
        for rank in ranks:
            for index in self.planned_for(rank):
                at = self.pending[index].trigger.at
                if index == rank.due_fault:
                    self._strike(index, rank, elapsed)
                elif at is not None and at > elapsed:
                    times.append(at)
                elif at is not None and rank.phase is RankPhase.RUNNING and rank.is_alive:
                    self._strike(index, rank, elapsed)
        for hold in [hold for hold in self._holds if hold.until <= elapsed]:
            self._holds.remove(hold)
            if hold.is_frozen:
                hold.rank.signal(signal.SIGCONT)
            if hold.awaits_reply:
                hold.rank.send(Reply())
        return min(times + [hold.until for hold in self._holds])

    def kill_frozen(self) -> None:
        """Kills the ranks that a fault keeps frozen, as they would not hear SIGTERM."""
        for hold in self._holds:
            if hold.is_frozen:
                hold.rank.signal(signal.SIGKILL)

    def _strike(self, index: int, rank: RankHandle, elapsed: float) -> None:
        fault = self.pending.pop(index)
        logger.info("injecting %s", fault)
        if fault.signal:
            rank.signal(fault.signal)
        if fault.name == "kill" or fault.seconds == math.inf:
            rank.injected_fault = fault
        is_frozen = fault.signal == signal.SIGSTOP
        self._holds.append(_Hold(elapsed + fault.seconds, rank, is_frozen, index == rank.due_fault))
