"""What commits in the nodes' memory, and a state that fixes the job's size, mean for who takes part."""

import itertools

import pytest

from reconvene.errors import NODE_LOST, USAGE
from reconvene.membership import events as e
from reconvene.membership.model import JobPolicy, LoopStage, Timeouts
from reconvene.reasons import Code
from reconvene.recovery.memory.mirror_placement import Site, mirror_holders
from tests.simulation.committing_workers import CommittingWorkers
from tests.simulation.world import World

WHY = "as state.loader differs by rank"


def new_world(names, low, high, *, size=0, workers=1, **policy):
    world = World(JobPolicy("job", low, high, **policy), Timeouts(join=100, last_call=3), serve=True)
    world.kind_of_workers, world.required_size = CommittingWorkers, size
    counts = workers if isinstance(workers, list) else [workers] * len(names)
    agents = [world.start(name, workers=count) for name, count in zip(names, counts, strict=True)]
    world.run(10)
    return world, agents


def at_work(world):
    """The hosts that train, by rank."""
    agents = sorted(world.training, key=lambda agent: agent.workers.assignment.first_rank)
    return "".join(agent.host.name for agent in agents if agent.workers.assignment.local_ranks)


def sizes(agent):
    return [assignment.world_size for _, assignment in agent.workers.history]


def explanations(agent):
    return [each for each in agent.said if each.has(Code.FIXED_SIZE) and each.code is not Code.WAITING]


def test_slots_are_kept_through_a_restart_of_all_workers_that_costs_nothing():
    world, (a, b, c) = new_world("ABC", 2, 3, workers=2)
    b.kill()
    world.run(10)
    c.workers.ask_for_restart()
    world.run(10)
    latest = [agent.workers.assignment for agent in (a, c)]
    assert [(each.slots, each.is_recovery, each.restarts, each.generation) for each in latest] == [
        ((0, 1), False, 0, 3),
        ((4, 5), False, 0, 3),
    ]


@pytest.mark.parametrize("lost", range(1, 6))
@pytest.mark.parametrize("left", [3, 4])
def test_world_sizes_never_cut_the_neighbour_of_a_node_that_is_lost_or_cut(lost, left):
    names = "ABCDEF"
    world, agents = new_world(names, 3, 6, node_counts=frozenset([left, 6]))
    agents[lost].kill()
    world.run(10)
    kept = at_work(world)
    assert len(kept) == left
    assert all(one in kept or other in kept for one, other in itertools.pairwise(names + "A"))


@pytest.mark.parametrize("lost", range(6))
@pytest.mark.parametrize("hosts", ["AAABBB", "AABBCC"])
def test_with_several_nodes_on_a_host_world_sizes_keep_a_copy_of_every_nodes_commits(hosts, lost):
    world, agents = new_world(hosts, 3, 6, node_counts=frozenset([4, 6]))
    agents.sort(key=lambda agent: agent.workers.assignment.first_rank)
    mirrors = mirror_holders([Site(agent.id, agent.host.name) for agent in agents])
    agents[lost].kill()
    world.run(10)
    assert len(world.training) == 4
    assert all({agents[rank], agents[mirror]} & set(world.training) for rank, mirror in mirrors.items())


@pytest.mark.parametrize(("failing", "expected"), [(2, "ACDE"), (3, "ACE")])
def test_a_failing_host_sits_out_unless_it_holds_the_only_copy_of_some_commits(failing, expected):
    world, agents = new_world("ABCDE", 2, 5, max_restarts=9)
    agents[failing].workers.fail(1)
    world.run(10)
    agents[4].workers.stop_time = 4  # So the pause lasts until the failure.
    agents[1].kill()
    world.run(1)
    agents[failing].workers.fail(1)
    world.run(8)
    assert agents[0].acceptor.job_state.restarts == 2
    assert at_work(world) == expected


def test_a_newcomer_stays_a_spare_with_one_explanation_and_replaces_a_lost_node():
    world, (a, b, _) = new_world("ABC", 1, 4, size=6, workers=2)
    spare = world.start("D", workers=2)
    world.run(100)
    assert sizes(a) == [6] and WHY in str(spare.peer.view().waiting_for)
    assert list(map(str, explanations(a))) == [f"the job needs exactly 6 workers, {WHY}"]
    b.kill()
    world.run(10)
    assert at_work(world) == "ADC" and sizes(a) == [6, 6] and len(explanations(a)) == 1


@pytest.mark.parametrize("min_workers", [0, 1])
def test_after_a_loss_the_job_waits_for_a_replacement_until_its_deadline(min_workers):
    world, (a, b, c) = new_world("ABC", 1, 3, size=6, workers=2, min_workers=min_workers)
    b.kill()
    world.run(50)
    wait = f"more nodes: 4 of 6 workers here (A, C); the job needs exactly 6 workers, {WHY}"
    assert str(c.peer.view().waiting_for).replace("C, A", "A, C") == wait and len(explanations(c)) == 1
    world.start("D", workers=2)
    world.run(10)
    assert at_work(world) == "ADC" and sizes(a) == [6, 6]
    c.kill()
    world.run(110)
    assert a.outcome.status == NODE_LOST and str(a.outcome.reason).count(WHY) == 1


def test_min_workers_waits_for_every_worker_and_takes_in_no_more_than_the_size():
    world, (a, b) = new_world("AB", 1, 2, size=5, workers=3, min_workers=1, max_restarts=20, max_backoff=0)
    for _ in range(5):
        a.workers.fail(1)
        world.run(10)
    assert sizes(a) == [6] + [5] * 6 and b.workers.assignment.local_ranks == (0, 1)


@pytest.mark.parametrize("has_spare", [False, True])
def test_a_drain_is_a_swap_with_a_spare_and_final_without(has_spare):
    world, (a, b, _) = new_world("ABC", 1, 4, size=3)
    if has_spare:
        world.start("D")
    world.run(5)
    b.terminate()
    world.run(8)
    assert b.outcome.status == 143 and len(explanations(a)) == 1
    if has_spare:
        assert at_work(world) == "ADC" and sizes(a) == [3, 3]
    else:
        assert a.outcome == b.outcome and a.acceptor.job_state.stage is LoopStage.SAVED


@pytest.mark.parametrize(
    ("workers", "size", "expected"),
    [(2, 4, "AB"), ([2, 1, 3], 5, "AC"), ([2, 1, 3], 4, "BC"), (2, 8, "ABCD")],
)
def test_a_job_that_begins_at_another_size_forms_the_right_one_at_no_cost(workers, size, expected):
    world, agents = new_world("ABC", 1, 4, size=size, workers=workers)
    world.start("D", workers=2)
    world.run(10)
    assert at_work(world) == expected
    assert all(agent.workers.assignment.restarts == 0 for agent in world.training)
    assert sizes(agents[1 if "B" in expected else 0]) == [6, size]


@pytest.mark.parametrize("size", [2, 5, 8])
def test_a_job_that_can_never_have_the_size_ends_at_once(size):
    _, agents = new_world("ABC", 2, 3, size=size, workers=2, max_restarts=3)
    text = f"the job needs exactly {size} workers, {WHY}; "
    text += "--nnodes=2:3 with 2 workers on each node cannot make that"
    assert {(each.outcome.status, str(each.outcome.reason), *sizes(each)) for each in agents} == {
        (USAGE, text, 6)
    }


def test_a_later_word_that_any_size_will_do_lets_the_spare_in():
    world, (a, *_) = new_world("ABC", 1, 3, size=2, max_restarts=1)
    world.required_size = 0
    a.workers.fail(1)
    world.run(20)
    assert at_work(world) == "ABC"


@pytest.mark.parametrize("min_workers", [0, 1])
@pytest.mark.parametrize("leave", ["kill", "terminate"])
@pytest.mark.parametrize(("workers", "is_recovery"), [(1, False), (2, True)])
def test_rank_0_is_a_new_worker_after_its_node_has_gone(workers, is_recovery, leave, min_workers):
    world, (a, b) = new_world("AB", 1, 2, workers=workers, min_workers=min_workers)
    getattr(a, leave)()
    world.run(20)
    latest = b.workers.assignment
    assert at_work(world) == "B" and sum(reason.has(Code.NEW_RANK_0) for reason in b.said) == 1
    assert (latest.is_recovery, latest.restarts, latest.slots[0]) == (is_recovery, 0, workers)


def test_a_node_that_drains_too_late_to_hand_over_is_stopped_once_more():
    world, (a, b, c, d) = new_world("ABCD", 2, 4)
    reach, d.workers._reach = d.workers._reach, lambda *_: None
    b.terminate()
    world.run(1)
    c.terminate()
    world.run(0.1)
    d.workers._reach = reach
    d.workers.obey(e.Advance(LoopStage.STOPPED))
    world.run(8)
    assert [sizes(agent) for agent in (a, b, c)] == [[4, 3, 2], [4], [4, 3]]
    assert (b.outcome.status, c.outcome.status, at_work(world)) == (143, 143, "AD")
    assert any(reason.has(Code.STAYS_TO_HAND_OVER) for reason in a.said)
