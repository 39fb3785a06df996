"""Says on every node that the job stands still, and because of which rank or link. It ends nothing."""

import textwrap
from collections.abc import Callable, Sequence

from reconvene.membership import messages as m
from reconvene.membership import stack_groups
from reconvene.membership.context import Context
from reconvene.membership.followers import Follower, FollowerTable, StackRequest
from reconvene.membership.policy import hang_analysis, mismatches, waiting
from reconvene.membership.policy.view import listed
from reconvene.membership.stack_groups import RankActivity, StackGroup
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason, joined
from reconvene.text import rank_list

STALL_AFTER = 60.0  # A job has stalled after so long without progress, unless its steps are long.
BUSY_RANK_PATIENCE = 10.0  # A pause shows the stacks of the ranks for which it has waited so long.


class StallReporter:
    """The coordinator's part: it finds the reason once for each stall, and tells it to each node."""

    def __init__(self, context: Context, followers: FollowerTable, stack_request: StackRequest) -> None:
        self._context = context
        self._followers = followers
        self._stack_request = stack_request
        self._subject: object = None  # The pause or the generation, and the way in which it stands still.
        self._since = 0.0
        self._finding: Reason | None = None
        self._told: set[int] = set()
        self.has_progress = False
        """Whether a member is known to make progress. After a takeover that takes until it has joined."""

    def tick(self) -> None:
        """Judges the members' states. The coordinator calls it with each heartbeat, while it has a quorum."""
        job_state, members = self._context.acceptor.job_state, self._followers.voters()
        assert job_state
        working = _working(job_state, members)
        self.has_progress = any(not member.state.stall for member in working)
        find = self._way_to_find(job_state, members, working)
        if (subject := (job_state.pause, job_state.generation, find)) != self._subject:
            self._subject, self._since = subject, self._context.clock.awake
            self._finding, self._told = None, set()
        if find and not self._finding:
            self._finding = find(working or members)
        if self._finding:
            for link in self._followers.by_link.keys() - self._told:
                self._context.send(link, m.StallNews(self._finding))
            self._told = set(self._followers.by_link)

    def _way_to_find(
        self, job_state: JobState, members: list[Follower], working: list[Follower]
    ) -> Callable[[list[Follower]], Reason | None] | None:
        """Returns the method that explains what the job is waiting for, if it waits at all."""
        if not job_state.store:
            is_recovering = job_state.recovering and not waiting.unprepared(job_state, self._followers)
            return self._of_pause if is_recovering else None
        is_whole = len(members) == len(self._context.acceptor.voters)
        if not is_whole or any(member.state.generation != job_state.generation for member in working):
            return None
        stalls = [member.state.stall for member in working if member.state.stall]
        waits_for_peers = any(member.state.summary.waits_for_peers for member in working)
        if not self.has_progress and (waits_for_peers or not all(each.only_waits for each in stalls)):
            return self._of_stall
        return self._of_wait if waits_for_peers else None

    def _of_wait(self, _: list[Follower]) -> Reason | None:
        """Returns the long wait at a return or a stop for ranks that make progress, and so do not stall."""
        groups = self._stack_request.poll_or_request(self._since + 2 * STALL_AFTER) or ()
        if not (late := [each for each in groups if each.doing is RankActivity.BUSY]):
            return None
        ranks = rank_list(sorted(rank for each in late for rank in each.ranks))
        return _with_stacks(Code.WAITING(Code.LATE_RANKS(ranks=ranks)), late, None)

    def _of_stall(self, working: list[Follower]) -> Reason | None:
        seconds = max(member.state.stall.seconds for member in working if member.state.stall)
        released_at = self._followers.last_exit(working[0].state.generation) + seconds
        groups = self._stack_request.poll_or_request(max(self._since, released_at))
        if groups is None or any(member.state.broken_links is None for member in working):
            return None
        odd, links = hang_analysis.suspect(groups), self._broken_links(working)
        if links and odd and odd.doing is RankActivity.WAITING:
            odd = None  # Where the ranks have come to wait is only a result.
        culprit = hang_analysis.headline(odd, groups) if odd else None
        if mismatch := mismatches.behind(groups, self._stack_request.collectives()):
            culprit = mismatch.headline
        why = joined(culprit, links) or Code.NO_SUSPECT()
        return _with_stacks(Code.STALLED(why, seconds=seconds), groups, odd)

    def _broken_links(self, working: list[Follower]) -> Reason | None:
        voters = self._context.acceptor.voters
        return listed(
            [
                Code.BROKEN_LINK(
                    host=member.node.host, other=other.node.host, address=other.address, error=error
                )
                for member in sorted(working, key=lambda each: each.state.ranks.first_rank)
                for id, error in (member.state.broken_links or {}).items()
                if (other := voters.get(id))
            ]
        )

    def _of_pause(self, members: list[Follower]) -> Reason | None:
        """Returns the wait for ranks that are busy, or for new workers, once that has been long."""
        awaited = {rank for member in members for rank in member.state.summary.awaited}
        moment = self._since + (min(BUSY_RANK_PATIENCE, STALL_AFTER) if awaited else STALL_AFTER)
        wait = waiting.to_resume(self._context, self._followers, self._since)
        if not (wait and wait.has(Code.BUSY_RANKS, Code.NEW_WORKERS)):
            return None
        if (groups := self._stack_request.poll_or_request(moment)) is None:
            return None
        late = [
            each for each in groups if awaited & set(each.ranks) or each.doing is not RankActivity.WAITING
        ]
        return _with_stacks(Code.WAITING(wait), late, None)


def _working(job_state: JobState, members: list[Follower]) -> list[Follower]:
    """Returns the members whose workers are to run in this generation, and have not exited."""
    if not job_state.store:
        return []
    active = (member for member in members if not job_state.is_idle(member.node))
    return [
        each for each in active if not (each.state.exited and each.state.generation == job_state.generation)
    ]


def _with_stacks(reason: Reason, groups: Sequence[StackGroup], odd: StackGroup | None) -> Reason:
    first = sorted(groups, key=lambda group: group is not odd)
    stacks = textwrap.indent(stack_groups.describe(first, odd), "  ")
    return Code.WITH_STACKS(reason, stacks=f"\n{stacks}".rstrip())
