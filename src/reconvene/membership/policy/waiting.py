"""What a node waits for, when it says so, and when it gives up."""

from collections.abc import Sequence

from reconvene.constants import REMINDER
from reconvene.membership.clock import NEVER
from reconvene.membership.consensus import Acceptor
from reconvene.membership.context import BackendStatus, Context
from reconvene.membership.followers import Follower, FollowerTable
from reconvene.membership.members import JobMember
from reconvene.membership.model import RequiredSize
from reconvene.membership.policy import admission, backoff, fixed_size
from reconvene.membership.policy.view import listed
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason, joined
from reconvene.text import short_list

QUIET = 1.0  # A wait is worth a line once it has lasted this long, and again after each reminder.
SLOW_PREPARATION = 10.0  # Importing torch often takes several seconds, which is no news.


def to_bootstrap(
    context: Context, followers: FollowerTable, status: BackendStatus
) -> tuple[Reason | None, bool]:
    """Returns what nodes without a run wait for, and whether they could start one by themselves."""
    present, policy = followers.present.values(), context.acceptor.policy
    if present and all(follower.join.was_member for follower in present) and not status.is_unfinished:
        return joined(Code.FORMER_JOB(), None if status.may_bootstrap else status.obstacle), False
    if not status.may_bootstrap:
        return status.obstacle, False
    if len(present) >= policy.max_nodes:
        return None, True
    if not admission.is_enough(context.acceptor, followers.nodes(), to_start=True):
        return joined(more_nodes(context, followers), status.hint), False
    wanted = None if policy.start_slots else more_nodes(context, followers)
    return joined(wanted, status.hint if status.too_early else None), True


def to_resume(context: Context, followers: FollowerTable, paused_at: float) -> Reason | None:
    """Returns what the members wait for while none of them is missing."""
    acceptor, job_state = context.acceptor, context.acceptor.job_state
    if not job_state or job_state.store:
        return None
    size = fixed_size.required(followers.known.values())
    if not admission.is_enough(acceptor, [each.node for each in acceptor.voters.values()], size=size.workers):
        return more_nodes(context, followers)
    if slow := unprepared(job_state, followers):
        return slow if context.clock.awake - paused_at >= SLOW_PREPARATION else None
    present, members = followers.present, followers.voters()
    if leavers := [present[id].node.name for id in job_state.bookkeeping.leavers if id in present]:
        return Code.STOPPING_WORKERS(nodes=short_list(leavers))
    if ranks := sorted(rank for member in members for rank in member.state.summary.awaited):
        return Code.BUSY_RANKS(ranks=short_list(ranks))
    starting = [each.node.name for each in members if len(each.state.summary.ready) < each.node.workers]
    if not (starting and job_state.recovering):
        return None
    why = fixed_size.explain(size) if job_state.policy.min_workers else None
    return joined(Code.NEW_WORKERS(nodes=short_list(starting)), why)


def as_spare(acceptor: Acceptor, spare: Follower, size: RequiredSize) -> Reason | None:
    """Returns what a node that is no member waits for."""
    assert acceptor.job_state
    if failures := backoff.blacklist(acceptor.job_state, acceptor.age).get(spare.node.host):
        return Code.COOL_DOWN(backoff.describe(failures))
    has_room = len(acceptor.voters) < acceptor.policy.max_nodes
    return (
        joined(Code.SPARE(), fixed_size.explain(size) if has_room else None) if spare.state.loaded else None
    )


def more_nodes(context: Context, followers: FollowerTable) -> Reason:
    """Returns how many nodes or slots are here, of those that the job needs."""
    nodes, policy = followers.nodes(), context.acceptor.policy
    hosts = short_list([node.host for node in nodes])
    size = fixed_size.required(followers.known.values())
    if size.workers and admission.is_enough(context.acceptor, nodes):
        here = sum(node.workers for node in nodes)
        reason = Code.MORE_WORKERS(fixed_size.explain(size), here=here, needed=size.workers, hosts=hosts)
    elif slots := policy.min_slots if context.acceptor.run else policy.start_slots:
        reason = Code.MORE_SLOTS(here=sum(node.workers for node in nodes), needed=slots, hosts=hosts)
    else:
        reason = Code.MORE_NODES(here=len(nodes), needed=policy.nnodes, hosts=hosts)
    if context.node.rank is None:
        return reason
    missing = sorted(set(range(policy.max_nodes)) - {node.rank or 0 for node in nodes})
    return Code.MISSING_NODE_RANKS(reason, ranks=short_list(missing)) if missing else reason


def unprepared(job_state: JobState, followers: FollowerTable) -> Reason | None:
    """Returns the wait for the members that are not yet prepared for the next generation, if any."""
    members, pause = followers.voters(), job_state.pause
    slow = [each.node.name for each in members if not (each.state.prepared and each.state.pause == pause)]
    if slow and job_state.policy.max_nodes == 1:
        return Code.OWN_PREPARATION()
    return Code.PREPARATION(nodes=short_list(slow)) if slow else None


def silence_of(members: Sequence[JobMember]) -> Reason | None:
    """Returns the wait for these silent members, if there are any."""
    nodes = listed([Code.NODE(host=member.node.host, pid=member.node.pid) for member in members])
    return nodes and Code.SILENT_NODES(nodes)


class WaitTimer:
    """Tells the user what this node waits for, and times the wait while no coordinator can end it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.reason: Reason | None = None
        self._since = 0.0
        self._unviable_since: float | None = 0.0
        self._said: Reason | None = None
        self._said_at = NEVER

    def update(self, reason: Reason | None, *, viable: bool) -> None:
        """Takes a heartbeat's news. Under a viable coordinator, this node has no deadline of its own."""
        now = self._context.clock.awake
        if not self.reason or viable != (self._unviable_since is None):
            self._since = now
        self.reason = reason
        if viable:
            self._unviable_since = None
        elif self._unviable_since is None:
            self._unviable_since = now

    def tick(self) -> Reason | None:
        """Says what the wait is for when that is due, and returns the reason to give up, if it is time."""
        context, timeouts = self._context, self._context.timeouts
        patience = timeouts.join if context.acceptor.run else timeouts.join + timeouts.extra_start_time
        if self._unviable_since is not None and context.clock.reached(self._unviable_since + patience):
            return Code.GAVE_UP(self.reason, seconds=timeouts.join)
        pause = REMINDER if self.reason == self._said else QUIET
        if self.reason and context.clock.awake >= max(self._since + QUIET, self._said_at + pause):
            self._said, self._said_at = self.reason, context.clock.awake
            context.say(Code.WAITING(self.reason))
        return None
