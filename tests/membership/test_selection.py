"""Choices of members that random scenarios seldom reach."""

from reconvene.membership import messages as m
from reconvene.membership import ranks, selection
from reconvene.membership.clock import Clock
from reconvene.membership.consensus import Ledger
from reconvene.membership.model import JobPolicy, Node, WorkerSummary
from reconvene.membership.seats import Seat
from reconvene.membership.state import Entry, JobState, Roster, Strikes


def test_the_only_node_with_the_latest_state_is_not_benched_for_one_with_an_older():
    def seat(host, generation, holds_state):
        state = m.NodeState(
            loaded=True, generation=generation, summary=WorkerSummary(holds_state=holds_state)
        )
        return Seat(0, None, Node(host, host, 1, 1), state, 0, 0, False, 1)

    seats = {"A": seat("A", 9, False), "B": seat("B", 7, True), "C": seat("C", 9, True)}
    roster = Roster(tuple(Entry(seats[host].node, host, rank) for rank, host in enumerate("AC")))
    policy, strikes = JobPolicy("job", 2, 3), (Strikes("C", 2, 0, 100),)
    ledger = Ledger(Clock(0), policy)
    ledger.learn(job_state := JobState("run", 1, policy, roster.pack(), 1, generation=9, strikes=strikes), 1)
    assert seats["C"] in selection.places(job_state, ledger, seats)


def test_numbers_in_host_names_are_ranked_by_their_value():
    hosts = ["9", "head", "node09", "node9", "node10", "r2n10", "r10n2"]
    nodes = [Node(host, host, 1, 1) for host in reversed(hosts)]
    assert [node.host for node in sorted(nodes, key=ranks.founding_order)] == hosts
