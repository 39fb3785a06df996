"""The cause of a failure that no worker has reported: a hang, or a rank that its peers missed."""

from collections.abc import Sequence

from msgspec.structs import replace

from reconvene.membership import sightings
from reconvene.membership.model import NO_RANK, Failure, Kind
from reconvene.membership.sightings import Doing, Sighting
from reconvene.membership.wording import gist_of, rank_list


def of_hang(groups: Sequence[Sighting], seconds: float, attempt: int) -> Failure:
    stall = f"no progress for {seconds:g} s"
    hang = Failure(NO_RANK, NO_RANK, "", 0, 0, attempt=attempt, kind=Kind.HANG, gist=stall)
    odd = sightings.odd_one_out(groups)
    if odd is None and len(groups) == 1 and len(groups[0].ranks) == 1:
        odd = groups[0]
    if odd is None:
        return replace(hang, others=sightings.describe(groups))
    gist = f"{_hangs_how(odd, groups)}{_likewise(odd)}, and the job made {stall}"
    return replace(_moved(hang, odd, groups), gist=gist)


def behind(symptom: Failure, groups: Sequence[Sighting]) -> Failure:
    """For a worker that lost a peer or timed out, when no other has failed."""
    suspects = {Doing.RAISED, Doing.FROZEN, Doing.EXITED}
    if symptom.kind is Kind.TIMEOUT:
        suspects.add(Doing.BUSY)
    found = [each for each in groups if each.doing in suspects]
    if not found:
        return replace(symptom, others=sightings.describe(groups))
    odd = sightings.odd_one_out(found) or found[0]
    cause = replace(_moved(symptom, odd, groups), maybe_consequence=False, alive=False, exit_code=0)
    if odd.doing is Doing.RAISED:
        return replace(cause, kind=Kind.RAISED, gist=gist_of(odd.stack))
    victim = f"rank {symptom.rank} on {symptom.host}"
    if odd.doing is Doing.EXITED:
        kind, gist = Kind.LEFT_EARLY, f"exited with code 0{_likewise(odd)}, while {victim} still needed it"
    else:
        how = "is frozen" if odd.doing is Doing.FROZEN else "did not come"
        kind, gist = Kind.ABSENT, f"{how}{_likewise(odd)}, and {victim} gave up waiting"
    waited = f"{victim}: waited, and failed\n" + "".join(
        f"  {line}\n" for line in symptom.detail.splitlines()
    )
    return replace(cause, kind=kind, gist=gist, others=(waited + cause.others).rstrip())


def _hangs_how(odd: Sighting, groups: Sequence[Sighting]) -> str:
    match odd.doing:
        case Doing.RAISED:
            return f"raised {gist_of(odd.stack)}"
        case Doing.FROZEN:
            return "is frozen"
        case Doing.EXITED:
            return "has exited before a collective"
    if odd.holds_gil:
        return "holds the GIL"
    if len(groups) == 1:
        return "is stuck"
    if odd.doing is Doing.WAITING:
        return "waits in another collective than the rest"
    return "is the odd one out" if odd is groups[0] else "does not come to a collective"


def _moved(failure: Failure, odd: Sighting, groups: Sequence[Sighting]) -> Failure:
    return replace(
        failure,
        rank=odd.ranks[0],
        local_rank=odd.local_rank,
        host=odd.host,
        pid=odd.pid,
        detail=odd.stack,
        output="",
        error_file="",
        others=sightings.describe([each for each in groups if each is not odd]),
    )


def _likewise(group: Sighting) -> str:
    return f" (likewise {rank_list(group.ranks[1:])})" if group.ranks[1:] else ""
