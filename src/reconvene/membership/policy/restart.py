"""What the next job state should be, if any: when a run starts, a generation ends, and the next begins."""

import math
import zlib

from msgspec.structs import replace

from reconvene.errors import NODE_LOST, USAGE
from reconvene.membership.context import BackendStatus, Context
from reconvene.membership.followers import Follower, FollowerTable
from reconvene.membership.model import EXCUSED, STORE_RANK, FailureKind, HeldRecords, LoopStage, Outcome
from reconvene.membership.packing import PackedMembers
from reconvene.membership.policy import admission, departures, failures, fixed_size, placement, waiting
from reconvene.membership.policy.view import LOADING_PATIENCE, ClusterView
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason, joined
from reconvene.text import count, short_list

SCHEDULER_PATIENCE = 20.0  # How long a scheduler gets to notice a node's end, where no other can replace it.
# How long a job that has to stop waits in a recovery for busy ranks, if its last commit is in memory anyway.
DRAIN_PATIENCE = 5.0

ActiveRanks = dict[str, tuple[int, ...]]


def first_job_state(context: Context, followers: FollowerTable, status: BackendStatus) -> JobState | None:
    """Returns the job state that starts a run, once enough nodes are here and the last call is over."""
    policy, present = context.acceptor.policy, list(followers.present.values())
    if not admission.is_enough(context.acceptor, followers.nodes(), to_start=True):
        return None
    # Nodes that were cut off from a run start none on their own, unless they know that it never finished.
    if not status.is_unfinished and all(follower.join.was_member for follower in present):
        return None
    last_call = followers.last_arrival + admission.last_call(len(present), policy, context.timeouts)
    if not context.clock.reached(min(last_call, context.timeouts.join)):
        return None
    members = sorted(present[: policy.max_nodes], key=lambda member: placement.initial_order(member.node))
    membership = placement.new_membership(members, context.node.id, context.acceptor.membership)
    run = context.new_run_name()
    job_state = JobState(
        run, 1, policy, PackedMembers().changed_to(membership), pause=1, secret=context.secret_of(run)
    )
    if any(follower.join.was_member for follower in present):
        return job_state
    return job_state.with_bookkeeping(formed_in=context.clock.awake - min(each.began_at for each in present))


def next_job_state(view: ClusterView) -> JobState | None:
    """Returns what the coordinator should propose now, or None if the job state should stay."""
    job_state: JobState | None
    states = [follower.state for follower in view.followers.present.values()]
    withdrawn = max(state.withdrawn_nodes for state in states)
    if any(state.summary.leader_succeeded for state in states):
        job_state = view.end(Outcome(0))
    elif withdrawn > view.job_state.bookkeeping.withdrawn_nodes:
        job_state = view.job_state.with_bookkeeping(withdrawn_nodes=withdrawn)
        job_state = replace(job_state, reason=Code.NODE_WITHDRAWN())
    else:
        job_state = _while_running(view) if view.job_state.store else _while_paused(view)
    return job_state and replace(job_state, number=view.job_state.number + 1)


# During a generation.


def _while_running(view: ClusterView) -> JobState | None:
    job_state, voters = view.job_state, view.voters
    known = list(filter(None, map(view.followers.known.get, voters)))
    started = [member for member in known if member.state.generation == job_state.generation]
    active = [member for member in started if not job_state.is_idle(member.node)]
    busy = {member.node.id: member for member in active if not member.state.exited}
    all_started = len(started) == len(voters)
    if all_started and not busy and not failures.failed_among(view, active):
        return view.end(Outcome(0))
    if view.gone and all(outcome and not outcome.status for outcome in map(view.leaving, view.gone)):
        # These have succeeded, and wait no longer. A node that has yet to start needs them for its ranks.
        return _wind_down(view) if all_started else None
    if all_started and (ending := departures.after_departure(view, active)):
        return ending
    if failed := failures.failed_among(view, known):
        has_lost_store = any(STORE_RANK in member.state.failed_ranks for member in failed)
        if busy and not (view.policy.ends_at_first_failure or has_lost_store or view.gone):
            return None
        return failures.after_failure(view, failed, all_exited=all_started and not busy)
    winding_down = job_state.bookkeeping.winding_down or len(busy) < len(active)
    if view.gone and all_started and winding_down and not any(member.node.id in busy for member in view.gone):
        return _wind_down(view)
    if view.gone:
        return _after_loss(view)
    if all_started and all(member.state.stalled for member in busy.values()):
        return failures.after_hang(view, list(busy.values()))
    if winding_down or not all_started:
        return None
    if view.size.workers not in (0, sum(job_state.workers_of(member.node) for member in active)):
        return _after_wrong_size(view)
    if any(member.state.summary.needs_restart for member in active):
        return view.restart_all(Code.STATE_IS_LOST())
    has_room = len(voters) < min(view.policy.max_nodes, len(view.staying))
    could_differ = has_room or view.drains or job_state.active_ranks
    if could_differ and not job_state.bookkeeping.has_explained_size and view.is_held_back():
        return view.explaining_size(replace(job_state, reason=None))
    arrivals = view.arrivals(view.next_members()) if has_room else None
    if any(member.state.summary.has_called_init for member in active):
        return _steer(view, active, arrivals)
    return view.reconfigure(arrivals) if arrivals else None


def _wind_down(view: ClusterView) -> JobState:
    """Drops the nodes that are done and gone, and lets the others work on."""
    rest = tuple(member for id, member in view.voters.items() if id in view.staying)
    membership = view.job_state.membership.changed_to(replace(view.context.acceptor.membership, members=rest))
    return replace(view.job_state, membership=membership, reason=None).with_bookkeeping(winding_down=True)


def _after_loss(view: ClusterView) -> JobState | None:
    """Goes on without the members that are gone, or waits for them if they are only silent and are needed."""
    could_return = all(member.node.id in view.silent for member in view.gone)
    if not could_return or view.is_enough(view.staying.values()):
        return view.reconfigure(view.losses())
    silent = (view.followers.known.get(member.node.id) for member in view.gone)
    heard_at = min(follower.heard_at if follower else view.since for follower in silent)
    return view.give_up(heard_at, waiting.silence_of(view.gone))


def _after_wrong_size(view: ClusterView) -> JobState:
    """Pauses a generation whose size does not fit the state, or ends a job whose size never can."""
    nodes, why = view.followers.nodes(), fixed_size.explain(view.size)
    min_nodes = admission.min_nodes(view.context.acceptor)
    # An older report that has only just arrived may be from a time when the job had other kinds of nodes.
    is_current = view.size.generation == view.job_state.generation
    if is_current and not fixed_size.is_possible(nodes, view.size.workers, view.policy, min_nodes):
        workers = " or ".join(count(each, "worker") for each in sorted({node.workers for node in nodes}))
        return view.end(Outcome(USAGE, Code.IMPOSSIBLE_SIZE(why, nnodes=view.policy.nnodes, workers=workers)))
    return view.reconfigure(why, view.job_state.with_bookkeeping(has_explained_size=True))


def _steer(view: ClusterView, active: list[Follower], arrivals: Reason | None) -> JobState | None:
    """Steers workers that commit their state. A change waits until all have stopped at one commit."""
    job_state, summaries = view.job_state, [member.state.summary for member in active]
    stage = min(summary.stage for summary in summaries)
    holds_state = all(summary.holds_state for summary in summaries)
    if job_state.stage is LoopStage.OUTSIDE:
        generation, number = job_state.released
        number = number + 1 if generation == job_state.generation else 1
        if stage is LoopStage.FINISHED and all(summary.finishes == number for summary in summaries):
            return replace(job_state, released=(job_state.generation, number))
        must_stop = (
            arrivals or view.drains or (holds_state and not view.size.workers and _has_latecomers(view))
        )
        if must_stop and stage is LoopStage.INSIDE:
            return replace(job_state, stage=LoopStage.STOPPED)
        return None
    if stage < job_state.stage:
        return None
    final_drain = view.final_drain()
    state_lives_on = holds_state and any(member.node.id not in view.drains for member in active)
    if job_state.stage is LoopStage.STOPPED and (final_drain or not state_lives_on):
        return replace(job_state, stage=LoopStage.SAVED)
    return view.end(final_drain) if final_drain else view.reconfigure(arrivals)


def _has_latecomers(view: ClusterView) -> bool:
    """Tells whether workers have become ready that the generation began without."""
    active_ranks = view.job_state.active_ranks.items()
    return any(set(_ready_ranks(view, view.staying[id])) - set(ranks) for id, ranks in active_ranks)


def _ready_ranks(view: ClusterView, member: Follower) -> tuple[int, ...]:
    """Returns the local ranks that could take part now. Without --min-workers, it is all or none."""
    ready = member.state.summary.ready
    return ready if view.policy.min_workers or len(ready) == member.node.workers else ()


# During a pause.


def _while_paused(view: ClusterView) -> JobState | None:
    job_state, followers, timeouts = view.job_state, view.followers, view.context.timeouts
    members = view.next_members()
    if failed := failures.failed_among(view, members):
        return failures.after_failure(view, failed)
    if ending := _instead_of_training_again(view):
        return ending
    if view.gone or {member.node.id for member in members} != view.voters.keys():
        return view.reconfigure(view.losses() or view.arrivals(members) or _still_loading(view, members))
    if job_state.discarded < job_state.generation and any(
        each.state.summary.needs_restart for each in members
    ):
        return view.restart_all(Code.STATE_IS_LOST())
    is_short = not view.can_start(members)
    if (is_short or not job_state.recovering) if view.drains and view.final_drain() else view.free_to_go:
        return view.reconfigure(None)
    if is_short and view.policy.has_fixed_nodes and not view.size.workers:
        return view.give_up(view.since, Code.SCHEDULER_TO_SHRINK(job_state.reason), SCHEDULER_PATIENCE)
    if is_short:
        earlier = job_state.reason and job_state.reason.without(Code.FIXED_SIZE)
        earlier = None if earlier and earlier.code is Code.FIXED_SIZE else earlier
        at_most = SCHEDULER_PATIENCE if view.policy.has_fixed_nodes else math.inf
        return view.give_up(view.since, joined(waiting.more_nodes(view.context, followers), earlier), at_most)
    if slow := waiting.unprepared(job_state, followers):
        stopping_takes = timeouts.grace if job_state.generation else 0.0
        return view.give_up(view.since + stopping_takes + timeouts.extra_import_time, slow)
    if job_state.recovering != any(member.state.summary.holds_state for member in members):
        return view.reconfigure(Code.NO_STATE_LEFT() if job_state.recovering else None)
    # Their agents end these workers, and new ones that do not get ready, at the group's timeout.
    if any(member.state.summary.awaited for member in members):
        return _without_busy_ranks(view, members)
    active_ranks = _active_ranks(view, members)
    if len(members) < view.policy.max_nodes and followers.spares_are_on_their_way():
        return None
    minds_rank_0 = job_state.recovering and any(member.state.summary.minds_rank_0 for member in members)
    if minds_rank_0 and (pause := _with_new_rank_0(view, members)):
        return pause
    # To go on without the first worker would make another one rank 0.
    if active_ranks is None or (minds_rank_0 and 0 not in active_ranks.get(members[0].node.id, (0,))):
        return None
    if followers.still_stopping(job_state.bookkeeping.leavers):
        return None
    if not view.clock.reached(view.clock.awake + job_state.bookkeeping.resume_at - view.age):
        return None
    return _next_generation(view, members, active_ranks)


def _without_busy_ranks(view: ClusterView, members: list[Follower]) -> JobState | None:
    """Ends a job that has to stop, and so has its agents save the last commit while there is time."""
    final_drain = view.final_drain() if view.drains else None
    can_save = any(member.state.summary.holds_commits for member in members)
    if final_drain and can_save and view.clock.reached(view.since + DRAIN_PATIENCE):
        return view.end(final_drain)
    return None


def _with_new_rank_0(view: ClusterView, members: list[Follower]) -> JobState | None:
    """Replaces a worker that would be rank 0 and has not begun as that, unless the state would go with it."""
    first, *others = members
    summary, reason = first.state.summary, Code.NEW_RANK_0(node=first.node.name)
    if 0 not in summary.ready or summary.first_began_as_rank_0:
        return None
    peers = (other for other in others if other.state.generation >= first.state.generation)
    if summary.first_is_sole_holder and not any(peer.state.summary.holds_state for peer in peers):
        has_never_healed = summary.held_records == HeldRecords()  # So it has only what the script has made.
        return view.restart_all(reason) if summary.holds_commits or has_never_healed else None
    return replace(view.reconfigure(reason), replaces_rank_0=True)


def _next_generation(view: ClusterView, members: list[Follower], active_ranks: ActiveRanks) -> JobState:
    job_state, limit = view.job_state, view.policy.max_reconfigurations
    membership = view.context.acceptor.membership
    digest = zlib.crc32(repr((job_state.restarts, sorted(view.voters))).encode())
    reconfigurations = job_state.bookkeeping.reconfigurations
    if job_state.generation and digest != job_state.bookkeeping.digest:
        reconfigurations += 1
    if limit is not None and reconfigurations > limit:
        return view.end(Outcome(1, Code.TOO_MANY_RECONFIGURATIONS(job_state.reason, limit=limit)))
    keeps_slots = job_state.recovering or any(member.state.summary.holds_commits for member in members)
    if membership.members[0].slots and not keeps_slots:
        packed = job_state.membership.changed_to(placement.without_slots(membership))
        job_state = replace(job_state, membership=packed)
    job_state = replace(job_state, reason=None, cause=None).with_bookkeeping(
        started_at=view.age, digest=digest, reconfigurations=reconfigurations, vacant_ranks=(), leavers=()
    )
    if not view.is_held_back():
        job_state = job_state.with_bookkeeping(has_explained_size=False)
    store = members[0].state.store
    return replace(job_state, generation=job_state.generation + 1, store=store, active_ranks=active_ranks)


def _still_loading(view: ClusterView, members: list[Follower]) -> Reason | None:
    chosen = {member.node.id for member in members}
    left_out = (view.staying[id] for id in view.voters if id not in chosen)
    names = [follower.node.name for follower in left_out if not follower.state.loaded]
    return Code.STILL_LOADING(nodes=short_list(names)) if names else None


def _instead_of_training_again(view: ClusterView) -> JobState | None:
    """Ends a job that has lost a node after its training, once the remaining workers have ended."""
    cause, summaries = view.job_state.cause, [each.state.summary for each in view.followers.present.values()]
    if not view.has_returned or waiting.unprepared(view.job_state, view.followers):
        return None
    if any(summary.holds_state or summary.awaited for summary in summaries):
        return None
    has_failed = cause is not None and cause.kind is not FailureKind.NODE_LOST and cause.attempt != EXCUSED
    if has_failed or not any(summary.completed for summary in summaries):
        return view.end_without_survivor() if view.policy.fails_without_survivor else None
    if view.policy.fails_without_survivor:  # In such a job, the workers that are left speak for all.
        return view.end(Outcome(0))
    return view.end(Outcome(NODE_LOST, Code.LOST_AFTER_TRAINING()))


def _active_ranks(view: ClusterView, members: list[Follower]) -> ActiveRanks | None:
    """Returns the `active_ranks` of the next generation, or None while too few are ready for a recovery."""
    if view.size.workers:
        return _active_ranks_at_fixed_size(view, members)
    if not view.job_state.recovering:
        return {}
    ready = {member.node.id: _ready_ranks(view, member) for member in members}
    partial = [member for member in members if len(ready[member.node.id]) < member.node.workers]
    if view.policy.node_counts:
        is_enough = not partial
    elif view.policy.min_workers:
        has_minimum = sum(map(len, ready.values())) >= view.policy.min_workers
        is_enough = not partial or (has_minimum and not _awaits_new_node(view, partial))
    else:
        # Only a node that has just joined is not waited for.
        are_new = all(
            view.job_state.is_idle(each.node) and not each.state.summary.holds_state for each in partial
        )
        is_enough = are_new and view.is_enough(member for member in members if member not in partial)
    return {member.node.id: ready[member.node.id] for member in partial} if is_enough else None


def _active_ranks_at_fixed_size(view: ClusterView, members: list[Follower]) -> ActiveRanks | None:
    wanted = fixed_size.local_ranks(members, view.size.workers)
    are_ready = all(set(wanted[each.node.id]) <= set(each.state.summary.ready) for each in members)
    partial = (each.node for each in members if len(wanted[each.node.id]) < each.node.workers)
    return (
        {node.id: wanted[node.id] for node in partial} if are_ready or not view.job_state.recovering else None
    )


def _awaits_new_node(view: ClusterView, partial: list[Follower]) -> bool:
    """Tells whether to wait for an added node's workers, so that survivors are interrupted only once."""
    if not view.policy.fails_without_survivor or view.job_state.cause:
        return False
    is_new = any(not member.state.generation for member in partial)
    return is_new and not view.clock.reached(view.since + LOADING_PATIENCE)
