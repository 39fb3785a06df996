"""Where ranks stand, with identical stacks folded into one, and which of them is the odd one out."""

import enum
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from reconvene.text import count, rank_list

MAX_PER_NODE = 16
MAX_SHOWN = 6


class RankActivity(enum.StrEnum):
    """What a rank is doing, with the most suspicious first."""

    RAISED = enum.auto()  # It has an uncaught exception, and has yet to exit.
    FROZEN = enum.auto()
    BUSY = enum.auto()
    EXITED = enum.auto()
    WAITING = enum.auto()  # It is in a collective.
    UNSEEN = enum.auto()


_WORDS = {
    RankActivity.RAISED: "raised an exception, but did not exit",
    RankActivity.FROZEN: "stopped by a signal",
    RankActivity.BUSY: "not in a collective",
    RankActivity.EXITED: "exited with code 0",
    RankActivity.WAITING: "waiting in a collective",
    RankActivity.UNSEEN: "no stack",
}


class StackGroup(Struct, frozen=True):
    """Ranks that stand at the same place. The fields after `stack` describe the first of them."""

    ranks: tuple[int, ...]
    doing: RankActivity
    stack: str  # The main thread's stack, or why there is none.
    host: str
    local_rank: int
    pid: int
    holds_gil: bool = False


def fold(stack_groups: Iterable[StackGroup]) -> list[StackGroup]:
    """Merges the groups that stand at the same place, and returns the smallest first."""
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
    """Returns the folded group that is to blame, if any. One that waits is not, unless all wait."""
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
    """Returns so many of the folded groups: the smallest, and always the largest."""
    return tuple(groups) if len(groups) <= limit else (*groups[: limit - 1], groups[-1])


def sections(groups: Sequence[StackGroup], odd: StackGroup | None = None) -> Iterator[tuple[str, str, bool]]:
    """Yields the title and the indented stack of each group that is shown, and whether it is the odd one."""
    shown = at_most(MAX_SHOWN, groups)
    for group in shown:
        host = f" on {group.host}" if len(group.ranks) == 1 else ""
        mark = ", the odd one out" if group is odd else ""
        gil = ", holding the GIL" if group.holds_gil else ""
        title = f"{rank_list(group.ranks)}{host}{mark}: {_WORDS[group.doing]}{gil}"
        yield title, textwrap.indent(group.stack, "  ").rstrip(), group is odd
    if hidden := sum(len(each.ranks) for each in groups) - sum(len(each.ranks) for each in shown):
        yield f"{count(hidden, 'more rank')} at other places", "", False


def describe(groups: Sequence[StackGroup], odd: StackGroup | None = None) -> str:
    """Returns all the `sections` as plain text."""
    return "\n".join(f"{title}\n{stack}".rstrip() for title, stack, _ in sections(groups, odd))
