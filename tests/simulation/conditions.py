"""What a scenario asks of its world: what the job has reached, and what it could."""

import itertools

from reconvene.membership.policy.backoff import FIRST_COOL_DOWN


def longest_cool_down(world):
    """One that is being served, or that the faults' last effects may still bring."""
    counts = [
        host.count for state in world.referee.latest.values() for host in state.bookkeeping.host_failures
    ]
    return FIRST_COOL_DOWN * 2 ** (max(counts) - 1) if counts else 0


def has_ended(world):
    return world.work_is_done or any(job_state.outcome for job_state in world.referee.latest.values())


def endpoint_stays(world):
    return world.endpoint.standalone or any(agent.host is world.endpoint.host for agent in world.living)


def workers_at(world, rank):
    return next(agent.workers.count for agent in world.agents if agent.rank == rank)


def _required_size(world, agents):
    """The size that these nodes or their fellow members have said last, and the run that needs it."""
    members = {id for agent in agents for id in agent.acceptor.voters}
    asked = [*agents, *(agent for agent in world.agents if agent.id in members)]
    sizes = [
        (agent.workers.required_size, agent.acceptor.run) for agent in asked if agent.workers.required_size
    ]
    size, run = max(sizes, key=lambda each: each[0].generation, default=(None, ""))
    return size.workers if size else 0, run


def size_can_be_made(world, agents):
    """Whether the size that the state needs can be had, and without dropping a node that has some of it."""
    size, run = _required_size(world, agents) if world.has_rigid_state else (0, "")
    if not size:
        return True
    lineage, most = world.lineages.get(run), world.policy.max_nodes
    holding = {agent for agent in agents if lineage and lineage.is_held_by(agent.id)}
    return len(holding) > most or any(
        holding.issubset(chosen) and world.can_have([agent.workers.count for agent in chosen], size)
        for count in range(1, most + 1)
        for chosen in itertools.combinations(agents, count)
    )


def could_go_on(world):
    """More than half of some run's latest members live, and that is enough. etcd needs no half."""
    if world.policy.uses_etcd:
        return len(world.living) >= world.policy.min_nodes and size_can_be_made(world, world.living)
    for run in {agent.acceptor.run for agent in world.living} - {""}:
        agents = [agent for agent in world.living if agent.acceptor.run == run]
        # A later job state that only the dead know cannot be learned without a quorum of this one.
        job_state = max(
            (agent.acceptor.job_state for agent in agents), key=lambda job_state: job_state.number
        )
        living = {agent.id for agent in agents}
        voters = {member.node.id for member in job_state.membership.unpack().members}
        has_quorum = len(voters & living) >= max(len(voters) // 2 + 1, world.policy.min_nodes)
        if has_quorum and size_can_be_made(world, agents):
            return True
    return False


def all_know_of_the_stall(world):
    return has_ended(world) or all(agent.stall_said_in for agent in world.training)


def knows_of_a_stall(agent):
    job_state = agent.acceptor.job_state
    return bool(job_state) and agent.stall_said_in == (job_state.run, job_state.generation)


def saves(world):
    latest = world.folder.latest
    return has_ended(world) or (latest and any(latest.run == agent.acceptor.run for agent in world.training))


def lacks_quorum_for_good(world):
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


def is_whole(world):
    living, training = world.living, world.training
    most = min(len(living), world.policy.max_nodes)
    if counts := world.policy.node_counts:
        most = max((count for count in counts if count <= most), default=0)
    # A state that needs its size has it if the workers train, and may leave nodes and workers out.
    has_size = training and world.has_rigid_state and len(training) == training[0].workers.group.size
    return (
        (has_size or len(training) == most > 0)
        and len({id(agent.workers.group) for agent in training}) == 1
        and len({(agent.acceptor.run, agent.acceptor.number) for agent in living}) == 1
        and (
            has_size
            or all(len(each.workers.assignment.local_ranks) == each.workers.count for each in training)
        )
        and sum(agent.has_quorum for agent in living) == 1
    )
