"""What the next decree should be, if any. Nothing here matters for safety."""

import zlib

from msgspec.structs import replace

from reconvene.errors import NODE_LOST
from reconvene.membership import incidents, ranks, recovery
from reconvene.membership.decree import Decree
from reconvene.membership.model import EXCUSED, Kind, Outcome
from reconvene.membership.review import Review
from reconvene.membership.seats import Seat
from reconvene.membership.waiting import headcount, silence_of, unprepared
from reconvene.membership.wording import some

# How long a scheduler gets to notice a node's end, where no other can come in its place.
LAST_WORD = 20.0


def successor(review: Review) -> Decree | None:
    decree: Decree | None
    states = [seat.state for seat in review.seats.present.values()]
    if any(state.roll.concluded for state in states):
        decree = review.end(Outcome(0))
    elif (withdrawn := max(state.withdrawn for state in states)) > review.terms.withdrawn:
        reason = "the scheduler has taken a node from the job, and lets the rest run"
        decree = replace(review.decree, terms=replace(review.terms, withdrawn=withdrawn), reason=reason)
    elif (notice := _notice(review)) != review.decree.notice:
        decree = replace(review.decree, notice=notice)
    else:
        decree = _while_running(review) if review.decree.store else _while_paused(review)
    return decree and replace(decree, number=review.decree.number + 1)


def _notice(review: Review) -> str:
    """Only node 0's counts. A leader that was cut off may come back to find another in its place."""
    first = next((id for id, entry in review.ledger.voters.items() if entry.node_rank == 0), "")
    seat = review.seats.present.get(first)
    return seat.state.roll.notice if seat else ""


def _while_running(review: Review) -> Decree | None:
    decree, voters = review.decree, review.ledger.voters
    known = list(filter(None, map(review.seats.known.get, voters)))
    started = [seat for seat in known if seat.state.generation == decree.generation]
    working = [seat for seat in started if not decree.is_idle(seat.node)]
    busy = {seat.node.id for seat in working if not seat.state.exited}
    all_started = len(started) == len(voters)
    if all_started and not busy and not incidents.failed_among(review, working):
        return review.end(Outcome(0))
    if review.gone and all(map(review.leaves_with_success, review.gone)):
        # A node that has yet to start takes its ranks from the whole roster.
        return _wind_down(review) if all_started else None
    if failed := incidents.failed_among(review, known):
        return incidents.after_failure(review, failed, all_exited=all_started and not busy)
    winding_down = decree.winding_down or len(busy) < len(working)
    if review.gone and all_started and winding_down and not any(e.node.id in busy for e in review.gone):
        return _wind_down(review)
    if review.gone:
        return _ride_out(review) if _could_return(review) else review.regroup(review.losses())
    at_work = [seat for seat in working if seat.node.id in busy]
    if all_started and all(seat.state.stalled for seat in at_work):
        return incidents.after_hang(review, at_work)
    if winding_down or not all_started:
        return None
    has_room = len(voters) < min(review.terms.max_nodes, len(review.staying))
    joiners = review.joiners(review.members()) if has_room else ""
    if any(seat.state.roll.declared for seat in working):
        return recovery.steer(review, working, joiners)
    return review.regroup(joiners) if joiners else None


def _wind_down(review: Review) -> Decree:
    """Drops the nodes that are done and gone, and lets the others work on."""
    rest = tuple(entry for id, entry in review.ledger.voters.items() if id in review.staying)
    roster = replace(review.ledger.roster, entries=rest).pack()
    return replace(review.decree, roster=roster, winding_down=True, reason="")


def _laggards(review: Review, members: list[Seat]) -> str:
    chosen = {seat.node.id for seat in members}
    names = [
        e.node.name
        for id, e in review.ledger.voters.items()
        if id not in chosen and not review.staying[id].state.loaded
    ]
    return f"starting without {some(names)}, still loading libraries" if names else ""


def _could_return(review: Review) -> bool:
    """Leaving silent nodes out only helps if the job can go on without them."""
    only_silent = all(entry.node.id in review.silent for entry in review.gone)
    return only_silent and not review.suffice(review.staying.values())


def _ride_out(review: Review) -> Decree | None:
    known = review.seats.known
    heard = min(known[e.node.id].heard if e.node.id in known else review.since for e in review.gone)
    return review.give_up(heard, silence_of(review.gone))


def _instead_of_training_again(review: Review) -> Decree | None:
    """Ends a job that has lost a node after its training, once the remaining workers have ended."""
    cause, rolls = review.decree.cause, [seat.state.roll for seat in review.seats.present.values()]
    is_prepared = not unprepared(review.context, review.seats)
    if not (review.has_returned and is_prepared) or any(roll.holds_state or roll.awaited for roll in rolls):
        return None
    has_failed = cause is not None and cause.kind is not Kind.NODE_LOST and cause.attempt != EXCUSED
    if has_failed or not any(roll.completed for roll in rolls):
        return review.without_survivor() if review.terms.needs_survivor else None
    if review.terms.needs_survivor:  # As in Horovod, the workers that are left are the job.
        return review.end(Outcome(0))
    reason = (
        "a node was lost after training had finished, but before its workers had; the job is not run again"
    )
    return review.end(Outcome(NODE_LOST, reason))


def _while_paused(review: Review) -> Decree | None:
    decree, terms, context = review.decree, review.terms, review.context
    members = review.members()
    if failed := incidents.failed_among(review, members):
        return incidents.after_failure(review, failed)
    if ending := _instead_of_training_again(review):
        return ending
    if review.gone or {seat.node.id for seat in members} != review.ledger.voters.keys():
        return review.regroup(review.losses() or review.joiners(members) or _laggards(review, members))
    short = not review.suffice(members)
    if review.goodbyes and (short or not decree.recovering or not review.last_goodbye()):
        return review.regroup("")
    if short and terms.irreplaceable:
        return review.give_up(
            review.since, f"the scheduler to let the job shrink: {decree.reason}", LAST_WORD
        )
    if short:
        why = f"; {decree.reason}" * bool(decree.reason)
        return review.give_up(review.since, headcount(context, review.seats) + why)
    if slow := unprepared(context, review.seats):
        stopping_takes = context.timings.grace if decree.generation else 0.0
        return review.give_up(review.since + stopping_takes + context.timings.loading, slow)
    if decree.recovering != any(seat.state.roll.holds_state for seat in members):
        return review.regroup(
            "no worker is left to heal from, so all start again" if decree.recovering else ""
        )
    # No deadline: these workers are alive, and the user's own code takes as long as it takes.
    if any(seat.state.roll.awaited for seat in members):
        return None
    if (shares := recovery.shares(review, members) if decree.recovering else {}) is None:
        return None
    if len(members) < terms.max_nodes and review.seats.spares_are_on_their_way():
        return None
    if review.seats.still_stopping(decree.leavers):
        return None
    age = review.ledger.age
    if not context.clock.reached(context.clock.awake + decree.resume - age):
        return None
    lineup = zlib.crc32(repr((decree.restarts, sorted(review.ledger.voters))).encode())
    resets = decree.resets + bool(decree.generation and lineup != decree.lineup)
    if terms.max_resets is not None and resets > terms.max_resets:
        return review.end(Outcome(1, f"{decree.reason}, which exceeds --reset-limit={terms.max_resets}"))
    roster = review.ledger.roster
    keeps_roster = decree.recovering or not roster.entries[0].slots
    return replace(
        decree,
        roster=decree.roster if keeps_roster else ranks.without_slots(roster).pack(),
        generation=decree.generation + 1,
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
