"""A coordinator's record of the nodes that follow it, and its requests for their stacks."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from reconvene.errors import NODE_LOST, USAGE
from reconvene.membership import messages as m
from reconvene.membership import stack_groups
from reconvene.membership.clock import NEVER
from reconvene.membership.collectives import RankLog
from reconvene.membership.context import OWN_LINK, Context
from reconvene.membership.model import Node, Outcome
from reconvene.membership.policy import admission
from reconvene.membership.progress import HeardProgress
from reconvene.reasons import Code, Reason

SPARES_PATIENCE = 0.25  # How long a new coordinator waits for its predecessor's spares to join it.
# Only so many bytes of whole member lists go out in one step, which would otherwise hold the heartbeats up.
MAX_GREETING_BYTES = 16 * 1024 * 1024
STACKS_DEADLINE = 12.0  # It is longer than a node waits for its own workers' stacks.
NO_ANSWER = "its agent has not answered"


@dataclass
class Follower:
    """What a coordinator knows of one node."""

    link: int
    join: m.Join
    node: Node
    state: m.NodeState
    heard_at: float
    stamp: float  # The latest reading of the node's own clock.
    undecided: bool
    number: int  # The last job state that it is known to hold.
    echoed: float = NEVER  # The stamp of the last heartbeat that it has acknowledged.
    failure_seen_at: float = NEVER
    stall_seen_at: float = NEVER
    exit_seen_at: float = NEVER
    in_touch_since: float = NEVER  # It has not been silent since then, as far as this coordinator knows.
    greeted: bool = False  # It has been told the job state and its part in it.
    has_voted: bool = False  # It has voted for that job state, and so holds it.
    began_at: float = 0.0  # When it started, which may be before this node did.
    heard: HeardProgress = field(default_factory=HeardProgress)


class FollowerTable:
    """The nodes that follow a coordinator, its own among them, and what it remembers of those that did."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.by_link: dict[int, Follower] = {}
        self.present: dict[str, Follower] = {}
        self.known: dict[str, Follower] = {}  # This also has those that have gone.
        self.last_arrival = context.clock.awake
        self.acked_elsewhere = NEVER  # When any of them may last have backed another coordinator's leases.
        self.conflict: Outcome | None = None
        """Why this node must end before a run has started. If the nodes' flags disagree, all of them end."""
        self._expected_spares = context.spares
        self._all_come_by = context.clock.awake + SPARES_PATIENCE
        self._rank_holders: dict[int, Follower] = {}
        self._contenders: dict[int, dict[int, tuple[m.Join, float]]] = {}
        """By a holder's link and then by their own, the nodes that want its --node-rank, and since when."""

    def nodes(self) -> list[Node]:
        """Returns the nodes that are present."""
        return [follower.node for follower in self.present.values()]

    def voters(self) -> list[Follower]:
        """Returns the members that are present."""
        voters = self._context.acceptor.voters
        return [follower for id, follower in self.present.items() if id in voters]

    def spares(self) -> list[Node]:
        """Returns the nodes that are present and staying, but are no members."""
        voters = self._context.acceptor.voters
        return [each.node for id, each in self.present.items() if id not in voters and not each.state.leaving]

    def last_exit(self, generation: int) -> float:
        """Returns when a node's workers last exited. The others may have waited for them until then."""
        exited = (each for each in self.known.values() if each.state.exited)
        return max(
            (each.exit_seen_at for each in exited if each.state.generation == generation), default=NEVER
        )

    def to_greet(self) -> list[Follower]:
        """Returns the followers that are to be told the job state now. The others come in the next step."""
        acceptor = self._context.acceptor
        waiting = [follower for follower in self.present.values() if not follower.greeted]
        size = sum(map(len, acceptor.job_state.membership.tables)) if acceptor.job_state else 1
        holding = (acceptor.number, acceptor.earlier.number if acceptor.earlier else None)
        lacking = [each for each in waiting if each.number not in holding and each.link != OWN_LINK]
        later = {follower.link for follower in lacking[max(MAX_GREETING_BYTES // size, 1) :]}
        if later:
            self._context.clock.wake_in(0)
        return [follower for follower in waiting if follower.link not in later]

    def spares_are_on_their_way(self) -> bool:
        """Tells whether the previous coordinator's spares may be about to join this one."""
        are_missing = len(self.spares()) < self._expected_spares
        return are_missing and not self._context.clock.reached(self._all_come_by)

    def still_stopping(self, leavers: Iterable[str]) -> bool:
        """Tells whether any of these nodes may still have workers. Each hangs up once they have stopped."""
        clock = self._context.clock
        return any(
            id in self.present or (id not in self.known and not clock.reached(self._all_come_by))
            for id in leavers
        )

    def admit(self, link: int, join: m.Join) -> None:
        """Takes a node in, turns it away, or has it wait for the holder of its --node-rank to answer."""
        context, node = self._context, join.node
        acceptor, now = context.acceptor, context.clock.awake
        if earlier := self.present.get(node.id):
            self.drop(earlier.link)
        commands = acceptor.membership.commands
        reason = admission.disagreement(context.node, acceptor.policy, node, join.policy)
        if acceptor.run and not join.run and node.id not in acceptor.voters:
            reason = admission.another_job(context.node, acceptor.policy, commands, node) or reason
        own = self.by_link.get(OWN_LINK)
        our_former_commands = own.join.former_commands if own else ()
        ours = commands or our_former_commands or (context.node.command,)
        is_unrelated = reason or set(ours).isdisjoint(join.former_commands or (node.command,))
        if join.former_commands and link != OWN_LINK and is_unrelated:
            self._reject(link, Outcome(NODE_LOST, Code.JOB_REPLACED(node=node.name, other=context.node.name)))
        elif not acceptor.run and our_former_commands and is_unrelated:
            context.close(link)
            self._stop(Outcome(NODE_LOST, Code.JOB_REPLACED(node=context.node.name, other=node.name)))
        elif reason:
            self._reject_for_usage(link, node, reason)
        elif node.rank in self._rank_holders:
            holder = self._rank_holders[node.rank]
            # The holder may be this very node's dead predecessor, so it has to answer a new heartbeat.
            self._contenders.setdefault(holder.link, {})[link] = (join, context.clock.now)
            if holder.link == OWN_LINK:
                self._turn_contenders_away(holder, context.clock.now)
        else:
            follower = Follower(link, join, node, join.state, now, join.stamp, join.undecided, join.number)
            follower.failure_seen_at = follower.stall_seen_at = self.last_arrival = now
            follower.exit_seen_at = now if join.state.exited else NEVER
            follower.began_at = now - join.awake
            before = self.known.get(node.id)
            is_back_at_once = before and now - before.heard_at < acceptor.policy.heartbeat_timeout
            follower.in_touch_since = before.in_touch_since if before and is_back_at_once else now
            self.by_link[link] = self.present[node.id] = self.known[node.id] = follower
            self.acked_elsewhere = max(self.acked_elsewhere, now - join.acked_ago)
            if node.rank is not None:
                self._rank_holders[node.rank] = follower

    def note_ack(self, follower: Follower, ack: m.HeartbeatAck) -> None:
        """Records the answer to a heartbeat."""
        follower.echoed, follower.stamp = ack.echo, ack.stamp
        follower.heard.hear(ack.progress, ack.stamp, self._context.clock.now)
        if follower.link in self._contenders:
            self._turn_contenders_away(follower, ack.echo)

    def note_state(self, follower: Follower, state: m.NodeState) -> None:
        """Records a node's new state, and when its failure, stall or exit was first heard of."""
        if not follower.state.failure or follower.state.pause != state.pause:
            follower.failure_seen_at = self._context.clock.awake
        if not follower.state.stalled:
            follower.stall_seen_at = self._context.clock.awake
        if state.exited and not follower.state.exited:
            follower.exit_seen_at = self._context.clock.awake
        follower.state = state

    def drop(self, link: int) -> None:
        """Closes a link, and lets a node in that has waited for its --node-rank."""
        self._context.close(link)
        for contenders in self._contenders.values():
            contenders.pop(link, None)
        if follower := self.by_link.pop(link, None):
            del self.present[follower.node.id]
            if follower.node.rank is not None:
                del self._rank_holders[follower.node.rank]
            for contender, (join, _) in self._contenders.pop(link, {}).items():
                self.admit(contender, join)

    def drop_silent(self) -> None:
        """Hangs up on silent nodes. They call again if they can, which is quicker than TCP recovers."""
        clock, timeout = self._context.clock, self._context.acceptor.policy.heartbeat_timeout
        limit = clock.awake - timeout + 1.0  # `reached` sets an alarm, so ask it only of those nearly due.
        for follower in [each for each in self.by_link.values() if each.heard_at < limit]:
            if follower.link != OWN_LINK and clock.reached(follower.heard_at + timeout):
                self.drop(follower.link)

    def forget_gone(self) -> None:
        """Forgets the nodes that are neither present nor members."""
        if len(self.known) > len(self.present):
            voters = self._context.acceptor.voters
            self.known = {id: each for id, each in self.known.items() if id in self.present or id in voters}

    def close(self, last_message: m.ToFollower | None) -> None:
        """Closes every follower's link, after sending the last message."""
        waiting = [link for contenders in self._contenders.values() for link in contenders]
        for link in (*self.by_link, *waiting):
            if last_message and link != OWN_LINK:
                self._context.send(link, last_message)
            self._context.close(link)

    def _turn_contenders_away(self, holder: Follower, alive_at: float) -> None:
        contenders, name = self._contenders[holder.link], holder.node.name
        for link, (join, since) in list(contenders.items()):
            if since <= alive_at and not holder.state.leaving:
                del contenders[link]
                node = join.node
                if join.was_member:
                    reason = Code.NODE_REPLACED(node=node.name, other=name, rank=node.rank)
                    self._reject(link, Outcome(NODE_LOST, reason))
                else:
                    self._reject_for_usage(
                        link, node, Code.NODE_RANK_TAKEN(node=name, other=node.name, rank=node.rank)
                    )

    def _reject(self, link: int, outcome: Outcome) -> None:
        self._context.send(link, m.Reject(outcome))
        self._context.close(link)

    def _stop(self, outcome: Outcome) -> None:
        self.conflict = outcome
        self._context.clock.wake_in(0)

    def _reject_for_usage(self, link: int, node: Node, reason: Reason) -> None:
        """Rejects a node for a mistake in the flags, which also ends its job if that has not started."""
        self._reject(link, Outcome(USAGE, reason))
        if not self._context.acceptor.run and any(each.command == node.command for each in self.nodes()):
            self._stop(Outcome(USAGE, reason))
        else:
            self._context.say(Code.TURNED_NODE_AWAY(reason))


class StackRequest:
    """Asks the members where their workers stand, with one request open at a time."""

    def __init__(self, context: Context, followers: FollowerTable) -> None:
        self._context = context
        self._followers = followers
        self._name = ""
        self._opened_at = NEVER
        self._asked: list[Follower] = []

    def poll_or_request(self, moment: float) -> list[stack_groups.StackGroup] | None:
        """Returns stacks that are no older than this moment. Until it has them, it asks and returns None."""
        context = self._context
        if not context.clock.reached(moment) or self._is_open():
            return None
        if self._opened_at >= moment:
            return stack_groups.fold(group for each in self._asked for group in self._stacks_of(each))
        self._opened_at, self._name = context.clock.awake, f"{context.node.id} {context.clock.awake}"
        self._asked = self._followers.voters()
        for follower in self._asked:
            context.send(follower.link, m.RequestStacks(self._name))
        return None

    def collectives(self) -> list[RankLog]:
        """Returns the ranks' latest collectives, which have come with the stacks."""
        answers = (each.state for each in self._asked if each.state.stack_request == self._name)
        return [each for state in answers for each in state.collectives]

    def _stacks_of(self, follower: Follower) -> tuple[stack_groups.StackGroup, ...]:
        """Returns a node's answer. Without one its ranks are unseen, or the rest would pass for the job."""
        state, job_state = follower.state, self._context.acceptor.job_state
        if state.stack_request == self._name:
            return state.stack_groups
        first, local_ranks = state.ranks.first_rank, state.ranks.local_ranks
        if not (job_state and job_state.store and state.generation == job_state.generation and local_ranks):
            return ()
        ranks, unseen = tuple(range(first, first + len(local_ranks))), stack_groups.RankActivity.UNSEEN
        return (stack_groups.StackGroup(ranks, unseen, NO_ANSWER, follower.node.host, local_ranks[0], 0),)

    def _is_open(self) -> bool:
        present = (each for each in self._asked if each.link in self._followers.by_link)
        is_awaited = any(each.state.stack_request != self._name for each in present)
        return is_awaited and not self._context.clock.reached(self._opened_at + STACKS_DEADLINE)
