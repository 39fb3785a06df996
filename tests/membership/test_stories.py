"""Rules that take minutes, in simulated time."""

import itertools
import re

import pytest

from reconvene.errors import NODE_LOST
from reconvene.membership import events as e
from reconvene.membership.model import JobPolicy, Timeouts, WorkerSummary
from reconvene.reasons import Code
from tests.simulation.recovering_workers import RecoveringWorkers
from tests.simulation.world import World


def formed(names, low, high, exit_barrier=None, **policy):
    world = World(JobPolicy("job", low, high, **policy), Timeouts(last_call=0, exit_barrier=exit_barrier))
    agents = [world.start(name) for name in names]
    world.until(lambda: len(world.training) == min(len(names), high), 5, "the first generation")
    world.run(1)
    return world, agents


def start_times(agent):
    return [time for time, _ in agent.workers.history]


@pytest.mark.parametrize(
    ("nodes", "last_call", "wait"), [(5, None, 0), (3, None, 5), (2, None, 35), (2, 10, 10), (3, 60, 60)]
)
def test_how_long_a_new_job_waits_after_the_last_arrival(nodes, last_call, wait):
    world = World(JobPolicy("job", 2, 5), Timeouts(last_call=last_call))
    for name in "ABCDE"[:nodes]:
        world.run(3)
        last = world.start(name)
    world.run(100)
    (started,) = start_times(last)
    assert started - last.born == pytest.approx(wait, rel=0.04, abs=0.3)


def test_a_node_that_is_done_and_a_spare_wait_for_one_that_works_on_for_an_hour():
    world, (a, b, spare) = formed("ABC", 2, 2)
    a.workers.succeed(a.workers.group)
    world.run(3600)
    assert len(world.living) == 3
    b.workers.succeed(b.workers.group)
    world.run(0.1)
    assert [agent.outcome.status for agent in (a, b, spare)] == [0, 0, 0]


def test_the_loss_of_a_node_that_is_done_does_not_restart_the_rest():
    world, (a, b, c) = formed("ABC", 3, 3)
    a.workers.succeed(a.workers.group)
    b.workers.succeed(b.workers.group)
    world.run(1)
    b.kill()
    world.run(60)
    c.workers.succeed(c.workers.group)
    world.run(0.1)
    assert (a.outcome.status, c.outcome.status, len(start_times(c))) == (0, 0, 1)


@pytest.mark.parametrize("uses_etcd", [False, True])
@pytest.mark.parametrize("last", [0, *(pytest.param(last, marks=pytest.mark.slow) for last in (1, 2))])
@pytest.mark.parametrize("status", [0, 7])
def test_nodes_that_are_done_leave_at_the_exit_barriers_timeout(uses_etcd, last, status):
    world, agents = formed("ABC", 3, 3, exit_barrier=30, uses_etcd=uses_etcd)
    working = agents.pop(last)
    for agent in agents:
        agent.workers.succeed(agent.workers.group)
    world.run(28)
    assert len(world.living) == 3
    world.run(4)
    assert [agent.outcome.status for agent in agents] == [0, 0]
    world.run(3600)
    if status:
        working.workers.fail(status)
    else:
        working.workers.succeed(working.workers.group)
    world.run(0.5)
    assert (working.outcome.status, len(start_times(working))) == (status, 1)


def test_a_coordinator_that_leaves_the_exit_barrier_is_no_excuse_for_a_later_failure():
    world, agents = formed("ABC", 2, 3, exit_barrier=1)
    agents.sort(key=lambda agent: agent.workers.assignment.node_rank)
    agents[0].workers.succeed(agents[0].workers.group)
    world.run(60)
    world.bugs += 1
    agents[1].workers.fail(1, consequence=True)
    world.run(60)
    assert [agent.outcome and agent.outcome.status for agent in agents] == [0, 1, 1]


def test_a_restart_calls_back_a_node_that_waits_at_the_exit_barrier():
    world, (a, b) = formed("AB", 2, 2, exit_barrier=30, max_restarts=1)
    a.workers.succeed(a.workers.group)
    world.run(20)
    b.workers.fail(1)
    world.run(100)
    assert len(world.training) == 2


@pytest.mark.parametrize(("restarts", "endings"), [(0, {7}), (1, {None, NODE_LOST})])
def test_a_node_that_leaves_the_exit_barrier_never_makes_a_success_of_a_failure(restarts, endings):
    seen = set()
    for milliseconds in range(13, 22):
        world, (a, b) = formed("AB", 2, 2, exit_barrier=0.02, max_restarts=restarts)
        b.workers.succeed(b.workers.group)
        world.run(milliseconds / 1000)
        a.workers.fail(7)
        world.run(700)
        seen.add(a.outcome and a.outcome.status)
    assert seen == endings


def test_only_a_loop_of_quick_failures_backs_off():
    world, (a,) = formed("A", 1, 1, max_restarts=99)

    def pause_after_running(seconds):
        world.run(seconds)
        failed_at, starts = world.now, len(start_times(a))
        a.workers.fail(1)
        world.until(lambda: len(start_times(a)) > starts, 60, "a restart")
        return start_times(a)[-1] - failed_at

    pauses = [pause_after_running(seconds) for seconds in [6] * 4 + [1] * 9 + [6, 1]]
    assert pauses == pytest.approx([0] * 6 + [1, 2, 4, 8, 16, 30, 30, 0, 0], rel=0.04, abs=0.25)


def test_a_cool_down_doubles_up_to_its_limit_and_is_forgiven():
    world, (a, b, _) = formed("ABC", 2, 3, max_restarts=99)

    def seconds_out():
        a.said.clear()
        b.workers.fail(1)
        world.run(0.5)
        world.until(lambda: b.workers.training, 700, "its return")
        world.run(6)
        return int(next(iter(re.findall(r"is left out for (\d+) s", " ".join(map(str, a.said)))), 0))

    assert [seconds_out() for _ in range(9)] == [0, 10, 20, 40, 80, 160, 320, 600, 600]
    world.run(650)
    assert seconds_out() == 0
    assert a.workers.assignment.restarts == 3


def test_a_host_whose_network_flaps_cannot_restart_the_job_without_end():
    world, (a, b, _) = formed("ABC", 2, 3)
    for _ in range(60):
        cut = world.network.split([b.host])
        world.run(5)
        world.network.unblock(cut)
        world.run(5)
    assert len(start_times(a)) <= 16 and a.workers.assignment.restarts == 0


def test_half_the_nodes_vanishing_with_the_coordinator_stops_the_rest():
    world, (a, b, c, d) = formed("ABCD", 1, 4)
    for gone in (a, b):
        world.power_off(gone.host)
    world.run(100)
    assert len(start_times(c)) == len(start_times(d)) == 1
    assert "too few nodes are here to continue safely" in str(c.said[-1])


@pytest.mark.parametrize("seed", range(20))
def test_a_spare_takes_the_coordinators_place_in_one_step(seed):
    world = World(JobPolicy("job", 1, 3), seed=seed)
    a, b, c = (world.start(name) for name in "ABC")
    world.run(3)
    spare = world.start("D")
    world.run(3)
    a.kill()
    world.run(1)
    ranks = [[assignment.node_rank for _, assignment in agent.workers.history] for agent in (spare, b, c)]
    assert ranks == [[0], [1, 1], [2, 2]]


def test_messages_grow_linearly_through_a_takeover():
    def messages_per_node(size):
        world, agents = formed(["A", *(f"h{number}" for number in range(1, size))], size // 2, size)
        before = world.messages
        for agent in itertools.islice(agents, 0, None, 10):
            agent.kill()
        world.run(1)
        assert len(world.training) == len(world.living)
        return (world.messages - before) / size

    assert messages_per_node(200) < 1.3 * messages_per_node(20)


def test_a_broken_host_cannot_use_up_the_restarts_of_a_job_that_does_not_need_it():
    world, (a, b, _) = formed("ABC", 2, 3, max_restarts=2)
    for _ in range(8):
        world.until(lambda: b.workers.training, 700, "its return")
        b.workers.fail(1)
        world.run(1)
    assert a.workers.training and a.workers.assignment.restarts == 2


def test_a_failure_that_follows_a_rank_does_not_blacklist_one_host_after_another():
    world, (a, *_) = formed("ABCD", 1, 4, max_restarts=99, max_backoff=0)
    for _ in range(8):
        world.until(lambda: world.training, 5, "a restart")
        next(agent for agent in world.training if agent.workers.assignment.node_rank == 0).workers.fail(1)
        world.run(1)
    assert min(each.size for each in world.groups.values()) == 3 and a.alive


def test_a_long_generation_ends_a_crash_loop_however_it_ends():
    world, (a,) = formed("A", 1, 2, max_restarts=9)
    for _ in range(2):
        a.workers.fail(1)
        world.run(1)
    world.run(10)
    joiner = world.start("B")
    world.run(2)
    joiner.workers.fail(1)
    world.run(0.5)
    assert len(world.training) == 2


@pytest.mark.parametrize("leaver", [0, 1], ids=["coordinator", "member"])
def test_the_rest_start_again_only_when_a_leavers_workers_have_saved(leaver):
    world, agents = formed("AB", 1, 2)
    agents[leaver].workers.stop_time, told_at = 20, world.now
    agents.pop(leaver).terminate()
    world.until(lambda: len(start_times(agents[0])) == 2, 21, "the next generation")
    assert world.now > told_at + 10 and any("the workers on" in str(line) for line in agents[0].said)


def test_a_leaver_that_vanishes_while_it_saves_holds_no_one_up():
    world, (a, b) = formed("AB", 1, 2)
    a.workers.stop_time = 20
    a.terminate()
    world.run(1)
    world.power_off(a.host)
    world.until(lambda: b.workers.training, 4, "the next generation")


def test_a_node_whose_imports_hang_is_left_out_and_joins_later():
    world = World(JobPolicy("job", 2, 3))
    agents = [world.start(name, load_time=seconds) for name, seconds in zip("ABC", (1, 1, 900), strict=True)]
    world.run(910)
    assert [assignment.node_count for _, assignment in agents[0].workers.history] == [2, 3]
    assert start_times(agents[0])[0] < 70


def test_workers_may_use_their_whole_grace_with_a_short_join_timeout():
    world = World(JobPolicy("job", 2, 3), Timeouts(join=8, grace=30))
    a, b, c = (world.start(name) for name in "ABC")
    world.run(3)
    a.workers.stop_time = b.workers.stop_time = 30
    c.kill()
    world.until(lambda: len(start_times(a)) == 2, 31, "the next generation")


@pytest.mark.parametrize("seed", range(20))
def test_a_reborn_endpoint_host_with_enough_agents_for_a_job_starts_no_second_run(seed):
    world = World(JobPolicy("job", 2, 2), seed=seed)
    for name in "ABCD":
        world.start(name)
        world.run(2)
    for victim in world.agents[:2]:
        victim.kill()
        world.run(1 + world.random.random())
    world.start("A"), world.start("A")
    world.run(10)
    assert len(world.referee.latest) == 1 and len(world.training) == 2


def test_a_firewall_that_refuses_calls_is_named_and_makes_no_two_groups():
    world = World(JobPolicy("job", 1, 3))
    a, b, c = (world.start(name) for name in "ABC")
    b.host.refuses_calls = c.host.refuses_calls = True
    world.run(4)
    assert any("open the firewall" in str(line) for line in a.said)
    a.kill()
    world.run(60)
    assert len(world.groups) == 1


@pytest.mark.parametrize("walled", [0, 1], ids=["coordinator", "member"])
@pytest.mark.parametrize("names", ["AB", "ABC"])
def test_a_firewall_that_begins_to_reject_makes_no_two_groups(names, walled):
    world, agents = formed(names, 1, len(names))
    agents[walled].host.rejects = True
    world.run(30)
    assert len(world.groups) == 2 and len({id(agent.workers.group) for agent in world.training}) == 1
    agents[walled].host.rejects = False
    world.until(lambda: len(world.training) == len(names), 10, "all to train together")
    assert len(world.referee.latest) == 1


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "member"])
def test_one_of_two_goes_on_at_once_when_the_other_is_killed(victim):
    world, agents = formed("AB", 1, 2)
    agents.pop(victim).kill()
    world.run(0.3)
    assert agents[0].workers.training and agents[0].workers.assignment.node_count == 1


def test_a_node_whose_peers_have_rebooted_starts_again_with_a_new_one():
    world, (a, b, c) = formed("ABC", 1, 3)
    for gone in (b, c):
        world.power_off(gone.host)
    world.run(5)
    for gone in (b, c):
        world.power_on(gone.host)
    world.run(30)
    assert len(world.groups) == 1
    world.start("D")
    world.until(lambda: a.workers.training and a.workers.assignment.node_count == 2, 10, "a new run")


@pytest.mark.parametrize("storage_is_with", ["both", "the second"])
def test_a_second_run_in_a_partition_never_outranks_the_first_in_the_folder(storage_is_with):
    world = World(JobPolicy("job", 1, 3), Timeouts(last_call=0.0))
    world.kind_of_workers = RecoveringWorkers
    a, b, c = (world.start(name) for name in "ABC")
    world.until(lambda: len(world.training) == 3 and world.folder.latest, 10, "a checkpoint")
    first = b.acceptor.run
    if storage_is_with == "both":
        cut = world.network.block(pair for x in (b, c) for pair in ((a.host, x.host), (x.host, a.host)))
    else:
        cut = world.network.split([a.host, world.folder.host])
    a.kill()
    world.run(5)
    reborn = world.start("A")
    world.run(30)
    assert reborn.workers.training and reborn.acceptor.run != first
    assert {each.run for each in world.folder.published} == {
        first,
        *[reborn.acceptor.run] * (storage_is_with != "both"),
    }
    world.network.unblock(cut)
    world.until(lambda: reborn.acceptor.run == first and len(world.training) == 3, 10, "one run")
    world.run(2)
    assert world.folder.latest.run == first


@pytest.mark.parametrize("set_up", [20, 1000])
def test_a_job_that_needs_a_survivor_waits_for_an_added_hosts_workers_but_only_for_a_minute(set_up):
    world = World(JobPolicy("job", 1, 3, min_workers=1, fails_without_survivor=True), Timeouts(last_call=0.0))
    world.kind_of_workers = RecoveringWorkers
    first = world.start("A")
    world.until(lambda: world.training, 10, "the first generation")
    world.run(1)
    added = world.start("B", workers=3)
    get_ready = added.workers._get_ready
    added.workers._get_ready = lambda *which: world.timeline.after(
        set_up, added.when_awake, get_ready, *which
    )
    world.run(200)
    _, again = start_times(first)
    assert again - added.born == pytest.approx(min(set_up, 60), abs=6)
    assert first.workers.assignment.world_size == first.workers.count + 3 * (set_up < 60)


@pytest.mark.parametrize("names", ["A", "AB"])
@pytest.mark.parametrize("ends_at_first_failure", [True, False])
def test_whether_workers_run_on_after_one_has_failed(names, ends_at_first_failure):
    world, agents = formed(names, len(names), len(names), ends_at_first_failure=ends_at_first_failure)
    agents[0].workers._report_failure(7, attempt=0)
    world.run(60)
    assert len(world.living) == (0 if ends_at_first_failure else len(names))
    for agent in world.living:
        agent.workers.succeed(agent.workers.group)
    world.run(0.5)
    assert [(agent.outcome.status, agent.outcome.cause.rank) for agent in agents] == [(7, 0) for _ in names]


def test_workers_that_run_on_after_a_failure_end_once_a_node_is_lost():
    world, (a, b) = formed("AB", 2, 2, ends_at_first_failure=False, fatal_exit_codes=frozenset([7]))
    a.workers._report_failure(7, attempt=0)
    world.run(10)
    b.kill()
    world.run(1)
    assert a.outcome.status == 7


def test_a_node_that_the_scheduler_withdraws_lowers_the_minimum_and_not_the_policy():
    world, (a, b, c) = formed("ABC", 3, 3, has_fixed_nodes=True)
    world.referee.started = lambda *_: None  # It would object to a generation below the minimum.
    c.kill()
    world.run(5)
    assert not world.training and a.peer.view().lacks_nodes
    a.step(e.NodesWithdrawn(1))
    world.until(lambda: world.training == [a, b], 5, "a smaller generation")
    assert b.acceptor.policy == world.policy and Code.NODE_WITHDRAWN() in b.said


def announce(agent, text):
    agent.step(e.SummaryChanged(WorkerSummary(announcement=text)))


@pytest.mark.parametrize("uses_etcd", [False, True])
def test_node_0s_announcement_reaches_all_at_once_and_with_no_vote(uses_etcd):
    world, agents = formed("ABC", 3, 3, uses_etcd=uses_etcd)
    first, second, _ = sorted(agents, key=lambda agent: agent.workers.assignment.node_rank)
    number = first.acceptor.number
    announce(second, "not node 0")
    for text in ("here", "", "there"):
        announce(first, text)
        world.run(0.02)
        assert [agent.announcements[-1] for agent in agents] == [text, text, text]
    spare = world.start("D")
    world.run(2)
    assert second.announcements == ["here", "", "there"] and spare.announcements == ["there"]
    assert first.acceptor.number == number


@pytest.mark.parametrize("seed", range(10))
def test_an_announcement_outlasts_a_takeover_that_node_0_is_late_for(seed):
    world = World(JobPolicy("job", 4, 5), seed=seed, serve=True)
    coordinator = world.start("Z")
    world.run(2)
    first, *rest = (world.start(name) for name in "ABCD")
    world.until(lambda: len(world.training) == 5, 5, "the first generation")
    announce(first, "here")
    world.run(1)
    assert coordinator.has_quorum and first.workers.assignment.node_rank == 0
    first.stall(2)
    coordinator.kill()
    world.until(lambda: len(world.training) == 4, 10, "the next generation")
    assert all(agent.announcements == ["here"] for agent in rest)


def test_an_announcement_ends_with_node_0_which_is_not_heeded_without_a_quorum():
    world, (a, b, c) = formed("ABC", 3, 3)
    announce(a, "here")
    world.run(1)
    cut = world.network.split([a.host])
    world.run(10)
    announce(a, "cut off")
    world.run(1)
    assert a.announcements == ["here"] and b.announcements == c.announcements == ["here", ""]
    world.network.unblock(cut)
    world.run(5)
    assert {agent.announcements[-1] for agent in (a, b, c)} == {"cut off"}


def test_each_request_for_stacks_gets_one_answer():
    world, (a, b, c) = formed("ABC", 3, 3)
    b.step(e.CollectStacks(0))
    a.step(e.CollectStacks(0))
    world.run(0.01)
    a.step(e.CollectStacks(1))
    world.run(0.3)
    assert b.stacks == {0: None}
    assert [[group.ranks for group in a.stacks[request]] for request in (0, 1)] == [[(0, 1, 2)], [(0, 1, 2)]]
    c.workers._report = lambda *_: None
    a.step(e.CollectStacks(2))
    world.run(11)
    assert 2 not in a.stacks
    world.run(2)
    assert [(group.ranks, group.doing) for group in a.stacks[2]] == [((2,), "unseen"), ((0, 1), "busy")]
    a.step(e.CollectStacks(3))
    a.terminate()
    world.run(1)
    assert (a.stacks[3], a.peer.step(0, e.CollectStacks(4))) == (None, [e.StacksCollected(4, None)])
