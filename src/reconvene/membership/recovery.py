"""Policy for workers that commit their state: who takes part in a generation, and how one ends in order."""

from msgspec.structs import replace

from reconvene.membership.model import LoopStage
from reconvene.membership.review import LOADING_PATIENCE, Review
from reconvene.membership.seats import Seat
from reconvene.membership.state import JobState


def shares(review: Review, members: list[Seat]) -> dict[str, tuple[int, ...]] | None:
    """For the generation that ends a pause. None while too few workers are ready."""
    offers = {seat.node.id: _offer(review, seat) for seat in members}
    partial = [seat for seat in members if len(offers[seat.node.id]) < seat.node.workers]
    if review.policy.node_counts:
        enough = not partial
    elif least := review.policy.min_workers:
        has_least = sum(map(len, offers.values())) >= least
        enough = not partial or (has_least and not _awaits_new_node(review, partial))
    else:
        # Only a node that has just joined is not waited for.
        optional = all(review.job_state.is_idle(s.node) and not s.state.summary.holds_state for s in partial)
        enough = optional and review.suffice(seat for seat in members if seat not in partial)
    return {seat.node.id: offers[seat.node.id] for seat in partial} if enough else None


def steer(review: Review, working: list[Seat], joiners: str) -> JobState | None:
    """While all is well. A change waits until every worker has stopped at one commit."""
    job_state, rolls = review.job_state, [seat.state.summary for seat in working]
    stage = min(roll.stage for roll in rolls)
    holds_state = all(roll.holds_state for roll in rolls)
    if job_state.stage is LoopStage.OUTSIDE:
        generation, count = job_state.released
        count = count + 1 if generation == job_state.generation else 1
        if stage is LoopStage.FINISHED and all(roll.finishes == count for roll in rolls):
            return replace(job_state, released=(job_state.generation, count))
        wanted = joiners or review.goodbyes or (holds_state and _has_latecomers(review))
        return replace(job_state, stage=LoopStage.STOPPED) if wanted and stage is LoopStage.INSIDE else None
    if stage < job_state.stage:
        return None
    last_goodbye = review.last_goodbye()
    lives_on = holds_state and any(seat.node.id not in review.goodbyes for seat in working)
    if job_state.stage is LoopStage.STOPPED and (last_goodbye or not lives_on):
        return replace(job_state, stage=LoopStage.SAVED)
    return review.end(last_goodbye) if last_goodbye else review.regroup(joiners)


def _awaits_new_node(review: Review, partial: list[Seat]) -> bool:
    """Tells whether to wait for an added host, so that it costs a Horovod script one reset and not two."""
    if not review.policy.fails_without_survivor or review.job_state.cause:
        return False
    is_new = any(not seat.state.generation for seat in partial)
    return is_new and not review.context.clock.reached(review.since + LOADING_PATIENCE)


def _offer(review: Review, seat: Seat) -> tuple[int, ...]:
    ready = seat.state.summary.ready
    return ready if review.policy.min_workers or len(ready) == seat.node.workers else ()


def _has_latecomers(review: Review) -> bool:
    return any(
        set(_offer(review, review.staying[id])) - set(share) for id, share in review.job_state.shares.items()
    )
