"""Which nodes and workers make up a job whose state can go on at only one size.

Nodes take part whole, except under --min-workers, where some of a node's workers may sit out.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from reconvene.membership.consensus import Acceptor
from reconvene.membership.followers import Follower
from reconvene.membership.model import JobPolicy, Node, RequiredSize
from reconvene.membership.policy import admission, holders, subsets
from reconvene.reasons import Code, Reason
from reconvene.text import count


def required(followers: Iterable[Follower]) -> RequiredSize:
    """Returns the size that a worker of any of these nodes has reported last."""
    sizes = (follower.state.summary.required_size for follower in followers)
    return max(sizes, key=lambda size: (size.generation, size.workers), default=RequiredSize())


def explain(size: RequiredSize) -> Reason | None:
    """Returns why the job keeps its size, if it does."""
    return Code.FIXED_SIZE(workers=count(size.workers, "worker"), why=size.reason) if size.workers else None


def is_possible(nodes: Collection[Node], size: int, policy: JobPolicy, min_nodes: int) -> bool:
    """Tells whether the job could have that size, if more nodes like these came or some of them sat out."""
    each = {node.workers for node in nodes}
    counts = policy.node_counts or range(min_nodes, policy.max_nodes + 1)
    if policy.min_workers:
        return size <= max(each) * policy.max_nodes
    return not size % math.gcd(*each) and any(min(each) * n <= size <= max(each) * n for n in counts)


def choose(candidates: Sequence[Follower], acceptor: Acceptor, size: int) -> list[Follower]:
    """Returns the nodes that make up the size, or as much of it as they can. Earlier ones come first."""
    policy, members = acceptor.policy, acceptor.voters
    needed = holders.needed(candidates, members)
    holding = needed | {
        each.node.id for each in candidates if each.node.id in members and holders.state_generation(each)
    }
    if policy.min_workers:
        return _until_enough(candidates, needed or holding, size, policy)
    counts = range(admission.min_nodes(acceptor), policy.max_nodes + 1)
    # A member whose records all have mirrors gives way only if the size cannot be made with it.
    for ids in (holding, needed or holding):
        if chosen := _filled_up(candidates, ids, size, counts):
            return chosen
    if chosen := _filled_up(candidates, (), size, counts):
        if needed and (others := _with_all_records(candidates, size, counts)):
            return others
        if sum(each.node.workers for each in candidates if each.node.id in (needed or holding)) > size:
            return chosen  # Their state is not the one that needs this size.
    chosen = [each for each in candidates if each.node.id in members]
    missing = size - sum(each.node.workers for each in chosen)
    for spare in (each for each in candidates if each.node.id not in members):
        if not chosen or (spare.node.workers <= missing and len(chosen) < policy.max_nodes):
            chosen.append(spare)
            missing -= spare.node.workers
    return chosen


def local_ranks(members: Sequence[Follower], size: int) -> dict[str, tuple[int, ...]]:
    """Returns each member's workers that take part. Those that did last time hold state, so come first."""
    workers = [(member, local_rank) for member in members for local_rank in range(member.node.workers)]
    # The first of all stays, as it is the one that has been started as rank 0.
    workers[1:] = sorted(workers[1:], key=lambda each: each[1] not in each[0].state.ranks.local_ranks)
    chosen = {(member.node.id, local_rank) for member, local_rank in workers[:size]}
    nodes = (member.node for member in members)
    return {
        node.id: tuple(each for each in range(node.workers) if (node.id, each) in chosen) for node in nodes
    }


def _filled_up(
    candidates: Sequence[Follower], ids: Collection[str], size: int, counts: range
) -> list[Follower]:
    """Returns the nodes with these ids and enough others to make up the size, or none if that fails."""
    kept = [each for each in candidates if each.node.id in ids]
    others = [each for each in candidates if each.node.id not in ids]
    missing = size - sum(each.node.workers for each in kept)
    counts = range(counts.start - len(kept), counts.stop - len(kept))
    rest = subsets.adding_up_to([each.node.workers for each in others], missing, counts)
    return [] if rest is None else [*kept, *(others[index] for index in rest)]


def _with_all_records(candidates: Sequence[Follower], size: int, counts: range) -> list[Follower]:
    """Returns nodes that make up the size and have every record, or none. Later ones are left out first.

    Each record has two copies, so many sets of nodes have them all. With unequal nodes, only some fit a size.
    """
    by_node, nodes = holders.records_by_node(candidates), candidates[::-1]
    records = [by_node.get(each.node.id, ()) for each in nodes]
    copies: dict[int, set[int]] = defaultdict(set)
    for index, ranks in enumerate(records):
        for rank in ranks:
            copies[rank].add(index)
    left_out = subsets.search(
        [each.node.workers for each in nodes],
        sum(each.node.workers for each in nodes) - size,
        range(len(nodes) - counts.stop + 1, len(nodes) - counts.start + 1),
        lambda gone, last: not any(copies[rank] <= gone for rank in records[last]),
    )
    return [] if left_out is None else [each for n, each in enumerate(nodes) if n not in left_out][::-1]


def _until_enough(
    followers: Sequence[Follower], needed: Collection[str], size: int, policy: JobPolicy
) -> list[Follower]:
    """Returns the earliest nodes that have enough workers, or else the needed ones and the largest."""
    totals = itertools.accumulate(
        len(each.state.ranks.local_ranks) or each.node.workers for each in followers
    )
    wanted = max(1 + sum(total < size for total in totals), policy.min_nodes, len(needed))
    earliest = list(followers[: min(wanted, policy.max_nodes)])
    by_size = sorted(followers, key=lambda each: (each.node.id not in needed, -each.node.workers))
    for chosen in (earliest, by_size[: policy.max_nodes]):
        if sum(each.node.workers for each in chosen) >= size:
            return chosen
    return earliest
