"""The collectives that ranks have lately begun, and the first of them on which the ranks differ."""

import contextlib
import itertools
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from reconvene.constants import DDP_BACKWARD, DESTRUCTION

# These bound the coordinator's work to a fraction of a second. Equal logs count as one.
MAX_LOGS, MAX_LOG_BYTES = 512, 128 * 1024
MAX_IN_BACKWARD = 1024  # Of one log.
MAX_WAITS = 64


class Collective(Struct, frozen=True, array_like=True, gc=False):
    """One rank's call of a collective. A fact that is empty need not be the same on all ranks."""

    number: int  # How many its group had made before.
    group: str
    members: str  # The group's ranks as `0:8:2` or `0,1,5`, unless that is too long.
    operation: str
    dtype: str
    size: str
    shape: str
    root: str
    place: str
    source: str

    @property
    def facts(self) -> tuple[str, str, str, str]:
        """Returns what the ranks must agree on."""
        return self.operation, self.dtype, self.size, self.root

    def involves(self, rank: int) -> bool:
        """Tells whether this rank is known to be in the collective's group."""
        if steady := re.fullmatch(r"(\d{1,9}):(\d{1,9}):([1-9]\d{0,8})", self.members):
            return rank in range(*map(int, steady.groups()))
        return str(rank) in self.members.split(",")

    def __str__(self) -> str:
        tensor = f" of {self.dtype}{self.shape}" if self.dtype else ""
        root = f" with root {self.root}" if self.root else ""
        return f"{self.operation}{tensor}{root}" + (f" at {self.place}" if self.place else "")


class RankLog(Struct, frozen=True, array_like=True, gc=False):
    """One rank's latest collectives."""

    rank: int
    local_rank: int
    host: str
    pid: int
    packed: bytes


class Party(NamedTuple):
    """Ranks whose logs are equal, with their call of one collective."""

    logs: Sequence[RankLog]
    call: Collective
    history: Sequence[Collective]


Side = list[Party]
"""The ranks that agree with each other on that collective."""

_Key = tuple[str, int]


def pack(records: Iterable[tuple[int, str]]) -> bytes:
    """Compresses the calls that a status file has as numbers and tab-separated fields."""
    count = len(Collective.__struct_fields__) - 1
    calls = [(number, *(text.split("\t", count - 1) + [""] * count)[:count]) for number, text in records]
    return zlib.compress(msgspec.msgpack.encode(calls))


def unpack(packed: bytes) -> list[Collective]:
    """Returns the calls that were packed, the oldest first, or none if these bytes are damaged."""
    # Membership is pure, and so has no debug log.
    with contextlib.suppress(zlib.error, msgspec.DecodeError, UnicodeDecodeError):  # noqa: TID251
        data = zlib.decompressobj().decompress(packed, MAX_LOG_BYTES)
        return msgspec.msgpack.decode(data, type=list[Collective])
    return []


def ranks_of(side: Side) -> list[int]:
    """Returns a side's ranks in order."""
    return sorted(each.rank for party in side for each in party.logs)


def first_mismatch(
    logs: Iterable[RankLog], *, blocked: Collection[int] = (), lingering: Collection[int] = ()
) -> list[Side]:
    """Returns the sides of the first collective that ranks have made differently, the odd one first.

    The `blocked` ranks are in a collective or have failed in one. The `lingering` ones live on without that.
    """
    alike: dict[tuple[bytes, bool, bool], list[RankLog]] = {}
    for each in sorted(logs, key=lambda each: each.rank):
        alike.setdefault((each.packed, each.rank in blocked, each.rank in lingering), []).append(each)
    made: dict[_Key, Side] = {}
    waits: dict[_Key, Side] = {}
    gone: Side = []
    for (packed, is_blocked, is_lingering), same in itertools.islice(alike.items(), MAX_LOGS):
        history = unpack(packed)
        calls = {(call.group, call.number): call for call in _with_backward(history, is_blocked)}
        for key, call in calls.items():
            made.setdefault(key, []).append(Party(same, call, history))
        if is_lingering and history and history[-1].operation == DESTRUCTION:
            gone.append(Party(same, history[-1], history))
        elif is_blocked and calls:
            waits.setdefault(key, []).append(Party(same, call, history))
    for party in gone:
        for key in _missed(party.history, made):
            made[key].append(party)
    unequal = (key for key, side in made.items() if len({party.call.facts for party in side}) > 1)
    if (first := min(unequal, key=lambda key: (key[1], key[0]), default=None)) is None:
        return sorted(_deadlocked(waits), key=_usualness)
    sides: dict[object, Side] = {}
    for party in made[first]:
        sides.setdefault(party.call.facts, []).append(party)
    return sorted(sides.values(), key=_usualness)


def _with_backward(history: Sequence[Collective], is_blocked: bool) -> Iterator[Collective]:
    """Yields a rank's calls, with DistributedDataParallel's mark once for each collective that it stands for.

    Those are made in C++, and show as a gap in the numbers. After the last mark there is no gap to see, so a
    rank that is blocked is taken to make as many as in its step before.
    """
    marks: dict[str, Collective] = {}
    gaps: dict[tuple[str, str], int] = {}
    calls = [call for call in history if call.operation != DESTRUCTION]
    # Those of the latest steps matter, and a large model has hundreds in each.
    oldest = {call.group: call.number - MAX_IN_BACKWARD for call in calls}
    for call in calls:
        if mark := marks.pop(call.group, None):
            gaps[mark.group, mark.place] = call.number - mark.number
            yield from _repeated(mark, max(mark.number, oldest[mark.group]), call.number)
        if call.operation == DDP_BACKWARD:
            marks[call.group] = call
        else:
            yield call
    if is_blocked and calls and (last := calls[-1]).operation == DDP_BACKWARD:
        yield from _repeated(last, last.number, last.number + gaps.get((last.group, last.place), 1))


def _repeated(mark: Collective, start: int, stop: int) -> Iterator[Collective]:
    return (replace(mark, number=number) for number in range(start, stop)[:MAX_IN_BACKWARD])


def _missed(history: Sequence[Collective], made: dict[_Key, Side]) -> list[_Key]:
    """Returns the collectives that others have begun after a rank's last, in each group of its log."""
    last = {call.group: call for call in history}

    def is_missed(group: str, number: int) -> bool:
        if (own := last.get(group)) is None:
            return False
        if own.operation != DDP_BACKWARD:
            return number > own.number
        # Its last backward pass has made some too, up to the next call that a peer has noted.
        peers = made[group, number][0].history
        return number >= own.number and any(
            own.number < each.number <= number for each in peers if each.group == group
        )

    return [key for key in made if is_missed(*key)]


def _deadlocked(waits: dict[_Key, Side]) -> list[Side]:
    """Returns the ranks that wait in two groups' collectives, if each of the two needs one of the others."""

    def holds_up(side: Side, other: Side) -> bool:
        call = other[0].call
        return any(
            call.involves(each.rank)
            for party in side
            if not any(own.group == call.group and own.number >= call.number for own in party.history)
            for each in party.logs
        )

    for one, other in itertools.combinations(sorted(waits.values(), key=len)[:MAX_WAITS], 2):
        if one[0].call.group != other[0].call.group and holds_up(one, other) and holds_up(other, one):
            return [one, other]
    return []


def _usualness(side: Side) -> tuple[int, bool, int]:
    """Returns a key by which the odd side is lowest. Of two ranks, it is the one whose call is new to it."""
    logs, call, history = side[0]
    earlier = (each for each in history if each.group == call.group and each.number < call.number)
    is_habit = any((each.facts, each.place) == (call.facts, call.place) for each in earlier)
    return len(ranks_of(side)), is_habit, -logs[0].rank
