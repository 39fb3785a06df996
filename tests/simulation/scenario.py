"""One seed: a random job suffers random faults, and once they stop it must recover and end as one."""

import random

from reconvene.membership.followers import STACKS_DEADLINE
from reconvene.membership.model import JobPolicy, Timeouts
from tests.simulation.committing_workers import CommittingWorkers
from tests.simulation.conditions import (
    all_know_of_the_stall,
    could_go_on,
    endpoint_stays,
    has_ended,
    is_whole,
    knows_of_a_stall,
    lacks_quorum_for_good,
    longest_cool_down,
    saves,
    size_can_be_made,
    workers_at,
)
from tests.simulation.faults import FATAL, Faults
from tests.simulation.limits import lowered_in_some_seeds
from tests.simulation.recovering_workers import RecoveringWorkers
from tests.simulation.twists import Twists
from tests.simulation.world import World

JOIN_TIMEOUT = 90.0
RECOVERY = 20.0
CALM = 3.5
SETTLING = 10.0  # For the nodes to find each other again.


@lowered_in_some_seeds
def play(seed, trace=None, *, uses_etcd=False, twists=None):
    """Raises AssertionError if an invariant breaks. The seed chooses the twists, unless they are given."""
    twists, more_dice = twists or Twists.of(seed), random.Random(f"shape {seed}")
    dice = random.Random(f"job {seed}")
    size = dice.choice([2, 3, 3, 4, 4, 5, 5, 6, 7])
    static = dice.random() < 0.1
    high = size if static else max(2, size + dice.choice([-2, -1, 0, 0, 0, 1]))
    low = high if static else dice.randint(1, min(size, high))
    policy = JobPolicy(
        "job",
        low,
        high,
        dice.choice([0, 1, 3, 3]),
        frozenset([FATAL]),
        2.0,
        min_workers=dice.choice([0, 0, 1, 3]),
        uses_etcd=uses_etcd,
    )
    policy = twists.shape_policy(policy, size, more_dice)
    world = World(
        policy, Timeouts(JOIN_TIMEOUT, last_call=0.0), seed=seed, serve=dice.random() < 0.3, trace=trace
    )
    world.timeline.note("", f"{policy}, static: {static}, {twists}")
    if dice.random() < 0.4:
        world.kind_of_workers = RecoveringWorkers if seed % 5 else CommittingWorkers
    world.busy = dice.choice([0.0, 0.5, 1.0, 1.0])
    world.stalls = seed % 7 == 3
    world.network.latency = dice.choice([0.0005, 0.005, 0.05])
    twists.shape_world(world, more_dice)
    hosts = "ABCDEFG"[: size if dice.random() < 0.8 else dice.randint(1, size)]
    for name in "ABCDEFGH":
        world.network.host(name)
    for slot in range(size):
        options = {
            "workers": dice.randint(1, 3),
            "rank": slot if static else None,
            "load_time": dice.random(),
        }
        world.timeline.after(
            dice.random() / 2, lambda s=slot, o=options: world.start(hosts[s % len(hosts)], **o)
        )

    if settled := dice.random() < 0.8:
        world.run(1)
        world.until(
            lambda: is_whole(world) or not size_can_be_made(world, world.living),
            RECOVERY,
            "the first generation",
        )
        world.run(1)
    rebirth = dice.random() < 0.6
    _suffer(world, Faults(world, rebirth=rebirth), dice)
    if settled and not rebirth and not uses_etcd:
        assert len(world.referee.latest) == 1, "a second run, although no node was reborn"
    if world.hangs:
        _outlast_hangs(world)
    if not has_ended(world):
        _recover(world, static)
    if issubclass(world.kind_of_workers, RecoveringWorkers) and is_whole(world) and not has_ended(world):
        world.until(lambda: saves(world), RECOVERY, "the run that is left to write the latest checkpoint")
    if world.stalls and is_whole(world) and not has_ended(world):
        world.until(
            lambda: all_know_of_the_stall(world), RECOVERY, "every node to say that the job has stalled"
        )
    _end(world)
    return world


def attempt(seed, *, uses_etcd=False, twists=None):
    """One line on what went wrong, or None."""
    try:
        play(seed, uses_etcd=uses_etcd, twists=twists)
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None


def _suffer(world, faults, dice):
    moment = 0.0
    for _ in range(dice.randint(1, 7)):
        moment += dice.choice([0.02, 0.3, 2.0, 4.5]) * dice.random()
        world.timeline.after(moment, faults.strike)
    if world.kind_of_workers is CommittingWorkers and world.agents and dice.random() < 0.5:
        agent = dice.choice(world.agents)
        world.timeline.after(dice.uniform(0, moment), agent.when_awake, agent.workers.ask_for_restart)
    if dice.random() < 0.1:
        world.timeline.after(dice.uniform(0, moment), world.finish_work)
    world.run(moment + dice.uniform(0.5, 8) + (world.random.uniform(0, 6) if world.hangs else 0))
    faults.stop()
    world.run(0.01)
    world.until(lambda: not any(a.peer._workers.state.drain for a in world.living), RECOVERY, "drains")


def _outlast_hangs(world):
    """Follows each hang that would last for good, and then lets those ranks go on."""
    if world.policy.uses_etcd and not world.endpoint.served:
        world.endpoint.restart()
    for group in world.hangs.hung_groups:
        _outlast_hang(world, group)
    for group in list(world.groups.values()):
        if not group.broken:  # In a recovery, the agents have to end those that still hang.
            world.hangs.release(group)


def _outlast_hang(world, group):
    """It ends its generation in time. Without a timeout, all nodes say when it begins and when it ends."""
    hangs, agents = world.hangs, [workers.agent for workers in group.assignments]
    stall, timeout = hangs.limits

    def is_over():
        return group.broken or group.done or len(group.assignments) < group.size

    def wait_for(condition, seconds, what):
        world.until(lambda: is_over() or condition(), seconds, what)

    # One request for stacks may have to wait for another.
    patience = SETTLING + (timeout or stall) + (2 * STACKS_DEADLINE if hangs.unreliable_stacks else 2)
    if timeout:
        wait_for(lambda: not group.hung, patience, "the hung generation to end")
        return
    wait_for(
        lambda: not group.hung or all(map(knows_of_a_stall, agents)),
        patience,
        "every node to say that the job has stalled",
    )
    hangs.release(group)
    wait_for(
        lambda: not any(map(knows_of_a_stall, agents)), SETTLING, "every node to say that the job goes on"
    )


def _recover(world, static):
    """First with the nodes that are left, if they are enough. Then with replacements, which all must find."""
    patience = RECOVERY + longest_cool_down(world)
    if world.policy.uses_etcd and not world.endpoint.served:
        world.endpoint.restart()
    world.until(
        lambda: has_ended(world) or world.training or not could_go_on(world), patience, "a generation"
    )
    if has_ended(world):
        return
    if world.endpoint.standalone and not world.endpoint.served:
        world.endpoint.restart()
    if static:
        world.until(lambda: all(a.outcome is None for a in world.agents if a.alive), RECOVERY, "leavers")
        for rank in set(range(world.policy.max_nodes)) - {agent.rank for agent in world.living}:
            world.start("A", rank=rank, workers=workers_at(world, rank) if world.has_rigid_state else 1)
        if not world.endpoint.served:
            return
    else:
        while len(world.living) < world.policy.min_nodes or not endpoint_stays(world):
            world.start("A")

    def calm_for_a_while():
        if not static and not has_ended(world):
            _make_up_the_size(world)
        if lacks_quorum_for_good(world) and not static:
            world.start("A")
        if not is_whole(world):
            return has_ended(world) or lacks_quorum_for_good(world)
        groups = len(world.groups)
        world.run(CALM)
        return is_whole(world) and len(world.groups) == groups

    world.until(calm_for_a_while, patience, "one steady generation with every node that fits")


def _end(world):
    whole = is_whole(world) and not has_ended(world) and world.living
    world.finish_work()
    patience = RECOVERY if whole else 2 * JOIN_TIMEOUT + RECOVERY
    world.until(lambda: not any(agent.alive for agent in world.agents), patience, "every agent to end")
    for agent in whole or ():
        assert agent.outcome.status == 0, f"{agent} ended with {agent.outcome}"


def _make_up_the_size(world):
    """Replaces the dead with nodes like them, until some nodes have the size that the state needs."""
    dead = [agent for agent in world.agents if agent not in world.living]
    while not size_can_be_made(world, world.living):
        assert len(world.living) < 16, "no nodes can make up the size"
        world.start("A", workers=dead.pop().workers.count if dead else 1)
