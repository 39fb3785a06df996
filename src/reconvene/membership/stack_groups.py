"""Where ranks stand, with identical stacks folded into one, and which of them is the odd one out."""

import enum
import textwrap
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from reconvene.membership.model import Value
from reconvene.text import count, rank_list

MAX_PER_NODE = 16
MAX_SHOWN = 6


class RankActivity(enum.StrEnum):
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
    RankActivity.RAISED: "raised an exception, but did not exit",
    RankActivity.FROZEN: "stopped by a signal",
    RankActivity.BUSY: "not in a collective",
    RankActivity.EXITED: "exited with code 0",
    RankActivity.WAITING: "waiting in a collective",
    RankActivity.UNSEEN: "no stack",
}


class StackGroup(Value, frozen=True):
    ranks: tuple[int, ...]
    doing: RankActivity
    stack: str
    """Of the main thread, or why there is none."""
    host: str
    local_rank: int
    pid: int
    """These four are of the first rank."""
    holds_gil: bool = False


def fold(stack_groups: Iterable[StackGroup]) -> list[StackGroup]:
    """The smallest group first."""
    groups: dict[tuple[RankActivity, str], list[StackGroup]] = {}
    for each in sorted(stack_groups, key=lambda each: each.ranks):
        groups.setdefault((each.doing, each.stack), []).append(each)
    folded = (
        replace(group[0], ranks=tuple(sorted(rank for each in group for rank in each.ranks)))
        for group in groups.values()
    )
    return sorted(
        folded, key=lambda each: (len(each.ranks), list(RankActivity).index(each.doing), each.ranks)
    )


def odd_one_out(groups: Sequence[StackGroup]) -> StackGroup | None:
    """Of folded groups. Those who wait for others are not to blame, unless everyone waits."""
    if guilty := [each for each in groups if each.doing in (RankActivity.RAISED, RankActivity.FROZEN)]:
        return guilty[0]
    seen = [each for each in groups if each.doing is not RankActivity.UNSEEN]
    absent = [each for each in seen if each.doing is not RankActivity.WAITING]
    if absent and len(absent) < len(seen):
        return absent[0]
    if len(seen) < 2:
        return None
    first, second = seen[:2]
    return first if len(first.ranks) < len(second.ranks) or first.doing is not second.doing else None


def at_most(limit: int, groups: Sequence[StackGroup]) -> tuple[StackGroup, ...]:
    """Of folded groups, the smallest and always the largest."""
    return tuple(groups) if len(groups) <= limit else (*groups[: limit - 1], groups[-1])


def describe(groups: Sequence[StackGroup], odd: StackGroup | None = None) -> str:
    shown = at_most(MAX_SHOWN, groups)
    parts = [_describe(each, each is odd) for each in shown]
    if hidden := sum(len(each.ranks) for each in groups) - sum(len(each.ranks) for each in shown):
        parts.append(f"{count(hidden, 'more rank')} at other places")
    return "\n".join(parts)


def _describe(group: StackGroup, is_odd: bool) -> str:
    title = rank_list(group.ranks) + (f" on {group.host}" if len(group.ranks) == 1 else "")
    title += f"{', the odd one out' * is_odd}: {_WORDS[group.doing]}{', holding the GIL' * group.holds_gil}"
    return f"{title}\n{textwrap.indent(group.stack, '  ')}".rstrip()
