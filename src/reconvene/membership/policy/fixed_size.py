"""Which nodes and workers make up a job whose state can go on at only one size.

Nodes take part whole, except under --min-workers, where some of a node's workers may sit out.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from reconvene.membership.followers import Follower
from reconvene.membership.model import JobPolicy, Node, RequiredSize
from reconvene.membership.policy import admission, holders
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


def choose(
    survivors: Sequence[Follower], spares: Sequence[Follower], size: int, policy: JobPolicy
) -> list[Follower]:
    """Returns the nodes that make up the size, or as much of it as they can. Earlier ones come first."""
    if policy.min_workers:
        return _until_enough([*survivors, *spares], size, policy)
    needed = [each for each in survivors if holders.state_generation(each)]
    if sum(each.node.workers for each in needed) > size:
        needed = []
    missing = size - sum(each.node.workers for each in needed)
    others = [*survivors[len(needed) :], *spares]
    largest_first = sorted(others, key=lambda each: -each.node.workers)
    for order in (others, largest_first, largest_first[::-1]):  # With unequal nodes, their number varies.
        rest = _adding_up_to(order, missing)
        if rest is not None and policy.min_nodes <= len(needed) + len(rest) <= policy.max_nodes:
            return [*needed, *rest]
    chosen, missing = list(survivors), size - sum(each.node.workers for each in survivors)
    for spare in spares:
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


def _until_enough(followers: Sequence[Follower], size: int, policy: JobPolicy) -> list[Follower]:
    totals = itertools.accumulate(
        len(each.state.ranks.local_ranks) or each.node.workers for each in followers
    )
    wanted = 1 + sum(total < size for total in totals)
    return list(followers[: min(max(wanted, policy.min_nodes), policy.max_nodes)])


def _adding_up_to(followers: Sequence[Follower], size: int) -> list[Follower] | None:
    """Returns the earliest nodes that have exactly that many workers, or None if no choice has."""
    sums, chosen = admission.subset_sums([each.node.workers for each in followers], size), []
    for follower, later in zip(followers, sums[1:], strict=True):
        if (rest := size - follower.node.workers) >= 0 and later >> rest & 1:
            chosen.append(follower)
            size = rest
    return None if size else chosen
