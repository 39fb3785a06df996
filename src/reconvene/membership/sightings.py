"""Where ranks stand, with identical stacks folded into one, and which of them is the odd one out."""

import enum
import textwrap
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from reconvene.membership.model import Value
from reconvene.membership.wording import count, rank_list

MAX_PER_NODE = 16
MAX_SHOWN = 6


class Doing(enum.StrEnum):
    """The most suspicious first."""

    RAISED = enum.auto()
    """It has an uncaught exception, and has yet to exit."""
    FROZEN = enum.auto()
    BUSY = enum.auto()
    EXITED = enum.auto()
    WAITING = enum.auto()
    """In a collective."""
    UNSEEN = enum.auto()


_WORDS = {
    Doing.RAISED: "raised an exception, but did not exit",
    Doing.FROZEN: "stopped by a signal",
    Doing.BUSY: "not in a collective",
    Doing.EXITED: "exited with code 0",
    Doing.WAITING: "waiting in a collective",
    Doing.UNSEEN: "no stack",
}


class Sighting(Value, frozen=True):
    ranks: tuple[int, ...]
    doing: Doing
    stack: str
    """Of the main thread, or why there is none."""
    host: str
    local_rank: int
    pid: int
    """These four are of the first rank."""
    holds_gil: bool = False


def fold(sightings: Iterable[Sighting]) -> list[Sighting]:
    """The smallest group first."""
    groups: dict[tuple[Doing, str], list[Sighting]] = {}
    for each in sorted(sightings, key=lambda each: each.ranks):
        groups.setdefault((each.doing, each.stack), []).append(each)
    folded = (
        replace(group[0], ranks=tuple(sorted(rank for each in group for rank in each.ranks)))
        for group in groups.values()
    )
    return sorted(folded, key=lambda each: (len(each.ranks), list(Doing).index(each.doing), each.ranks))


def odd_one_out(groups: Sequence[Sighting]) -> Sighting | None:
    """Of folded groups. Those who wait for others are not to blame, unless everyone waits."""
    if guilty := [each for each in groups if each.doing in (Doing.RAISED, Doing.FROZEN)]:
        return guilty[0]
    seen = [each for each in groups if each.doing is not Doing.UNSEEN]
    absent = [each for each in seen if each.doing is not Doing.WAITING]
    if absent and len(absent) < len(seen):
        return absent[0]
    if len(seen) < 2:
        return None
    first, second = seen[:2]
    return first if len(first.ranks) < len(second.ranks) or first.doing is not second.doing else None


def at_most(limit: int, groups: Sequence[Sighting]) -> tuple[Sighting, ...]:
    """Of folded groups, the smallest and always the largest."""
    return tuple(groups) if len(groups) <= limit else (*groups[: limit - 1], groups[-1])


def describe(groups: Sequence[Sighting], odd: Sighting | None = None) -> str:
    shown = at_most(MAX_SHOWN, groups)
    parts = [_describe(each, each is odd) for each in shown]
    if hidden := sum(len(each.ranks) for each in groups) - sum(len(each.ranks) for each in shown):
        parts.append(f"{count(hidden, 'more rank')} at other places")
    return "\n".join(parts)


def _describe(group: Sighting, is_odd: bool) -> str:
    title = rank_list(group.ranks) + (f" on {group.host}" if len(group.ranks) == 1 else "")
    title += f"{', the odd one out' * is_odd}: {_WORDS[group.doing]}{', holding the GIL' * group.holds_gil}"
    return f"{title}\n{textwrap.indent(group.stack, '  ')}".rstrip()
