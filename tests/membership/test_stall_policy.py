"""Stalls, ranks that leave early and ranks that are busy, in simulated time."""

import pytest
from msgspec.structs import replace

from reconvene.errors import HUNG
from reconvene.membership import events as e
from reconvene.membership.leaving import LeavingWay, Need
from reconvene.membership.model import NO_RANK, JobPolicy, Leaver, NodeStall, Timeouts, WorkerSummary
from reconvene.reasons import Code
from tests.simulation.hangs import HangLimits, Hangs
from tests.simulation.world import World

LEAVER = Leaver(1, 0, "B", 1, 1, 1, LeavingWay.RETURNED, "returned at w.py:9", "w.py:9", 10)


def formed(names, hang_timeout=None):
    world = World(JobPolicy("job", len(names), len(names)), Timeouts(last_call=0))
    if hang_timeout:
        world.hangs = Hangs(world, HangLimits(60.0, hang_timeout))
    agents = [world.start(name) for name in names]
    world.until(lambda: len(world.training) == len(names), 20, "the first generation")
    world.run(1)
    return world, agents


def said(agent, *codes):
    return [reason for reason in agent.said if reason.has(*codes)]


def stall(world, agents, is_stalled=True):
    for agent in agents:
        agent.workers.stall(is_stalled)
    world.run(10)


def test_a_stall_needs_every_node_is_said_once_through_a_takeover_and_ends_nothing():
    world, agents = formed("ABC")
    stall(world, agents[:2])
    assert not any(said(agent, Code.STALLED) for agent in agents)
    stall(world, agents)
    for socket in list(next(agent for agent in agents if agent.has_quorum).sockets.values()):
        world.network.reset(socket)
    world.run(600)
    stall(world, agents[:1], False)
    stall(world, agents[:1])
    for agent in agents:
        news = [reason.code is Code.GOES_ON for reason in said(agent, Code.STALLED, Code.GOES_ON)]
        assert news == [False, True, False] and len(agent.workers.history) == 1


@pytest.mark.parametrize("hangs", [False, True])
def test_workers_that_have_waited_for_a_silent_node_get_a_timeout_to_go_on(hangs):
    world, (a, b, c) = formed("ABC", hang_timeout=20)
    if hangs:
        world.hangs.hang(b.workers, "rank")
    paths = world.network.split([c.host])
    world.run(40)
    world.network.unblock(paths)
    world.run(18)
    assert a.outcome is None
    world.run(10)
    assert (a.outcome.status, a.outcome.cause.host) == (HUNG, "B") if hangs else len(world.training) == 3


def test_connections_that_are_reset_again_and_again_do_not_put_a_hang_off():
    world, (a, b, c) = formed("ABC", hang_timeout=20)
    world.hangs.hang(b.workers, "rank")
    for _ in range(5):
        world.run(5)
        for socket in list(c.sockets.values()):
            world.network.reset(socket)
    assert a.outcome.status == HUNG


def test_the_only_rank_that_answers_is_not_blamed_for_the_others_hang():
    world, (a, b) = formed("AB", hang_timeout=5)
    b.workers.watch.inspect = lambda request: None
    world.hangs.hang(b.workers, "rank")
    world.run(20)
    assert a.outcome.cause.rank == NO_RANK
    assert "rank 1 on B: no stack\n  its agent has not answered" in a.outcome.cause.others


def test_ranks_that_all_only_wait_for_their_caller_have_not_stalled():
    world, agents = formed("AB")
    for agent in agents:
        agent.step(e.Stalled(1, 0.0, NodeStall(60.0, only_waits=True)))
    world.run(60)
    assert not said(agents[0], Code.STALLED)


@pytest.mark.parametrize("nodes", [3, 70])
def test_the_link_between_two_followers_is_tried_and_named(nodes):
    world, agents = formed(["A", *(f"N{number}" for number in range(1, nodes))])
    by_rank = sorted(agents, key=lambda agent: agent.workers.assignment.node_rank)
    one, other = next(
        pair
        for pair in zip(by_rank[::-1], by_rank[-2::-1], strict=False)
        if not any(a.has_quorum for a in pair)
    )
    world.network.block([(one.host, other.host)])
    stall(world, agents)
    for agent in agents:
        (reason,) = said(agent, Code.STALLED)
        assert f"{one.host.name} cannot reach {other.host.name} at {other.host.address}: no answer" in str(
            reason
        )
        assert str(reason).count("cannot reach") == 2


def test_a_long_wait_for_a_rank_that_makes_progress_is_said_with_its_stack():
    world, (a, b) = formed("AB")
    a.step(e.SummaryChanged(WorkerSummary(waits_for_peers=True)))
    world.run(600)
    (reason,) = said(b, Code.LATE_RANKS)
    assert "train" in str(reason) and not said(b, Code.STALLED)


@pytest.mark.parametrize(
    ("needs", "evidence"),
    [
        ((Need.IS_BLOCKED, Need.IS_BLOCKED), Code.OTHERS_WAITED),
        ((Need.IS_BLOCKED, Need.HAS_LEFT), Code.OTHERS_WAITED),
        ((Need.UNKNOWN, Need.COMMITS_ON), Code.OTHERS_COMMITTED),
        ((Need.IS_BLOCKED, Need.UNKNOWN), None),
        ((Need.HAS_LEFT, Need.HAS_LEFT), None),
    ],
)
def test_a_rank_that_has_left_fails_the_job_only_if_the_others_cannot_finish(needs, evidence):
    world, (a, b, c) = formed("ABC")
    summary = WorkerSummary(need_of_leaver=Need.HAS_LEFT)
    b.step(e.SummaryChanged(replace(summary, leaver=LEAVER)))
    for agent, need in zip((a, c), needs, strict=True):
        agent.step(e.SummaryChanged(replace(summary, need_of_leaver=need)))
    world.bugs += 1
    world.run(0.5 if evidence else 600)
    for agent in (a, b, c):
        assert agent.outcome.cause.how.has(evidence) if evidence else agent.outcome is None
