"""One seed: a random job suffers random faults, and once they stop it must recover and end as one."""

import random

from reconvene.membership.model import JobPolicy, Timeouts
from reconvene.membership.policy.backoff import FIRST_COOL_DOWN
from tests.simulation.committing_workers import CommittingWorkers
from tests.simulation.faults import FATAL, Faults
from tests.simulation.limits import lowered_in_some_seeds
from tests.simulation.recovering_workers import RecoveringWorkers
from tests.simulation.world import World

JOIN_TIMEOUT = 90.0
RECOVERY = 20.0
CALM = 3.5


@lowered_in_some_seeds
def play(seed, trace=None, *, uses_etcd=False):
    """Raises AssertionError if an invariant breaks."""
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
    world = World(
        policy, Timeouts(JOIN_TIMEOUT, last_call=0.0), seed=seed, serve=dice.random() < 0.3, trace=trace
    )
    world.timeline.note("", f"{policy}, static: {static}")
    if dice.random() < 0.4:
        world.kind_of_workers = RecoveringWorkers if seed % 5 else CommittingWorkers
    world.busy = dice.choice([0.0, 0.5, 1.0, 1.0])
    world.stalls = seed % 7 == 3
    world.network.latency = dice.choice([0.0005, 0.005, 0.05])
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
        world.until(lambda: _is_whole(world), RECOVERY, "the first generation")
        world.run(1)
    rebirth = dice.random() < 0.6
    _suffer(world, Faults(world, rebirth=rebirth), dice)
    if settled and not rebirth and not uses_etcd:
        assert len(world.referee.latest) == 1, "a second run, although no node was reborn"
    if not _has_ended(world):
        _recover(world, static)
    if issubclass(world.kind_of_workers, RecoveringWorkers) and _is_whole(world) and not _has_ended(world):
        world.until(lambda: _saves(world), RECOVERY, "the run that is left to write the latest checkpoint")
    if world.stalls and _is_whole(world) and not _has_ended(world):
        world.until(
            lambda: _all_know_of_the_stall(world), RECOVERY, "every node to say that the job has stalled"
        )
    _end(world)
    return world


def attempt(seed, *, uses_etcd=False):
    """One line on what went wrong, or None."""
    try:
        play(seed, uses_etcd=uses_etcd)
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
    world.run(moment + dice.uniform(0.5, 8))
    faults.stop()
    world.run(0.01)
    world.until(lambda: not any(a.peer._workers.state.drain for a in world.living), RECOVERY, "drains")


def _recover(world, static):
    """First with the nodes that are left, if they are enough. Then with replacements, which all must find."""
    patience = RECOVERY + _longest_cool_down(world)
    if world.policy.uses_etcd and not world.endpoint.served:
        world.endpoint.restart()
    world.until(
        lambda: _has_ended(world) or world.training or not _could_go_on(world), patience, "a generation"
    )
    if _has_ended(world):
        return
    if world.endpoint.standalone and not world.endpoint.served:
        world.endpoint.restart()
    if static:
        world.until(lambda: all(a.outcome is None for a in world.agents if a.alive), RECOVERY, "leavers")
        for rank in set(range(world.policy.max_nodes)) - {agent.rank for agent in world.living}:
            world.start("A", rank=rank)
        if not world.endpoint.served:
            return
    else:
        while len(world.living) < world.policy.min_nodes or not _endpoint_stays(world):
            world.start("A")

    def calm_for_a_while():
        if _lacks_quorum_for_good(world) and not static:
            world.start("A")
        if not _is_whole(world):
            return _has_ended(world) or _lacks_quorum_for_good(world)
        groups = len(world.groups)
        world.run(CALM)
        return _is_whole(world) and len(world.groups) == groups

    world.until(calm_for_a_while, patience, "one steady generation with every node that fits")


def _end(world):
    whole = _is_whole(world) and not _has_ended(world) and world.living
    world.finish_work()
    patience = RECOVERY if whole else 2 * JOIN_TIMEOUT + RECOVERY
    world.until(lambda: not any(agent.alive for agent in world.agents), patience, "every agent to end")
    for agent in whole or ():
        assert agent.outcome.status == 0, f"{agent} ended with {agent.outcome}"


def _longest_cool_down(world):
    """One that is being served, or that the faults' last effects may still bring."""
    counts = [
        host.count for state in world.referee.latest.values() for host in state.bookkeeping.host_failures
    ]
    return FIRST_COOL_DOWN * 2 ** (max(counts) - 1) if counts else 0


def _has_ended(world):
    return world.work_is_done or any(job_state.outcome for job_state in world.referee.latest.values())


def _endpoint_stays(world):
    return world.endpoint.standalone or any(agent.host is world.endpoint.host for agent in world.living)


def _could_go_on(world):
    """More than half of some run's latest members live, and that is enough. etcd needs no half."""
    if world.policy.uses_etcd:
        return len(world.living) >= world.policy.min_nodes
    for run in {agent.acceptor.run for agent in world.living} - {""}:
        agents = [agent for agent in world.living if agent.acceptor.run == run]
        # A later job state that only the dead know cannot be learned without a quorum of this one.
        job_state = max(
            (agent.acceptor.job_state for agent in agents), key=lambda job_state: job_state.number
        )
        living = {agent.id for agent in agents}
        voters = {member.node.id for member in job_state.membership.unpack().members}
        if len(voters & living) >= max(len(voters) // 2 + 1, world.policy.min_nodes):
            return True
    return False


def _all_know_of_the_stall(world):
    return _has_ended(world) or all(agent.stall_said_in for agent in world.training)


def _saves(world):
    latest = world.folder.latest
    return _has_ended(world) or (latest and any(latest.run == agent.acceptor.run for agent in world.training))


def _lacks_quorum_for_good(world):
    """No node has a run with a quorum, or can know how that ended. Only a new node starts another."""
    living = {agent.id for agent in world.living}

    def has_lost_it(agent):
        acceptor = agent.acceptor
        if not acceptor.run:
            return agent.peer._was_member
        is_known = agent.peer._was_member or agent.id in acceptor.voters
        return (
            is_known and not any(each.has_quorum for each in world.living) and not acceptor.is_quorum(living)
        )

    return not world.policy.uses_etcd and all(map(has_lost_it, world.living))


def _is_whole(world):
    living, training = world.living, world.training
    return (
        len(training) == min(len(living), world.policy.max_nodes) > 0
        and len({id(agent.workers.group) for agent in training}) == 1
        and len({(agent.acceptor.run, agent.acceptor.number) for agent in living}) == 1
        and all(len(agent.workers.assignment.local_ranks) == agent.workers.count for agent in training)
        and sum(agent.has_quorum for agent in living) == 1
    )
