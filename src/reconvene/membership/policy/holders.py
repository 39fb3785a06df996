"""Which nodes hold the training's state, and which of them the job can do without.

A node holds its own commits, and mirrors those of some other nodes. Here a node's first rank stands for its
commits.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from reconvene.membership.followers import Follower


def state_generation(follower: Follower) -> int:
    """Returns the generation of a node's state, or 0. One that was left out still holds its last."""
    summary = follower.state.summary
    return follower.state.generation if summary.holds_state or summary.holds_commits else 0


def commits_held(followers: Iterable[Follower], generation: int) -> set[int]:
    """Returns whose commits of this generation these nodes hold, if only as mirrors."""
    return set().union(*_commits_by_node(followers, generation).values())


def by_importance(by_rank: Collection[Follower], members: Collection[str]) -> list[Follower]:
    """Returns these nodes so that a cut from the end loses the least.

    Newcomers give way first, then the oldest state, then commits that have a mirror, then the highest ranks.
    """
    dispensable = _dispensable(_commits_by_node(by_rank, max(map(state_generation, by_rank), default=0)))
    return sorted(
        by_rank,
        key=lambda each: (each.node.id not in members, -state_generation(each), each.node.id in dispensable),
    )


def _commits_by_node(followers: Iterable[Follower], generation: int) -> dict[str, set[int]]:
    """Returns whose commits of this generation each node holds, in the order of the nodes' ranks."""
    states = {each.node.id: each.state for each in sorted(followers, key=lambda f: f.state.ranks.first_rank)}
    return {
        node: {state.ranks.first_rank, *state.summary.mirrored_nodes}
        for node, state in states.items()
        if state.summary.holds_commits and state.ranks.local_ranks and state.generation == generation
    }


def _dispensable(held: dict[str, set[int]]) -> set[str]:
    """Returns nodes that can go together with no commit lost.

    Nodes that mirror each other form chains and rings. To find as many as possible, it walks along each from
    a node that has to stay, or else from the highest rank, and so takes every other one.
    """
    copies: dict[int, list[str]] = defaultdict(list)
    for node, owners in held.items():
        for owner in owners:
            copies[owner].append(node)

    def is_needed(node: str) -> bool:
        return any(len(copies[owner]) == 1 for owner in held[node])

    stack, seen, dispensable = sorted(held, key=is_needed), set(), set()
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        if not is_needed(node):
            dispensable.add(node)
            for owner in held[node]:
                copies[owner].remove(node)
        stack += (neighbour for owner in sorted(held[node]) for neighbour in copies[owner])
    return dispensable
