"""The collectives that ranks have lately begun, and the first of them on which the ranks differ."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from reconvene import log
from reconvene.constants import DDP_BACKWARD, DESTRUCTION

MAX_UNPACKED = 8 * 1024 * 1024  # Of one node's logs.
MAX_PACKED = 256 * 1024
MAX_IN_ONE_BACKWARD = 4096


class Collective(Struct, frozen=True, array_like=True, gc=False):
    """One rank's call of a collective. A fact that is empty need not be the same on all ranks."""

    number: int  # How many its group had made before.
    group: str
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

    def __str__(self) -> str:
        tensor = f" of {self.dtype}{self.shape}" if self.size or self.operation == "all_to_all" else ""
        root = f" with root {self.root}" if self.root else ""
        return f"{self.operation}{tensor}{root}" + (f" at {self.place}" if self.place else "")


class RankLog(Struct, frozen=True, array_like=True):
    """One rank's latest collectives, the oldest first."""

    rank: int
    local_rank: int
    host: str
    pid: int
    calls: tuple[Collective, ...]


Side = list[tuple[RankLog, Collective]]
"""Ranks that agree with each other, and the call that each has made."""


def parse(records: Iterable[tuple[int, str]]) -> tuple[Collective, ...]:
    """Returns the calls that a status file has as numbers and tab-separated fields."""
    count = len(Collective.__struct_fields__) - 1
    return tuple(
        Collective(number, *(text.split("\t", count - 1) + [""] * count)[:count]) for number, text in records
    )


def pack(logs: Sequence[RankLog]) -> bytes:
    """Returns a node's logs compressed, or nothing if they are empty or too large to send."""
    packed = zlib.compress(msgspec.msgpack.encode(logs)) if any(each.calls for each in logs) else b""
    return packed if len(packed) <= MAX_PACKED else b""


def unpack(packed: bytes) -> list[RankLog]:
    """Returns the logs that `pack` was given, or none if these bytes are damaged."""
    with log.suppress(zlib.error, msgspec.DecodeError, UnicodeDecodeError):
        if packed:
            data = zlib.decompressobj().decompress(packed, MAX_UNPACKED)
            return msgspec.msgpack.decode(data, type=list[RankLog])
    return []


def first_mismatch(
    logs: Iterable[RankLog], *, blocked: Collection[int], lingering: Collection[int]
) -> list[Side]:
    """Returns the sides of the first collective that ranks have made differently, the odd one first.

    The `blocked` ranks are in a collective or have failed in one. The `lingering` ones live on without that.
    """
    made: dict[tuple[str, int], Side] = {}
    gone = []
    for each in sorted(logs, key=lambda each: each.rank):
        calls = {(call.group, call.number): call for call in _with_backward(each, each.rank in blocked)}
        for key, call in calls.items():
            made.setdefault(key, []).append((each, call))
        if each.calls and each.calls[-1].operation == DESTRUCTION and each.rank in lingering:
            gone.append(each)
    for each in gone:
        for group, number in _missed(each, made):
            made[group, number].append((each, each.calls[-1]))
    unequal = (key for key, side in made.items() if len({call.facts for _, call in side}) > 1)
    if (first := min(unequal, key=lambda key: (key[1], key[0]), default=None)) is None:
        return []
    sides: dict[object, Side] = {}
    for each, call in made[first]:
        sides.setdefault(call.facts, []).append((each, call))
    return sorted(sides.values(), key=lambda side: (len(side), _is_habit(*side[0]), -side[0][0].rank))


def _with_backward(rank: RankLog, is_blocked: bool) -> Iterator[Collective]:
    """Yields a rank's calls, with DistributedDataParallel's mark once for each collective that it stands for.

    Those are made in C++, and show as a gap in the numbers. After the last mark there is no gap to see, so a
    rank that is blocked is taken to make as many as in its step before.
    """
    marks: dict[str, Collective] = {}
    gaps: dict[tuple[str, str], int] = {}
    for call in rank.calls:
        if mark := marks.pop(call.group, None):
            gaps[mark.group, mark.place] = call.number - mark.number
            yield from _repeated(mark, call.number - mark.number)
        if call.operation == DDP_BACKWARD:
            marks[call.group] = call
        elif call.operation != DESTRUCTION:
            yield call
    last = next((call for call in reversed(rank.calls) if call.operation != DESTRUCTION), None)
    if is_blocked and last and last.operation == DDP_BACKWARD:
        yield from _repeated(last, gaps.get((last.group, last.place), 1))


def _repeated(mark: Collective, times: int) -> Iterator[Collective]:
    return (replace(mark, number=mark.number + each) for each in range(min(times, MAX_IN_ONE_BACKWARD)))


def _missed(rank: RankLog, made: Collection[tuple[str, int]]) -> list[tuple[str, int]]:
    """Returns the collectives that others have begun in this rank's groups after its last."""
    last = {call.group: call for call in rank.calls}
    ends = {group: call.number for group, call in last.items()}
    for group in (group for group, call in last.items() if call.operation == DDP_BACKWARD):
        # Its last backward pass has made collectives too, up to the next that Python has seen.
        marks = (number for each, number in made if each == group and number >= ends[group])
        ends[group] = min(marks, default=ends[group])
    return [(group, number) for group, number in made if number > ends.get(group, number)]


def _is_habit(rank: RankLog, call: Collective) -> bool:
    """Tells whether a rank has made the same call before. Of two ranks, the other is then the odd one."""
    earlier = (each for each in rank.calls if each.group == call.group and each.number < call.number)
    return any((each.facts, each.place) == (call.facts, call.place) for each in earlier)
