"""Puts unequal collectives in the place of the timeout, lost connection or hang that they have led to."""

from collections.abc import Collection, Iterable, Sequence

from reconvene.constants import DDP_BACKWARD, DESTRUCTION
from reconvene.membership import collectives
from reconvene.membership.collectives import RankLog, Side
from reconvene.membership.model import Failure, FailureKind
from reconvene.membership.stack_groups import RankActivity, StackGroup
from reconvene.reasons import Code, Reason
from reconvene.text import rank_list

MAX_SIDES = 4
MAX_PLACES = 12


def behind(groups: Sequence[StackGroup], logs: Sequence[RankLog]) -> Failure | None:
    """Returns the mismatch that explains these stacks, from the logs that came with them, or None."""
    if any(each.doing in (RankActivity.RAISED, RankActivity.FROZEN) for each in groups):
        return None  # A rank that has raised may well make another collective on its way out.
    free = _ranks(groups, *set(RankActivity) - {RankActivity.WAITING})  # Failed ranks are in no group.
    blocked = {each.rank for each in logs} - free
    lingering = _ranks(groups, RankActivity.BUSY, RankActivity.UNSEEN)
    return as_failure(logs, blocked=blocked, lingering=lingering)


def as_failure(
    logs: Iterable[RankLog], *, blocked: Collection[int] = (), lingering: Collection[int] = ()
) -> Failure | None:
    """Returns the first mismatch in the logs as the failure of its odd rank, or None if there is none."""
    if not (sides := collectives.first_mismatch(logs, blocked=blocked, lingering=lingering)):
        return None
    odd = sides[0][0].logs[0]
    return Failure(
        odd.rank,
        odd.local_rank,
        odd.host,
        odd.pid,
        exit_code=0,
        detail="\n".join(_lines(sides)[:MAX_PLACES]),
        kind=FailureKind.MISMATCH,
        finding=_finding(sides),
    )


def _ranks(groups: Sequence[StackGroup], *doing: RankActivity) -> set[int]:
    return {rank for each in groups if each.doing in doing for rank in each.ranks}


def _finding(sides: list[Side]) -> Reason:
    shown = sides if len(sides) <= MAX_SIDES else [*sides[: MAX_SIDES - 1], sides[-1]]
    calls = map(_call_of, shown)
    odd, usual = sides[0][0].call, sides[-1][0].call
    if odd.group != usual.group and DESTRUCTION not in (odd.operation, usual.operation):
        return Code.OTHER_GROUP(*calls)
    if odd.operation != usual.operation:
        return Code.OTHER_OPERATION(*calls)
    if odd.root != usual.root:
        return Code.OTHER_ROOT(*calls)
    if {party.call.place for party in sides[0]}.isdisjoint(party.call.place for party in sides[-1]):
        return Code.OTHER_CALL(*calls)
    return Code.OTHER_TYPE(*calls) if odd.dtype != usual.dtype else Code.OTHER_SIZE(*calls)


def _call_of(side: Side) -> Reason:
    call, ranks = side[0].call, rank_list(collectives.ranks_of(side))
    if call.operation == DDP_BACKWARD:
        return Code.CALLED_BY_DDP(ranks=ranks, place=call.place)
    return Code.CALLED(ranks=ranks, call=call)


def _lines(sides: list[Side]) -> list[str]:
    """Returns each side's lines of source, with the ranks that stand there."""
    ranks: dict[tuple[int, str, str], list[int]] = {}
    for index, side in enumerate(sides):
        for logs, call, _ in side:
            ranks.setdefault((index, call.place, call.source), []).extend(each.rank for each in logs)
    return [
        f"{rank_list(sorted(here))} at {place}: {source}".removesuffix(": ")
        for (_, place, source), here in ranks.items()
    ]
