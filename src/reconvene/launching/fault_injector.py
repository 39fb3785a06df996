"""The caller's side of injected faults: it sends the signals, and keeps the time."""

import math
import signal
from collections.abc import Collection, Sequence

from reconvene.launching.faults import Fault
from reconvene.launching.job import RankHandle
from reconvene.launching.rank_protocol import RankPhase


class FaultInjector:
    def __init__(self, faults: Sequence[Fault]) -> None:
        self.pending = dict(enumerate(faults))
        """Each strikes once in a run, and not again in a replacement."""
        self.struck: dict[RankHandle, Fault] = {}
        """The ranks that are meant to die or to stay frozen."""
        self._holds: list[tuple[float, RankHandle, Fault, bool]] = []

    def planned_for(self, rank: RankHandle) -> list[int]:
        return [number for number, fault in self.pending.items() if fault.rank == rank.local_rank]

    def is_frozen(self, rank: RankHandle) -> bool:
        return rank in self.struck and self.struck[rank].signal == signal.SIGSTOP

    def act(self, ranks: Collection[RankHandle], elapsed: float) -> float:
        """Returns the next time at which there is something to do."""
        times = [math.inf]
        for rank in ranks:
            for number in self.planned_for(rank):
                at = self.pending[number].moment.at
                if number == rank.calls_for:
                    self._strike(number, rank, elapsed)
                elif at is not None and at > elapsed:
                    times.append(at)
                elif at is not None and rank.phase is RankPhase.RUNNING and rank.is_alive:
                    self._strike(number, rank, elapsed)
        for hold in [hold for hold in self._holds if hold[0] <= elapsed]:
            self._holds.remove(hold)
            _, rank, fault, waits = hold
            if fault.signal == signal.SIGSTOP:
                rank.signal(signal.SIGCONT)
            if waits:
                rank.answer({})
        return min(times + [until for until, *_ in self._holds])

    def kill_frozen(self) -> None:
        """They would not hear SIGTERM."""
        held = [rank for _, rank, fault, _ in self._holds if fault.signal == signal.SIGSTOP]
        for rank in held:
            rank.signal(signal.SIGKILL)

    def _strike(self, number: int, rank: RankHandle, elapsed: float) -> None:
        fault, waits = self.pending.pop(number), number == rank.calls_for
        if fault.signal:
            rank.signal(fault.signal)
        if fault.name == "kill" or fault.seconds == math.inf:
            self.struck[rank] = fault
        self._holds.append((elapsed + fault.seconds, rank, fault, waits))
