"""Choices of members that random scenarios seldom reach."""

from reconvene.membership import messages as m
from reconvene.membership.clock import Clock
from reconvene.membership.consensus import Acceptor
from reconvene.membership.followers import Follower
from reconvene.membership.members import JobMember, MemberList
from reconvene.membership.model import JobPolicy, Node, WorkerSummary
from reconvene.membership.packing import PackedMembers
from reconvene.membership.policy import placement
from reconvene.membership.state import HostFailures, JobState


def test_the_only_node_with_the_latest_state_is_not_blacklisted_for_one_with_an_older():
    def follower(host, generation, holds_state):
        state = m.NodeState(
            loaded=True, generation=generation, summary=WorkerSummary(holds_state=holds_state)
        )
        return Follower(0, None, Node(host, host, 1, 1), state, 0, 0, False, 1)

    followers = {"A": follower("A", 9, False), "B": follower("B", 7, True), "C": follower("C", 9, True)}
    membership = MemberList(
        tuple(JobMember(followers[host].node, host, rank) for rank, host in enumerate("AC"))
    )
    policy, failures = JobPolicy("job", 2, 3), (HostFailures("C", 2, 0, 100),)
    acceptor = Acceptor(Clock(0), policy, "A")
    job_state = JobState(
        "run", 1, policy, PackedMembers().changed_to(membership), 1, generation=9
    ).with_bookkeeping(host_failures=failures)
    acceptor.learn(job_state, 1)
    assert followers["C"] in placement.select(job_state, acceptor, followers)


def test_numbers_in_host_names_are_ranked_by_their_value():
    hosts = ["9", "head", "node09", "node9", "node10", "r2n10", "r10n2"]
    nodes = [Node(host, host, 1, 1) for host in reversed(hosts)]
    assert [node.host for node in sorted(nodes, key=placement.initial_order)] == hosts
