"""Which nodes a job keeps, while their commits are mirrored with a lag."""

import itertools

import pytest

from reconvene.agent.history import History
from reconvene.ipc.worker_protocol import MirrorStage, StableCommit, WorkerStatus
from reconvene.membership.model import HeldRecords, JobPolicy, Timeouts
from reconvene.membership.policy import subsets
from tests.simulation.mirroring_workers import MirroringWorkers
from tests.simulation.world import World

NEVER = 10**9  # A lag under which no transfer ends.


def formed(workers, low, high, *, is_rigid=False, size=0, **policy):
    world = World(JobPolicy("job", low, high, 9, **policy), Timeouts(last_call=3), serve=True)
    world.kind_of_workers, world.mirror_lag = MirroringWorkers, 0
    world.has_rigid_state, world.required_size = is_rigid, size
    agents = [world.start(name, workers=count) for name, count in zip("ABCDEF", workers, strict=False)]
    world.run(10)
    return world, agents


def at_work(world):
    return "".join(sorted(agent.host.name for agent in world.training))


def test_a_node_that_is_lost_just_after_another_has_joined_costs_only_the_unmirrored_commits():
    world, (a, b, _) = formed([1, 1, 1], 2, 4)
    d = world.start("D")
    while not d.workers.group:
        world.run(0.001)
    world.mirror_lag = NEVER
    world.run(10)
    assert at_work(world) == "ABCD" and a.workers.memory.stable.generation == 1
    b.kill()
    world.run(10)
    assert at_work(world) == "ACD" and a.workers.memory.stable.commit > 0
    assert (world.counts["commit from a mirror"], world.counts["state lost"]) == (1, 0)


def test_a_failing_host_stays_until_what_it_holds_has_reached_a_mirror():
    world, (_, b, c, _) = formed([1, 1, 1, 1], 2, 4)
    c.workers.fail(1)
    world.run(10)
    world.mirror_lag = NEVER
    b.kill()
    world.run(10)
    c.workers.fail(1)
    world.run(5)
    assert at_work(world) == "ACD" and not world.counts["state lost"]


def test_a_draining_node_stays_to_hand_over_the_mirror_of_one_that_dies():
    world, (_, b, c, _) = formed([1, 1, 1, 1], 2, 4)
    c.terminate()
    b.kill()
    world.run(9)
    assert at_work(world) == "AD" and c.outcome.status == 143
    assert (world.counts["state handed over"], world.counts["state lost"]) == (1, 0)


def test_a_member_whose_commits_have_a_mirror_makes_way_if_only_that_gives_the_size():
    world, (_, b, _, _) = formed([1, 1, 1, 1], 1, 4, is_rigid=True)
    world.start("E", workers=2)
    world.run(5)
    b.kill()
    world.run(10)
    assert at_work(world) == "ACE" and not world.counts["state lost"]


def test_under_min_workers_a_small_newcomer_makes_way_for_one_that_gives_the_size():
    world, (a, b) = formed([1, 2], 2, 2, is_rigid=True, min_workers=1)
    b.kill()
    world.start("C", workers=1)
    world.run(5)
    world.start("D", workers=2)
    world.run(10)
    assert at_work(world) == "AD" and a.workers.assignment.world_size == 3


def test_a_worker_that_has_never_healed_is_started_again_to_become_rank_0():
    world, (a, b) = formed([1, 1], 1, 2, is_rigid=True, size=1)
    a.terminate()
    world.run(10)
    assert at_work(world) == "B" and not b.workers.assignment.is_recovery


def test_a_node_whose_first_healing_is_cut_short_has_never_healed():
    history, stable = History(print), StableCommit(2, MirrorStage.HEALED, (1,), is_per_rank=True)
    history.enter("run")
    history.update(WorkerStatus(), healing := WorkerStatus(stable_commit=stable))
    assert history.held_records == HeldRecords()
    history.update(healing, WorkerStatus(stable_commit=stable, holds_commits=True))
    assert history.held_records == HeldRecords((2, 0), (1,), is_per_rank=True)


@pytest.mark.parametrize("counts", [range(1, 3), range(3, 4), range(4, 5), range(2, 6)])
def test_nodes_of_a_size_are_found_whenever_there_are_any(counts):
    for workers, size in itertools.product(itertools.product([1, 2, 4], repeat=5), range(1, 13)):
        found = subsets.adding_up_to(workers, size, counts)
        if found is None:
            assert all(sum(each) != size for n in counts for each in itertools.combinations(workers, n))
        else:
            assert len(set(found)) == len(found) in counts and sum(workers[each] for each in found) == size


def has_no_neighbours(chosen, last):
    return last - 1 not in chosen


@pytest.mark.parametrize("counts", [range(1, 2), range(2, 3), range(6)])
def test_a_search_finds_an_allowed_set_whenever_there_is_one(counts):
    sets = [{*each} for n in counts for each in itertools.combinations(range(5), n)]
    allowed = [each for each in sets if all(has_no_neighbours(each, index) for index in each)]
    for workers, size in itertools.product(itertools.product([1, 2, 4], repeat=5), range(9)):
        right = [each for each in allowed if sum(workers[index] for index in each) == size]
        assert subsets.search(workers, size, counts, has_no_neighbours) in (right or [None])


def test_a_search_finds_the_two_small_nodes_that_fit_among_4096():
    workers = [*[8] * 4093, 2, 2, 2]
    assert subsets.search(workers, 4, range(4097), has_no_neighbours) == {4093, 4095}
