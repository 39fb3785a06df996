"""The input of one policy decision, and the pause or the end that may come of it."""

import math
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.membership.context import Context
from reconvene.membership.followers import Follower, FollowerTable, StackRequest
from reconvene.membership.members import JobMember
from reconvene.membership.model import NO_RANK, Failure, FailureKind, LoopStage, Outcome
from reconvene.membership.policy import admission, backoff, fixed_size, holders, placement
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason, joined
from reconvene.text import LISTED, short_list

LOADING_PATIENCE = 60.0  # How long a pause waits for a node that is slow to load, and is not needed.


class ClusterView:
    """One look at a run in which every voter is present, dead or silent."""

    def __init__(
        self,
        context: Context,
        followers: FollowerTable,
        stack_request: StackRequest,
        silent: Collection[str],
        since: float,
        had_outage: bool,
    ) -> None:
        assert context.acceptor.job_state
        self.context = context
        self.clock = context.clock
        self.voters = context.acceptor.voters
        self.age = context.acceptor.age
        self.job_state = context.acceptor.job_state
        self.policy = self.job_state.policy
        self.followers = followers
        self.stack_request = stack_request
        self.silent = silent
        self.since = since  # When the coordinator learned the job state.
        # Members also connect anew when a coordinator that is done leaves, which excuses no failure.
        self.had_outage = had_outage and not self.job_state.bookkeeping.winding_down
        self.staying = {id: each for id, each in followers.present.items() if not each.state.leaving}
        self.gone = [member for id, member in self.voters.items() if id not in self.staying]
        self.drains = {id: each.state.drain for id, each in self.staying.items() if each.state.drain}
        # The other draining nodes take part in one more generation, to hand their state over.
        self.free_to_go = self._free_to_go() if self.drains else set()
        self.size = fixed_size.required(followers.known.values())

    @property
    def has_returned(self) -> bool:
        """Tells whether an elastic function has been allowed to return in the latest generation."""
        return self.job_state.released[0] == self.job_state.generation > 0

    def leaving(self, member: JobMember) -> Outcome | None:
        """Returns why a member leaves, if it has said so and is still connected."""
        follower = self.followers.present.get(member.node.id)
        return follower.state.leaving if follower else None

    def is_enough(self, followers: Iterable[Follower]) -> bool:
        """Tells whether the job can run on these nodes."""
        nodes = [follower.node for follower in followers]
        return admission.is_enough(self.context.acceptor, nodes, size=self.size.workers)

    def can_start(self, members: list[Follower]) -> bool:
        """Tells whether a generation can have all of these nodes, and no other."""
        has_size = self.size.workers in (0, sum(member.node.workers for member in members))
        return self.is_enough(members) and bool(has_size or self.policy.min_workers)

    def is_held_back(self) -> bool:
        """Tells whether the job would go on with another number of workers, if its state allowed that."""
        if not self.size.workers:
            return False
        willing = {id: each for id, each in self.staying.items() if id not in self.drains}
        places = placement.select(self.job_state, self.context.acceptor, willing)
        nodes = [follower.node for follower in places if follower]
        differs = sum(node.workers for node in nodes) != self.size.workers
        return differs and admission.is_enough(self.context.acceptor, nodes)

    def explaining_size(self, job_state: JobState) -> JobState:
        """Adds to a job state's reason why the job keeps its size, unless that has been said."""
        if job_state.bookkeeping.has_explained_size:
            return job_state
        reason = joined(job_state.reason, fixed_size.explain(self.size))
        return replace(job_state, reason=reason).with_bookkeeping(has_explained_size=True)

    def restart_all(self, reason: Reason) -> JobState:
        """Returns a pause that no worker outlives, and that costs no restart."""
        job_state = backoff.note_progress(self.job_state, self.age)
        return self.reconfigure(reason, replace(job_state, discarded=job_state.generation))

    def next_members(self) -> list[Follower]:
        """Returns the nodes that a generation would have if it began now, by rank."""
        # A drained node that has been let go is about to leave, and must not be taken for a spare.
        willing = {
            id: each for id, each in self.staying.items() if id in self.voters or id not in self.drains
        }
        return list(filter(None, self._select(self.job_state, willing)))

    def arrivals(self, members: list[Follower]) -> Reason | None:
        """Returns the news of those among the next members that are new, if any are."""
        names = [member.node.name for member in members if member.node.id not in self.voters]
        return Code.NODES_JOINED(nodes=short_list(names)) if names else None

    def losses(self) -> Reason | None:
        """Returns the news of the members that are gone, if any are."""
        return listed([self._loss_of(member) for member in self.gone])

    def final_drain(self) -> Outcome | None:
        """Returns how the job ends, if it cannot or must not go on without the nodes that are draining."""
        final = [drain for drain in self.drains.values() if drain.ends_job]
        if not self.is_enough(follower for id, follower in self.staying.items() if id not in self.drains):
            final += self.drains.values()
        return final[0].outcome if final else None

    def end(self, outcome: Outcome) -> JobState:
        """Returns the job state that ends the job."""
        return replace(self.job_state, outcome=outcome)

    def end_without_survivor(self) -> JobState:
        """Ends a job that must not start all its workers again."""
        return self.end(Outcome(1, Code.SEVERAL(self.job_state.reason, Code.NO_WORKER_LEFT())))

    def give_up(self, since: float, waiting_for: Reason | None, at_most: float = math.inf) -> JobState | None:
        """Ends the job once a wait has lasted for the join timeout, or `at_most` so long."""
        patience = min(self.context.timeouts.join, at_most)
        if not self.clock.reached(since + patience):
            return None
        status = NODE_LOST if self.job_state.generation else NEVER_FORMED
        return self.end(Outcome(status, Code.GAVE_UP(waiting_for, seconds=patience)))

    def reconfigure(self, reason: Reason | None, counted: JobState | None = None) -> JobState:
        """Returns a pause with the next members, or the end if the job cannot go on with them.

        After a failure, `counted` is the job state with what that failure costs.
        """
        final_drain = self.final_drain()
        # A job that has to stop goes on for one more commit, to save it.
        willing = {id: each for id, each in self.staying.items() if final_drain or id not in self.free_to_go}
        # A host whose network comes and goes would otherwise restart the job without end.
        unreachable = {member.node.host for member in self.gone if member.node.id in self.silent}
        unreachable -= {follower.node.host for follower in willing.values()}
        job_state = counted or backoff.note_progress(self.job_state, self.age)
        job_state = backoff.count_failure(job_state, sorted(unreachable), self.age)
        places = self._select(job_state, willing)
        members = list(filter(None, places))
        are_kept = job_state.discarded < job_state.generation
        recovering = are_kept and any(member.state.summary.holds_state for member in members)
        is_short = not self.can_start(members)
        if final_drain and (is_short or not recovering):
            return self.end(final_drain)
        leaving = (follower.state.leaving for follower in self.followers.voters())
        if is_short and (outcome := next((each for each in leaving if each and each.status), None)):
            return self.end(outcome)
        has_run = self.job_state.store or self.job_state.recovering
        if self.policy.node_loss_counts_as_restart and self.gone and has_run and not recovering:
            if job_state.restarts >= self.policy.max_restarts:
                return self.end(Outcome(NODE_LOST, Code.NO_RESTART_LEFT(reason)))
            job_state = replace(job_state, restarts=job_state.restarts + 1)
        # Workers whose elastic function has returned hold no state, but may be about to succeed.
        has_lost_state = self.job_state.recovering and not (recovering or self.has_returned)
        if has_lost_state and self.policy.fails_without_survivor:
            return self.end_without_survivor()
        drained = [drain.outcome.reason for id, drain in self.drains.items() if id not in willing]
        late = [each.node.name for each in members if each.node.id in self.drains and not final_drain]
        stays = Code.STAYS_TO_HAND_OVER(nodes=short_list(late)) if late and self.job_state.store else None
        pause = self._pause(job_state, places, recovering, joined(reason, listed(drained), stays))
        waits_for_all = self.size.workers and self.policy.min_workers and recovering and pause.cause
        return self.explaining_size(pause) if waits_for_all or self.is_held_back() else pause

    def _free_to_go(self) -> set[str]:
        """Returns the draining nodes whose state the job has elsewhere, or could not take over."""
        summaries = {id: self.staying[id].state.summary for id in self.drains}
        free = {id for id, summary in summaries.items() if not summary.must_stay}
        if not any(id in self.voters and id not in self.drains for id in self.staying):
            return free
        # If a node has stopped with all the others and still has the only copy, another stop would not help.
        disturbed = {id for id in free if self.gone or summaries[id].stage < LoopStage.STOPPED}
        if not self.job_state.store:  # What a member has said of its stop is from before this pause.
            disturbed |= free & self.voters.keys()
        sole_holders = holders.sole_holders(self.staying, self.drains)
        free -= disturbed & sole_holders
        return free - self._to_fill_up(free) if sole_holders - free else free

    def _to_fill_up(self, free: set[str]) -> set[str]:
        """Returns the nodes that stay too, as --world-sizes allows no generation of just the needed ones."""
        rest = [follower for id, follower in self.staying.items() if id not in free]
        needed, members = len(holders.needed(rest, self.voters)), [id for id in self.voters if id in free]
        size = min((count for count in self.policy.node_counts if count >= needed), default=0)
        return set(members[: size - len(rest)]) if len(rest) < size <= len(rest) + len(members) else set()

    def _pause(
        self, job_state: JobState, places: list[Follower | None], recovering: bool, reason: Reason | None
    ) -> JobState:
        members, before = list(filter(None, places)), self.context.acceptor.membership
        left_out = {member.node.host for member in before.members} - {member.node.host for member in members}
        blacklist = backoff.blacklist(job_state, self.age)
        blacklisted = (backoff.describe(failures) for host, failures in blacklist.items() if host in left_out)
        membership = placement.new_membership(members, self.context.node.id, before)
        summaries = (member.state.summary for member in members)
        if any(summary.has_called_init or summary.holds_commits for summary in summaries):
            membership = placement.with_slots(membership, before)
        nodes = (member.node for member in members)
        idle = (node for node in nodes if node.id not in self.voters or job_state.is_idle(node))
        present = self.followers.present.items()
        return replace(
            job_state,
            membership=job_state.membership.changed_to(membership),
            pause=job_state.number + 1,
            cause=job_state.cause or self._lost_node(),
            reason=joined(reason, *blacklisted),
            store=None,
            recovering=recovering,
            replaces_rank_0=False,
            active_ranks={node.id: () for node in idle} if recovering else {},
            stage=LoopStage.OUTSIDE,
        ).with_bookkeeping(
            vacant_ranks=tuple(rank for rank, member in enumerate(places) if member is None),
            leavers=tuple(id for id, each in present if each.state.leaving and each.state.generation),
            winding_down=False,
        )

    def _select(self, job_state: JobState, willing: dict[str, Follower]) -> list[Follower | None]:
        """Places these nodes. Any whose imports hang join later, if the job can start without them."""
        loaded = {id: follower for id, follower in willing.items() if follower.state.loaded}
        patience = min(LOADING_PATIENCE, self.context.timeouts.join)
        are_awaited = len(loaded) < len(willing) and not self.job_state.store
        if are_awaited and self.is_enough(loaded.values()) and self.clock.reached(self.since + patience):
            willing = loaded
        return placement.select(job_state, self.context.acceptor, willing, self.size.workers)

    def _loss_of(self, member: JobMember) -> Reason:
        if outcome := self.leaving(member):
            return outcome.reason
        if member.node.id in self.silent:
            return Code.NODE_SILENT(node=member.node.name, seconds=self.policy.heartbeat_timeout)
        return Code.NODE_ENDED(node=member.node.name)

    def _lost_node(self) -> Failure | None:
        for node in (member.node for member in self.gone):
            if node.id not in self.followers.present:
                return Failure(NO_RANK, NO_RANK, node.host, node.pid, 0, kind=FailureKind.NODE_LOST)
        return None


def listed(reasons: list[Reason]) -> Reason | None:
    """Returns a list of the first few reasons, so that it stays short in any job, or None for none."""
    if len(reasons) > LISTED:
        return Code.LONG_LIST(*reasons[:LISTED], more=len(reasons) - LISTED)
    return Code.LIST(*reasons) if reasons else None
