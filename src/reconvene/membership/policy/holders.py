"""Which nodes hold the training's state, and which of them the job can do without.

Each node's commits are mirrored on the next node by rank. So the commits of the node whose ranks end at some
boundary are held by the two nodes that meet there, and are lost only with both.
"""

from collections.abc import Collection, Iterable

from reconvene.membership.followers import Follower


def state_generation(follower: Follower) -> int:
    """Returns the generation of a node's state, or 0. One that was left out still holds its last."""
    summary = follower.state.summary
    return follower.state.generation if summary.holds_state or summary.holds_commits else 0


def commits_held(followers: Iterable[Follower], generation: int) -> set[int]:
    """Returns the boundaries whose commits of this generation these nodes hold, if only as mirrors."""
    return {boundary for each in _ring(followers, generation) for boundary in each.state.ranks.boundaries}


def by_importance(by_rank: Collection[Follower], members: Collection[str]) -> list[Follower]:
    """Returns these nodes so that a cut from the end loses the least.

    Newcomers give way first, then the oldest state, then commits that have a mirror, then the highest ranks.
    """
    mirrored = _mirrored(_ring(by_rank, max(map(state_generation, by_rank), default=0)))
    return sorted(
        by_rank,
        key=lambda each: (each.node.id not in members, -state_generation(each), each.node.id in mirrored),
    )


def _ring(followers: Iterable[Follower], generation: int) -> list[Follower]:
    """Returns the nodes that hold commits of this generation, the highest rank first."""
    holders = (
        each for each in followers if each.state.summary.holds_commits and each.state.ranks.local_ranks
    )
    ring = (each for each in holders if each.state.generation == generation)
    return sorted(ring, key=lambda each: -each.state.ranks.first_rank)


def _mirrored(ring: list[Follower]) -> set[str]:
    """Returns as many nodes as can go together with no commit lost: every other one, counted from a gap."""
    starts = {each.state.ranks.boundaries[0] for each in ring}
    ends = {each.state.ranks.boundaries[1] for each in ring}
    gap = next((index for index, each in enumerate(ring) if each.state.ranks.boundaries[1] not in starts), 0)
    held_twice, mirrored = starts & ends, set()
    for follower in (*ring[gap:], *ring[:gap]):
        if held_twice.issuperset(follower.state.ranks.boundaries):
            held_twice.difference_update(follower.state.ranks.boundaries)
            mirrored.add(follower.node.id)
    return mirrored
