"""What the next job state should be, if any. Nothing here matters for safety."""

import zlib

from msgspec.structs import replace

from reconvene.errors import NODE_LOST
from reconvene.membership import incidents, ranks, recovery
from reconvene.membership.model import EXCUSED, STORE_RANK, FailureKind, Outcome
from reconvene.membership.review import Review
from reconvene.membership.seats import Seat
from reconvene.membership.state import JobState
from reconvene.membership.waiting import headcount, silence_of, unprepared
from reconvene.reasons import Code
from reconvene.text import short_list

# How long a scheduler gets to notice a node's end, where no other can come in its place.
LAST_WORD = 20.0


def successor(review: Review) -> JobState | None:
    job_state: JobState | None
    states = [seat.state for seat in review.seats.present.values()]
    if any(state.summary.concluded for state in states):
        job_state = review.end(Outcome(0))
    elif (withdrawn := max(state.withdrawn for state in states)) > review.policy.withdrawn:
        reason = "the scheduler has taken a node from the job, and lets the rest run"
        job_state = replace(
            review.job_state, policy=replace(review.policy, withdrawn=withdrawn), reason=reason
        )
    elif (announcement := _notice(review)) != review.job_state.announcement:
        job_state = replace(review.job_state, announcement=announcement)
    else:
        job_state = _while_running(review) if review.job_state.store else _while_paused(review)
    return job_state and replace(job_state, number=review.job_state.number + 1)


def _notice(review: Review) -> str:
    """Only node 0's counts. A leader that was cut off may come back to find another in its place."""
    first = next((id for id, entry in review.ledger.voters.items() if entry.node_rank == 0), "")
    seat = review.seats.present.get(first)
    return seat.state.summary.announcement if seat else ""


def _while_running(review: Review) -> JobState | None:
    job_state, voters = review.job_state, review.ledger.voters
    known = list(filter(None, map(review.seats.known.get, voters)))
    started = [seat for seat in known if seat.state.generation == job_state.generation]
    working = [seat for seat in started if not job_state.is_idle(seat.node)]
    busy = {seat.node.id for seat in working if not seat.state.exited}
    all_started = len(started) == len(voters)
    if all_started and not busy and not incidents.failed_among(review, working):
        return review.end(Outcome(0))
    if review.gone and all(map(review.leaves_with_success, review.gone)):
        # A node that has yet to start takes its ranks from the whole roster.
        return _wind_down(review) if all_started else None
    if failed := incidents.failed_among(review, known):
        has_lost_store = any(STORE_RANK in seat.state.failed_ranks for seat in failed)
        if busy and not (review.policy.ends_at_first_failure or has_lost_store or review.gone):
            return None
        return incidents.after_failure(review, failed, all_exited=all_started and not busy)
    winding_down = job_state.winding_down or len(busy) < len(working)
    if review.gone and all_started and winding_down and not any(e.node.id in busy for e in review.gone):
        return _wind_down(review)
    if review.gone:
        return _ride_out(review) if _could_return(review) else review.regroup(review.losses())
    at_work = [seat for seat in working if seat.node.id in busy]
    if all_started and all(seat.state.stalled for seat in at_work):
        return incidents.after_hang(review, at_work)
    if winding_down or not all_started:
        return None
    has_room = len(voters) < min(review.policy.max_nodes, len(review.staying))
    joiners = review.joiners(review.members()) if has_room else ""
    if any(seat.state.summary.declared for seat in working):
        return recovery.steer(review, working, joiners)
    return review.regroup(joiners) if joiners else None


def _wind_down(review: Review) -> JobState:
    """Drops the nodes that are done and gone, and lets the others work on."""
    rest = tuple(entry for id, entry in review.ledger.voters.items() if id in review.staying)
    roster = replace(review.ledger.roster, entries=rest).pack()
    return replace(review.job_state, roster=roster, winding_down=True, reason="")


def _laggards(review: Review, members: list[Seat]) -> str:
    chosen = {seat.node.id for seat in members}
    names = [
        e.node.name
        for id, e in review.ledger.voters.items()
        if id not in chosen and not review.staying[id].state.loaded
    ]
    return f"starting without {short_list(names)}, still loading libraries" if names else ""


def _could_return(review: Review) -> bool:
    """Leaving silent nodes out only helps if the job can go on without them."""
    only_silent = all(entry.node.id in review.silent for entry in review.gone)
    return only_silent and not review.suffice(review.staying.values())


def _ride_out(review: Review) -> JobState | None:
    known = review.seats.known
    heard = min(known[e.node.id].heard if e.node.id in known else review.since for e in review.gone)
    return review.give_up(heard, silence_of(review.gone))


def _instead_of_training_again(review: Review) -> JobState | None:
    """Ends a job that has lost a node after its training, once the remaining workers have ended."""
    cause, rolls = review.job_state.cause, [seat.state.summary for seat in review.seats.present.values()]
    is_prepared = not unprepared(review.context, review.seats)
    if not (review.has_returned and is_prepared) or any(roll.holds_state or roll.awaited for roll in rolls):
        return None
    has_failed = cause is not None and cause.kind is not FailureKind.NODE_LOST and cause.attempt != EXCUSED
    if has_failed or not any(roll.completed for roll in rolls):
        return review.without_survivor() if review.policy.fails_without_survivor else None
    if review.policy.fails_without_survivor:  # As in Horovod, the workers that are left are the job.
        return review.end(Outcome(0))
    reason = (
        "a node was lost after training had finished, but before its workers had; the job is not run again"
    )
    return review.end(Outcome(NODE_LOST, Code.TEXT(text=reason)))


def _while_paused(review: Review) -> JobState | None:
    job_state, policy, context = review.job_state, review.policy, review.context
    members = review.members()
    if failed := incidents.failed_among(review, members):
        return incidents.after_failure(review, failed)
    if ending := _instead_of_training_again(review):
        return ending
    if review.gone or {seat.node.id for seat in members} != review.ledger.voters.keys():
        return review.regroup(review.losses() or review.joiners(members) or _laggards(review, members))
    short = not review.suffice(members)
    if review.goodbyes and (short or not job_state.recovering or not review.last_goodbye()):
        return review.regroup("")
    if short and policy.has_fixed_nodes:
        return review.give_up(
            review.since, f"the scheduler to let the job shrink: {job_state.reason}", LAST_WORD
        )
    if short:
        why = f"; {job_state.reason}" * bool(job_state.reason)
        return review.give_up(review.since, headcount(context, review.seats) + why)
    if slow := unprepared(context, review.seats):
        stopping_takes = context.timeouts.grace if job_state.generation else 0.0
        return review.give_up(review.since + stopping_takes + context.timeouts.loading, slow)
    if job_state.recovering != any(seat.state.summary.holds_state for seat in members):
        return review.regroup(
            "no worker is left to heal from, so all start again" if job_state.recovering else ""
        )
    # No deadline: these workers are alive, and the user's own code takes as long as it takes.
    if any(seat.state.summary.awaited for seat in members):
        return None
    if (shares := recovery.shares(review, members) if job_state.recovering else {}) is None:
        return None
    if len(members) < policy.max_nodes and review.seats.spares_are_on_their_way():
        return None
    if review.seats.still_stopping(job_state.leavers):
        return None
    age = review.ledger.age
    if not context.clock.reached(context.clock.awake + job_state.resume - age):
        return None
    lineup = zlib.crc32(repr((job_state.restarts, sorted(review.ledger.voters))).encode())
    resets = job_state.resets + bool(job_state.generation and lineup != job_state.lineup)
    if policy.max_reconfigurations is not None and resets > policy.max_reconfigurations:
        return review.end(
            Outcome(
                1,
                Code.TEXT(
                    text=f"{job_state.reason}, which exceeds --reset-limit={policy.max_reconfigurations}"
                ),
            )
        )
    roster = review.ledger.roster
    keeps_roster = job_state.recovering or not roster.entries[0].slots
    return replace(
        job_state,
        roster=job_state.roster if keeps_roster else ranks.without_slots(roster).pack(),
        generation=job_state.generation + 1,
        store=members[0].state.store,
        shares=shares,
        started=age,
        lineup=lineup,
        resets=resets,
        gaps=(),
        leavers=(),
        reason="",
        cause=None,
    )
