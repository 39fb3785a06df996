"""Finds in the ranks' stacks a cause that no worker has reported: a hang, or a rank that its peers missed."""

from collections.abc import Sequence

from msgspec.structs import replace

from reconvene.membership import stack_groups
from reconvene.membership.model import NO_RANK, Failure, FailureKind
from reconvene.membership.stack_groups import RankActivity, StackGroup
from reconvene.reasons import Code, Reason
from reconvene.text import exception_summary, rank_list


def cause_of_hang(groups: Sequence[StackGroup], seconds: float, attempt: int) -> Failure:
    """Returns the failure of a job that makes no progress, as that of the rank that stands out, if any."""
    hang = Failure(NO_RANK, NO_RANK, "", 0, 0, attempt=attempt, kind=FailureKind.HANG)
    if (odd := suspect(groups)) is None:
        finding = Code.HANG_WITHOUT_SUSPECT(seconds=seconds)
        return replace(hang, finding=finding, others=stack_groups.describe(groups))
    finding = Code.HANG(_likewise(_how_it_hangs(odd, groups), odd), seconds=seconds)
    return replace(_attributed(hang, odd, groups), finding=finding)


def suspect(groups: Sequence[StackGroup]) -> StackGroup | None:
    """Returns the group that stands out in a job without progress, which a job's only rank always does."""
    is_alone = len(groups) == 1 and len(groups[0].ranks) == 1
    return groups[0] if is_alone else stack_groups.odd_one_out(groups)


def headline(odd: StackGroup, groups: Sequence[StackGroup]) -> Reason:
    """Returns who stands out in a job without progress, and how."""
    how = _likewise(_how_it_hangs(odd, groups), odd)
    return Code.RANK_FAILED(how, rank=odd.ranks[0], local_rank=odd.local_rank, host=odd.host, pid=odd.pid)


def cause_of_symptom(symptom: Failure, groups: Sequence[StackGroup]) -> Failure:
    """Returns the failure behind a worker's lost peer or timeout, when no other worker has failed."""
    suspicious = {RankActivity.RAISED, RankActivity.FROZEN, RankActivity.EXITED}
    if symptom.kind is FailureKind.TIMEOUT:
        suspicious.add(RankActivity.BUSY)
    suspects = [each for each in groups if each.doing in suspicious]
    if not suspects:
        return replace(symptom, others=stack_groups.describe(groups))
    odd = stack_groups.odd_one_out(suspects) or suspects[0]
    cause = replace(_attributed(symptom, odd, groups), maybe_consequence=False, alive=False, exit_code=0)
    if odd.doing is RankActivity.RAISED:
        return replace(cause, kind=FailureKind.RAISED, summary=exception_summary(odd.stack))
    rank, host = symptom.rank, symptom.host
    if odd.doing is RankActivity.EXITED:
        kind = FailureKind.LEFT_EARLY
        finding = Code.LEFT_EARLY(_likewise(Code.EXITED(code=0), odd), rank=rank, host=host)
    else:
        kind = FailureKind.ABSENT
        how = Code.FROZEN() if odd.doing is RankActivity.FROZEN else Code.DID_NOT_COME()
        finding = Code.MISSED_BY_PEER(_likewise(how, odd), rank=rank, host=host)
    trace = "".join(f"  {line}\n" for line in symptom.detail.splitlines())
    others = f"rank {rank} on {host}: waited, and failed\n{trace}{cause.others}".rstrip()
    return replace(cause, kind=kind, finding=finding, others=others)


def _how_it_hangs(odd: StackGroup, groups: Sequence[StackGroup]) -> Reason:
    match odd.doing:
        case RankActivity.RAISED:
            return Code.RAISED(error=exception_summary(odd.stack))
        case RankActivity.FROZEN:
            return Code.FROZEN()
        case RankActivity.EXITED:
            return Code.EXITED_BEFORE_COLLECTIVE()
    if odd.holds_gil:
        return Code.HOLDS_GIL()
    if len(groups) == 1:
        return Code.STUCK()
    if odd.doing is RankActivity.WAITING:
        return Code.IN_OTHER_COLLECTIVE()
    return Code.ODD_ONE_OUT() if odd is groups[0] else Code.MISSES_COLLECTIVE()


def _attributed(failure: Failure, odd: StackGroup, groups: Sequence[StackGroup]) -> Failure:
    """Returns the failure as that of the odd group's first rank."""
    others = stack_groups.describe([each for each in groups if each is not odd])
    failure = replace(failure, rank=odd.ranks[0], local_rank=odd.local_rank, host=odd.host, pid=odd.pid)
    return replace(failure, detail=odd.stack, others=others, summary="", output="", error_file="")


def _likewise(how: Reason, group: StackGroup) -> Reason:
    return Code.LIKEWISE(how, ranks=rank_list(group.ranks[1:])) if group.ranks[1:] else how
