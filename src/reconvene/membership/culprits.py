"""The cause of a failure that no worker has reported: a hang, or a rank that its peers missed."""

from collections.abc import Sequence

from msgspec.structs import replace

from reconvene.membership import stack_groups
from reconvene.membership.model import NO_RANK, Failure, FailureKind
from reconvene.membership.stack_groups import RankActivity, StackGroup
from reconvene.text import exception_summary, rank_list


def of_hang(groups: Sequence[StackGroup], seconds: float, attempt: int) -> Failure:
    stall = f"no progress for {seconds:g} s"
    hang = Failure(NO_RANK, NO_RANK, "", 0, 0, attempt=attempt, kind=FailureKind.HANG, summary=stall)
    odd = stack_groups.odd_one_out(groups)
    if odd is None and len(groups) == 1 and len(groups[0].ranks) == 1:
        odd = groups[0]
    if odd is None:
        return replace(hang, others=stack_groups.describe(groups))
    summary = f"{_hangs_how(odd, groups)}{_likewise(odd)}, and the job made {stall}"
    return replace(_moved(hang, odd, groups), summary=summary)


def behind(symptom: Failure, groups: Sequence[StackGroup]) -> Failure:
    """For a worker that lost a peer or timed out, when no other has failed."""
    suspects = {RankActivity.RAISED, RankActivity.FROZEN, RankActivity.EXITED}
    if symptom.kind is FailureKind.TIMEOUT:
        suspects.add(RankActivity.BUSY)
    found = [each for each in groups if each.doing in suspects]
    if not found:
        return replace(symptom, others=stack_groups.describe(groups))
    odd = stack_groups.odd_one_out(found) or found[0]
    cause = replace(_moved(symptom, odd, groups), maybe_consequence=False, alive=False, exit_code=0)
    if odd.doing is RankActivity.RAISED:
        return replace(cause, kind=FailureKind.RAISED, summary=exception_summary(odd.stack))
    victim = f"rank {symptom.rank} on {symptom.host}"
    if odd.doing is RankActivity.EXITED:
        kind, summary = (
            FailureKind.LEFT_EARLY,
            f"exited with code 0{_likewise(odd)}, while {victim} still needed it",
        )
    else:
        how = "is frozen" if odd.doing is RankActivity.FROZEN else "did not come"
        kind, summary = FailureKind.ABSENT, f"{how}{_likewise(odd)}, and {victim} gave up waiting"
    waited = f"{victim}: waited, and failed\n" + "".join(
        f"  {line}\n" for line in symptom.detail.splitlines()
    )
    return replace(cause, kind=kind, summary=summary, others=(waited + cause.others).rstrip())


def _hangs_how(odd: StackGroup, groups: Sequence[StackGroup]) -> str:
    match odd.doing:
        case RankActivity.RAISED:
            return f"raised {exception_summary(odd.stack)}"
        case RankActivity.FROZEN:
            return "is frozen"
        case RankActivity.EXITED:
            return "has exited before a collective"
    if odd.holds_gil:
        return "holds the GIL"
    if len(groups) == 1:
        return "is stuck"
    if odd.doing is RankActivity.WAITING:
        return "waits in another collective than the rest"
    return "is the odd one out" if odd is groups[0] else "does not come to a collective"


def _moved(failure: Failure, odd: StackGroup, groups: Sequence[StackGroup]) -> Failure:
    return replace(
        failure,
        rank=odd.ranks[0],
        local_rank=odd.local_rank,
        host=odd.host,
        pid=odd.pid,
        detail=odd.stack,
        output="",
        error_file="",
        others=stack_groups.describe([each for each in groups if each is not odd]),
    )


def _likewise(group: StackGroup) -> str:
    return f" (likewise {rank_list(group.ranks[1:])})" if group.ranks[1:] else ""
