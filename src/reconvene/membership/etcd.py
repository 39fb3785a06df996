"""A coordinator's dealings with etcd: taking the leader key, recording job states, and reading the news.

The leader key keeps coordinators from duelling and lets newcomers find the job. Safety needs only that the
recorded job state never goes back within a run; see `consensus`.
"""

from msgspec.structs import replace

from reconvene.constants import LOOPBACK
from reconvene.errors import NEVER_FORMED, NODE_LOST, USAGE
from reconvene.membership import directory, discovery
from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.clock import NEVER
from reconvene.membership.context import Context
from reconvene.membership.coordinator import Coordinator
from reconvene.membership.discovery import ANSWER_MARGIN, BackendVerdict, EndNode, Leading, Registration
from reconvene.membership.members import MemberList
from reconvene.membership.model import Outcome
from reconvene.membership.policy import admission
from reconvene.reasons import Code, Reason

PATIENCE = 1.0  # etcd counts as unavailable while an answer takes longer than this.


class EtcdElection:
    """The backend that elects the coordinator, and keeps the log, through etcd."""

    def __init__(self, context: Context, registration: Registration) -> None:
        self._context = context
        self._registration = registration
        self._seen = m.EtcdState()
        self._membership = MemberList()  # That of the recorded job state.
        self._asked_at = NEVER
        self._asked_in: str | None = None  # Our run when the open transaction began, or None if none is open.
        self._is_stale = False  # The open transaction was begun for a coordinator that has quit since.
        self._has_failed = False  # The last transaction has failed, so even a write waits for its turn.
        self._leader_since = self._state_since = 0.0  # When each key was first seen with its holder or value.

    def tick(self, role: Leading) -> None:
        """Writes what there is to write at once, and otherwise reads the keys from time to time."""
        context, clock, coordinator = self._context, self._context.clock, role.coordinator
        if self._asked_in is not None:
            if not coordinator.status.etcd_trouble and clock.reached(self._asked_at + PATIENCE):
                self._report_trouble(coordinator, "no answer")
            return
        is_our_turn = not context.acceptor.run or role.discovery.has_no_senior
        if not is_our_turn and not clock.reached(coordinator.no_quorum_since + discovery.TAKEOVER):
            return
        txn = self._next_txn(coordinator)
        refresh = min(directory.REFRESH, context.acceptor.policy.heartbeat_timeout / 3)
        pause = refresh if coordinator.status.holds_leader_key else discovery.BACKEND_RETRY
        if ((txn.leader or txn.state) and not self._has_failed) or clock.reached(self._asked_at + pause):
            self._asked_at, self._asked_in = clock.awake, context.acceptor.run
            context.effects.append(e.AskEtcd(txn))

    def withdraw(self) -> None:
        """Leaves the leader key to lapse, or to be taken by one who sees that we no longer want it."""
        self._is_stale = self._asked_in is not None
        self._asked_at = NEVER

    def answered(self, answer: m.EtcdResult, role: Leading | None) -> BackendVerdict:
        """Remembers the keys, and works out what they mean for a node that still coordinates."""
        context = self._context
        is_stale = self._is_stale or self._asked_in != context.acceptor.run
        self._asked_in, self._is_stale, self._has_failed = None, False, isinstance(answer, m.EtcdUnavailable)
        if isinstance(answer, m.EtcdState):
            self._remember(answer)
        if role is None:
            return None
        coordinator = role.coordinator
        coordinator.review_soon()
        if isinstance(answer, m.EtcdUnavailable):
            trouble = self._report_trouble(coordinator, answer.error)
            is_final = answer.denied and not (context.acceptor.run or context.former_run)
            return EndNode(Outcome(USAGE, Code.CANNOT_USE(trouble))) if is_final else None
        if is_stale:
            self._asked_at = NEVER
            return None
        leader, status = answer.leader, coordinator.status
        if status.etcd_trouble:
            status = replace(status, etcd_trouble=None, obstacle=Code.COORDINATOR())
        is_ours = leader is not None and leader.id == context.node.id
        coordinator.update_status(replace(status, holds_leader_key=is_ours))
        if leader and not is_ours:
            if leader.loopback_only and leader.host != context.node.host:
                reason = Code.ETCD_ON_LOOPBACK(host=leader.host, other=context.node.host)
                return EndNode(Outcome(USAGE, reason))
            role.discovery.call(leader.address, leader.port)
        return self._in_a_run(coordinator) if context.acceptor.run else self._without_a_run(role)

    def _report_trouble(self, coordinator: Coordinator, error: str) -> Reason:
        trouble = Code.ETCD_AT(endpoint=self._registration.endpoint, error=error)
        status = replace(coordinator.status, holds_leader_key=False, too_early=True)
        coordinator.update_status(replace(status, etcd_trouble=trouble, obstacle=trouble))
        return trouble

    def _remember(self, keys: m.EtcdState) -> None:
        before, now = self._seen, self._context.clock.awake
        if not (keys.leader and before.leader and keys.leader.id == before.leader.id):
            self._leader_since = now
        if keys.state and keys.revisions[1] != before.revisions[1]:
            self._state_since = now
            if not before.state or keys.state.job_state.membership != before.state.job_state.membership:
                self._membership = keys.state.job_state.membership.unpack()
        self._seen = keys

    def _next_txn(self, coordinator: Coordinator) -> m.EtcdTxn:
        """Returns the next transaction. It only reads, unless we are up to date and may be the leader."""
        context, seen = self._context, self._seen
        acceptor, node, leader = context.acceptor, context.node, seen.leader
        recorded = seen.state.job_state if seen.state else None
        is_behind = recorded and (recorded.run != acceptor.run or recorded.number > acceptor.number)
        if seen == m.EtcdState() or (acceptor.run and (is_behind or not context.is_voter)):
            return m.EtcdTxn(seen)
        staying = [each.node for each in coordinator.followers.present.values() if not each.state.leaving]
        enough = admission.is_enough(acceptor, staying)
        ours = m.LeaderKey(
            node.id, node.host, node.port, acceptor.run, enough, self._registration.loopback_only
        )
        if leader and leader.id != node.id and not self._displaces(ours, leader, coordinator):
            return m.EtcdTxn(seen)
        # After an outage, etcd lacks what all the members have decided without it.
        unrecorded = acceptor.job_state if not recorded or recorded.number < acceptor.number else None
        job_state = coordinator.pending_entry or unrecorded
        state = m.StateKey(job_state, acceptor.age) if job_state else None
        is_written = leader is not None and replace(leader, address="") == ours
        return m.EtcdTxn(seen, None if is_written else ours, state, renews=True)

    def _displaces(self, ours: m.LeaderKey, leader: m.LeaderKey, coordinator: Coordinator) -> bool:
        """Tells whether to take the leader key from its holder."""
        acceptor, state = self._context.acceptor, self._seen.state
        is_member = self._membership.includes(leader.id)
        has_left = leader.run and state and (state.job_state.outcome or not is_member)
        if has_left or leader.id in acceptor.dead or leader.id in coordinator.followers.present:
            return True
        if ours.enough:
            return not leader.enough or bool(ours.run and not leader.run)
        # Two groups that are too small take turns, until one can reach and follow the other.
        has_waited = self._context.clock.awake > self._leader_since + acceptor.policy.heartbeat_timeout
        return has_waited and not leader.enough and not (ours.run and leader.run)

    def _in_a_run(self, coordinator: Coordinator) -> BackendVerdict:
        context, acceptor = self._context, self._context.acceptor
        leader, state = self._seen.leader, self._seen.state
        if state and state.job_state.run != acceptor.run:
            return m.AbandonRun(Code.OTHER_RUN_IN_ETCD())
        if state and state.job_state.number > acceptor.number:
            return state
        if context.is_voter or (leader and leader.enough and leader.run):
            return None
        deadline = coordinator.no_quorum_since + acceptor.policy.heartbeat_timeout + ANSWER_MARGIN
        return m.AbandonRun(Code.TOO_FEW_MEMBERS()) if context.clock.reached(deadline) else None

    def _without_a_run(self, role: Leading) -> BackendVerdict:
        context, coordinator, state = self._context, role.coordinator, self._seen.state
        is_ours = coordinator.status.holds_leader_key
        is_unfinished = bool(state and not state.job_state.outcome)
        status = replace(coordinator.status, may_bootstrap=is_ours, is_unfinished=is_unfinished)
        coordinator.update_status(replace(status, too_early=False, hint=None))
        if state is None or self._membership.includes(context.node.id):
            return state
        if state.job_state.outcome:
            return self._after_the_end(coordinator, state.job_state.run, state.job_state.outcome)
        if is_ours:
            # The run may be alive and only cut off from etcd.
            patience = context.acceptor.policy.heartbeat_timeout + ANSWER_MARGIN
            if not context.clock.reached(max(self._leader_since, self._state_since) + patience):
                coordinator.update_status(replace(coordinator.status, too_early=True))
            for member in self._membership.members[: discovery.MAX_CALLS]:
                is_reachable = member.address != LOOPBACK or member.node.host == context.node.host
                role.discovery.call(member.address if is_reachable else state.address, member.node.port)
        return None

    def _after_the_end(self, coordinator: Coordinator, run: str, outcome: Outcome) -> BackendVerdict:
        """Lets the job run again, unless this node has missed its end or is only late for it."""
        context, followers, policy = self._context, coordinator.followers, self._context.acceptor.policy
        status = outcome.status
        ending = Code.RUN_FAILED(outcome.reason, status=status) if status else Code.RUN_SUCCEEDED()
        if context.former_run:
            if run != context.former_run:
                outcome = Outcome(NODE_LOST, Code.ENDED_WITHOUT_NODE(ending))
            return EndNode(outcome, with_followers=False)
        is_late = not (status or admission.is_rerun(followers.nodes(), policy, self._membership))
        coordinator.update_status(replace(coordinator.status, hint=Code.LAST_RUN(ending), too_early=is_late))
        last_call = min(admission.last_call(0, policy, context.timeouts), context.timeouts.join)
        deadline = followers.last_arrival + last_call
        if is_late and coordinator.status.holds_leader_key and context.clock.reached(deadline):
            return EndNode(Outcome(NEVER_FORMED, Code.ALREADY_SUCCEEDED()))
        return None
