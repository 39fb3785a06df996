"""What has happened to a job and to its hosts: the generations, the failures and the stalls."""

import copy
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from reconvene.diagnosis import advice
from reconvene.diagnosis.events import Cause, Generation, Summary
from reconvene.membership.model import FailureKind
from reconvene.text import as_shown

MAX_REASONS = 20


class Incident(Struct, frozen=True, omit_defaults=True):
    """A failure, a stall or a change of the members."""

    number: int
    at: float
    since: float
    """When the job last made progress before it."""
    generation: int
    reasons: tuple[str, ...]
    """What has happened, and what has followed."""
    cause: Cause | None = None
    host: str = ""
    """This and the rank are those to blame, if any are."""
    rank: int | None = None
    worker: int | None = None
    """Which of that host's workers it is."""
    stacks: str = ""
    until: float = 0.0
    """This and `lost` follow from the spans, and are only set in a timeline."""
    lost: float = 0.0
    cause_at: int = 0
    """Which of the reasons tells of the cause. A stall may have come before it."""

    @property
    def reason(self) -> str:
        """Returns the reason that says most."""
        return self.reasons[self.cause_at]


class GenerationSpan(Struct, frozen=True, array_like=True):
    """When a generation has run. It has no end while it does."""

    start: float
    end: float | None
    number: int
    workers: int


class Stay(Struct, frozen=True, array_like=True):
    """A period in which a host had so many workers in the job. It has no end while that lasts."""

    start: float
    end: float | None
    workers: int


class IncidentList:
    """A job's incidents, generations and hosts. It counts those that were dropped from the log too."""

    def __init__(self) -> None:
        self.listed: list[Incident] = []
        self.count = 0
        self.generation: Generation | None = None
        self.generations: list[GenerationSpan] = []
        self.dropped_generations = 0
        self.earlier_restarts = 0
        self.last_failure: tuple[str, float] | None = None
        """Its reason and its time."""
        self.stays: dict[str, tuple[Stay, ...]] = {}
        self._dropped_failures = Counter[str]()
        self._workers: dict[str, int] = {}

    @property
    def failures(self) -> Counter[str]:
        """Returns for how many incidents each host is to blame."""
        return self._dropped_failures + Counter(each.host for each in self.listed if each.host)

    def copy(self) -> "IncidentList":
        """Returns one whose incidents can change without changing these."""
        other = copy.copy(self)
        other.listed = self.listed.copy()
        return other

    def add_summary(self, summary: Summary) -> None:
        """Counts what was dropped."""
        self.count += summary.incidents
        self.dropped_generations += summary.generations
        self.earlier_restarts += summary.restarts
        self._dropped_failures += summary.failures
        if failure := summary.last_failure:
            self.last_failure = (failure[0], summary.at - failure[1])

    def forget(self, summary: Summary) -> None:
        """Keeps only the counts of what this summary stands for, but always the last incident."""
        dropped = [each for each in self.listed[:-1] if each.number < summary.incidents]
        self._dropped_failures += Counter(each.host for each in dropped if each.host)
        del self.listed[: len(dropped)]
        del self.generations[: summary.generations - self.dropped_generations]
        self.dropped_generations = summary.generations
        for host, stays in list(self.stays.items()):
            self.stays[host] = tuple(each for each in stays if each.end is None or each.end > summary.at)
            if not self.stays[host]:
                del self.stays[host]

    def begin_generation(self, generation: Generation) -> None:
        """Notes a generation, and which hosts have come and gone for it."""
        earlier, self.generation = self.generation, generation
        if earlier and (earlier.run != generation.run or earlier.number >= generation.number):
            self.earlier_restarts += earlier.restarts
        workers: dict[str, int] = {}
        for node in generation.nodes:
            if node.workers:
                workers[node.host] = workers.get(node.host, 0) + node.workers
        if workers != self._workers:
            ended = self.generations[-1].end if self.generations else None
            for host, _ in self._workers.items() - workers.items():
                self._end_stay(host, generation.at if ended is None or host in workers else ended)
            for host, count in workers.items() - self._workers.items():
                self.stays[host] = (*self.stays.get(host, ()), Stay(generation.at, None, count))
            self._workers = workers
        self.generations.append(GenerationSpan(generation.at, None, generation.number, sum(workers.values())))

    def end_generation(self, at: float) -> None:
        """Notes that the generation has ended."""
        self.generations[-1] = replace(self.generations[-1], end=at)

    def open(self, at: float, since: float, reason: str) -> None:
        """Begins an incident."""
        number = self.generation.number if self.generation else 0
        self.listed.append(Incident(self.count, at, min(since, at), number, (as_shown(reason),)))
        self.count += 1

    def add_reason(self, reason: str) -> None:
        """Adds what has followed to the last incident. Beyond a limit, it takes the place of the latest."""
        last = self.listed[-1]
        if (reason := as_shown(reason)) not in last.reasons:
            self.listed[-1] = replace(last, reasons=(*last.reasons[: MAX_REASONS - 1], reason))

    def blame(self, host: str, rank: int | None, stacks: str = "") -> None:
        """Says who is behind the last incident."""
        worker, before = None, 0
        for node in self.generation.nodes if self.generation and rank is not None else ():
            if node.host == host:
                if rank is not None and 0 <= rank - node.first_rank < node.workers:
                    worker = before + rank - node.first_rank
                before += node.workers
        last = self.listed[-1]
        stacks = as_shown(stacks) or last.stacks
        self.listed[-1] = replace(last, host=host, rank=rank, worker=worker, stacks=stacks)

    def add_cause(self, at: float, cause: Cause) -> None:
        """Gives the last incident the cause that its last reason tells of."""
        last = self.listed[-1]
        self.listed[-1] = replace(last, cause=readable(cause), cause_at=len(last.reasons) - 1)
        self.last_failure = (last.reasons[-1], at)
        if is_blamed(cause):
            self.blame(cause.host, cause.rank)
        if cause.kind == FailureKind.NODE_LOST and self._workers.pop(cause.host, 0):
            self._end_stay(cause.host, at)

    def _end_stay(self, host: str, at: float) -> None:
        *earlier, last = self.stays[host]
        self.stays[host] = (*earlier, replace(last, end=at))


def is_blamed(cause: Cause) -> bool:
    """Tells whether a failure is its host's. A hang in which no rank stands out is no host's."""
    return cause.rank is not None or cause.kind != FailureKind.HANG


def readable(cause: Cause) -> Cause:
    """Returns a cause without the codes that were meant for a terminal, and with advice for a lost node."""
    is_lost = cause.kind == FailureKind.NODE_LOST
    remedy = cause.advice or (advice.FOR_LOST_NODE.format(host=cause.host) if is_lost else "")
    return replace(cause, detail=as_shown(cause.detail), others=as_shown(cause.others), advice=remedy)
