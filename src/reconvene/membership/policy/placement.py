"""Which nodes are in the next generation, and each one's address, slots and ranks."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from reconvene.constants import LOOPBACK
from reconvene.membership.consensus import Acceptor
from reconvene.membership.followers import Follower
from reconvene.membership.members import JobMember, MemberList, in_succession
from reconvene.membership.model import Assignment, Node, StoreAddress
from reconvene.membership.packing import MAX_COMMANDS
from reconvene.membership.policy import admission, backoff, fixed_size, holders
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason
from reconvene.text import count

NO_STORE = StoreAddress(0, served=True)


def initial_order(node: Node) -> tuple[int, list[str | int], str, int]:
    """Returns the key by which nodes get their first ranks. As in torchrun, node9 comes before node10."""
    parts = re.split("([0-9]{1,18})", node.host)
    name = [int(part) if index % 2 else part for index, part in enumerate(parts)]
    return (node.rank or node.order, name, node.host, node.pid)


def select(
    job_state: JobState, acceptor: Acceptor, willing: Mapping[str, Follower], size: int = 0
) -> list[Follower | None]:
    """Returns the next members by rank, with None for a gap. Newcomers fill gaps, so survivors stay put.

    With `size`, they have that many workers if they can.
    """
    eligible = _eligible(job_state, acceptor, willing, size)
    places = [eligible.get(member.node.id) for member in acceptor.membership.by_rank()]
    survivors = list(filter(None, places))
    for rank in job_state.bookkeeping.vacant_ranks:
        places.insert(rank, None)
    spares = [follower for id, follower in eligible.items() if id not in acceptor.voters]
    are_back = any(spare.state.summary.holds_commits for spare in spares)
    needed = holders.needed(eligible.values(), acceptor.voters) if are_back else set()
    spares.sort(key=lambda spare: (spare.node.id not in needed, not spare.state.loaded))
    if size:
        candidates = holders.by_importance([*survivors, *spares], acceptor.voters)
        chosen = fixed_size.choose(candidates, acceptor, size)
        places = _only(places, chosen)
        newcomers = iter([follower for follower in chosen if follower.node.id not in acceptor.voters])
    else:
        joining = _newcomers(acceptor, survivors, spares)
        joining += (spare for spare in spares[len(joining) :] if spare.node.id in needed)
        joining += _to_keep_the_state(acceptor, [*survivors, *joining], spares)
        newcomers = iter(joining)
    places = [follower or next(newcomers, None) for follower in places]
    places += newcomers
    if not size:
        places = _cut_to_size(places, acceptor)
    if acceptor.membership.members[0].node.rank is None:
        return places
    return [*sorted(filter(None, places), key=lambda follower: follower.node.rank or 0)]


def new_membership(by_rank: Sequence[Follower], coordinator: str, before: MemberList) -> MemberList:
    """Returns the membership of these nodes, with the coordinator first in the succession.

    A connection within the coordinator's host shows nothing about the network. Nodes there take the address
    at which the other hosts reached it.
    """
    routes = (follower.join.route for follower in by_rank)
    remote = [route if route and not route.within_one_host else None for route in routes]
    reached_at = Counter(route.far for route in remote if route).most_common(1)
    earlier = next((member.address for member in before.members if member.node.id == coordinator), LOOPBACK)
    our_address = reached_at[0][0] if reached_at else earlier
    members = [
        JobMember(follower.node, route.near if route else our_address, node_rank)
        for node_rank, (follower, route) in enumerate(zip(by_rank, remote, strict=True))
    ]
    commands = dict.fromkeys([*before.commands, *(follower.node.command for follower in by_rank)])
    shares_home = before.shares_home
    if shares_home is None and len(members) > 1:
        homes = {member.node.home for member in members}
        shares_home = len(homes) == 1 and all(homes)
    return MemberList(in_succession(members, coordinator), tuple(commands)[-MAX_COMMANDS:], shares_home)


def with_slots(membership: MemberList, before: MemberList) -> MemberList:
    """Returns the membership with slots. Survivors keep theirs, and newcomers get the lowest vacant ones."""
    held, members = _slots(before.by_rank()), membership.members
    slots = {member.node.id: held[member.node.id] for member in members if member.node.id in held}
    taken = set(itertools.chain(*slots.values()))
    vacant = (slot for slot in itertools.count() if slot not in taken)
    for member in membership.by_rank():
        if member.node.id not in slots:
            slots[member.node.id] = tuple(itertools.islice(vacant, member.node.workers))
    return replace(membership, members=tuple(replace(each, slots=slots[each.node.id]) for each in members))


def without_slots(membership: MemberList) -> MemberList:
    """Returns the membership in which every worker's slot is its rank again."""
    return replace(membership, members=tuple(replace(member, slots=()) for member in membership.members))


def assign(job_state: JobState, membership: MemberList) -> dict[str, Assignment]:
    """Returns the assignments by node id. In a recovery's pause, new workers assume them until healed."""
    is_ending = job_state.bookkeeping.winding_down or job_state.outcome
    if is_ending or not (job_state.store or job_state.recovering):
        return {}
    members = membership.by_rank()
    slots, active = _slots(members), job_state.active_ranks if job_state.store else {}
    parts = [active.get(member.node.id, tuple(range(member.node.workers))) for member in members]
    role_sizes: Counter[str] = Counter()
    for member, local_ranks in zip(members, parts, strict=True):
        role_sizes[member.node.role] += len(local_ranks)
    ranks_given: Counter[str] = Counter()
    hosts = {host: rank for rank, host in enumerate(dict.fromkeys(member.node.host for member in members))}
    assignments = {}
    for member, local_ranks in zip(members, parts, strict=True):
        node = member.node
        assignments[node.id] = Assignment(
            run=job_state.run,
            generation=job_state.generation,
            restarts=job_state.restarts,
            max_restarts=job_state.policy.max_restarts,
            node_rank=member.node_rank,
            node_count=len(members),
            first_rank=ranks_given.total(),
            world_size=role_sizes.total(),
            first_role_rank=ranks_given[node.role],
            role_size=role_sizes[node.role],
            address=member.address,
            store_address=members[0].node.address or members[0].address,
            store=job_state.store or NO_STORE,
            local_ranks=local_ranks,
            slots=slots[node.id],
            is_recovery=job_state.recovering,
            host_rank=hosts[node.host],
            host_count=len(hosts),
            keeps_slots=bool(member.slots),
        )
        ranks_given[node.role] += len(local_ranks)
    return assignments


def new_size(job_state: JobState, assignment: Assignment) -> Reason | None:
    """Returns what a node says of a later generation's size, in a job where that is worth saying."""
    policy, workers = job_state.policy, count(assignment.world_size, "worker")
    if assignment.generation > 1 and policy.max_nodes > 1:
        size = Code.GOING_ON_NODES(workers=workers, nodes=count(assignment.node_count, "node"))
        more = Code.MORE_ARE_STARTING() if job_state.active_ranks else None
        return Code.SEVERAL(size, more, Code.THIS_IS_NODE(node_rank=assignment.node_rank))
    return Code.GOING_ON(workers=workers) if assignment.generation > 1 and policy.min_workers else None


def _slots(by_rank: Sequence[JobMember]) -> dict[str, tuple[int, ...]]:
    ranks = itertools.count()
    return {each.node.id: each.slots or tuple(itertools.islice(ranks, each.node.workers)) for each in by_rank}


def _newcomers(acceptor: Acceptor, survivors: list[Follower], spares: list[Follower]) -> list[Follower]:
    """Returns the spares that join. One that still loads would keep all waiting, so it must be needed."""
    policy = acceptor.policy
    wanted = max(sum(spare.state.loaded for spare in spares), policy.min_nodes - len(survivors))
    nodes = [follower.node for follower in (*survivors, *spares)]
    while wanted < len(spares) and not admission.is_enough(acceptor, nodes[: len(survivors) + wanted]):
        wanted += 1
    return spares[: min(wanted, policy.max_nodes - len(survivors))]


def _to_keep_the_state(acceptor: Acceptor, placed: list[Follower], spares: list[Follower]) -> list[Follower]:
    """Returns the further spares without which --world-sizes would cut a node off that has needed records."""
    counts = acceptor.policy.node_counts
    if not (counts and any(each.state.summary.held_records.is_per_rank for each in placed)):
        return []
    needed, taken = holders.needed(placed, acceptor.voters), {each.node.id for each in placed}
    missing = min((count for count in counts if count >= len(needed)), default=0) - len(placed)
    others = [spare for spare in spares if spare.node.id not in taken]
    return others[:missing] if 0 < missing <= len(others) else []


def _cut_to_size(places: list[Follower | None], acceptor: Acceptor) -> list[Follower | None]:
    """Drops the least needed nodes, until their number is one that --nnodes and --world-sizes allow."""
    policy, placed = acceptor.policy, list(filter(None, places))
    most = min(len(placed), policy.max_nodes)
    size = max((size for size in policy.node_counts if size <= most), default=most)
    if size == len(placed):
        return places
    return _only(places, holders.by_importance(placed, acceptor.voters)[:size])


def _only(places: list[Follower | None], chosen: list[Follower]) -> list[Follower | None]:
    kept = {follower.node.id for follower in chosen}
    return [follower if follower and follower.node.id in kept else None for follower in places]


def _eligible(
    job_state: JobState, acceptor: Acceptor, willing: Mapping[str, Follower], size: int
) -> dict[str, Follower]:
    """Leaves out blacklisted hosts, as far as the job's size and the latest state and commits allow."""
    blacklist = backoff.blacklist(job_state, acceptor.age)
    eligible = {id: follower for id, follower in willing.items() if follower.node.host not in blacklist}
    latest = max(map(holders.state_generation, willing.values()), default=0)
    records = holders.records_by_node(willing.values()) if blacklist else {}
    for failures in sorted(blacklist.values(), key=lambda failures: failures.count):
        on_host = {id: each for id, each in willing.items() if each.node.host == failures.host}
        others = eligible.values()
        if (
            not admission.is_enough(acceptor, [follower.node for follower in others], size=size)
            or max(map(holders.state_generation, others)) < latest
            or holders.ranks_held(records, on_host) - holders.ranks_held(records, eligible)
        ):
            eligible |= on_host
    return eligible
