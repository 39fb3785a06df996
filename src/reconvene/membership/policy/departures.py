"""What follows when a rank leaves the elastic function while others still need it.

Leaving first is no mistake: another rank may yet evaluate or save. It is one if the others go on committing,
if all of them stand in collectives or at the function's end, or if they lose their connections to it.
"""

import dataclasses
from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.membership.followers import Follower
from reconvene.membership.leaving import LeavingWay, Need
from reconvene.membership.model import Failure, FailureKind, Leaver
from reconvene.membership.policy import failures
from reconvene.membership.policy.view import ClusterView
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason

SETTLE = 0.5  # How long a lost connection waits for news of a worker that has really failed.


def first_leaver(members: Iterable[Follower], generation: int) -> Leaver | None:
    """Returns the likeliest culprit of the ranks that have left in this generation."""
    leavers = (member.state.summary.leaver for member in members)
    current = (each for each in leavers if each and each.generation == generation)
    return min(current, key=lambda each: each.precedence, default=None)


def after_departure(view: ClusterView, active: list[Follower]) -> JobState | None:
    """Returns the end or the pause that follows if a rank has left too early."""
    leaver = first_leaver(active, view.job_state.generation)
    if leaver is None or view.gone or view.drains or not (need := _need(view, active, leaver)):
        return None
    cause = Failure(
        leaver.rank,
        leaver.local_rank,
        leaver.host,
        leaver.pid,
        0,
        leaver.stack,
        attempt=view.job_state.restarts,
        kind=FailureKind.LEFT_EARLY,
        is_fatal=leaver.way is not LeavingWay.RAISED,  # An exception may not come again.
        finding=Code.LEFT_FUNCTION(need, how=leaver.how),
    )
    witness = dataclasses.replace(active[0], state=replace(active[0].state, failure=cause))
    return failures.after_failure(view, [witness])


def _need(view: ClusterView, active: list[Follower], leaver: Leaver) -> Reason | None:
    """Returns what shows that the others still need the rank, if anything does."""
    if not (needs := {member.state.summary.need_of_leaver for member in active} - {Need.HAS_LEFT}):
        return None
    if failed := failures.failed_among(view, active):
        kinds = {member.state.failure.kind for member in failed if member.state.failure}
        is_ending = leaver.way is LeavingWay.EXITED or leaver.has_succeeded
        is_clear = is_ending and kinds == {FailureKind.PEER_LOSS} and not view.had_outage
        is_settled = is_clear and view.clock.reached(failed[0].failure_seen_at + SETTLE)
        return Code.OTHERS_WAITED() if is_settled else None
    if Need.COMMITS_ON in needs:
        return Code.OTHERS_COMMITTED()
    if Need.UNKNOWN in needs:
        return None
    return Code.OTHERS_WAITED() if Need.IS_BLOCKED in needs else Code.OTHERS_RETURNED()
