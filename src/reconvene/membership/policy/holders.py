"""Which nodes hold the training's state, and which of them the job can do without.

A node holds its own ranks' records of the stable commit, and mirrors those of some other nodes. It says so
only once they have arrived, and goes on saying so through generations that end before they have healed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from reconvene.membership.followers import Follower

Records = Mapping[str, Collection[int]]  # By node, the ranks whose records it has.


def state_generation(follower: Follower) -> int:
    """Returns the generation of a node's state, or 0. One that was left out still holds its last."""
    summary = follower.state.summary
    return follower.state.generation if summary.holds_state or summary.holds_commits else 0


def records_by_node(followers: Iterable[Follower]) -> Records:
    """Returns what these nodes hold of the latest stable commit, in the order of their ranks."""
    states = {
        each.node.id: each.state
        for each in sorted(followers, key=lambda each: each.state.ranks.first_rank)
        if each.state.summary.holds_commits
    }
    latest = max((state.summary.held_records.as_of for state in states.values()), default=(0, 0))
    helds = (state.summary.held_records for state in states.values())
    # The first mirror may have arrived with no word of it, so with nothing older to keep, go by that.
    has_older = any(held.ranks for held in helds if held.as_of == latest)
    records: dict[str, Collection[int]] = {}
    for number, (node, state) in enumerate(states.items(), 1):
        held = state.summary.held_records
        if held.as_of == latest:
            records[node] = held.ranks if has_older else held.ranks_to_come
        elif held.ranks_to_come and held.as_of == (latest[0], latest[1] - 1):
            records[node] = held.ranks_to_come  # No node says that a mirror has arrived before all have.
        elif state.generation >= latest[0] and state.ranks.local_ranks:
            records[node] = (-number,)  # It has not said what it has of that commit, so it may be needed.
    return records


def ranks_held(records: Records, nodes: Iterable[str]) -> set[int]:
    """Returns whose records these nodes have between them."""
    return set().union(*(records.get(node, ()) for node in nodes))


def needed(followers: Iterable[Follower], members: Collection[str]) -> set[str]:
    """Returns few nodes that have all the records which any of these has, and members rather than others."""
    records = records_by_node(followers)
    return records.keys() - _dispensable(records, members)


def sole_holders(staying: Mapping[str, Follower], draining: Collection[str]) -> set[str]:
    """Returns the draining nodes that have some of a per-rank state, which would be lost without them."""
    if not any(each.state.summary.held_records.is_per_rank for each in staying.values()):
        return set()
    records = records_by_node(staying.values())
    safe = ranks_held(records, staying.keys() - draining)
    return {node for node in draining if not safe.issuperset(records.get(node, ()))}


def by_importance(by_rank: Collection[Follower], members: Collection[str]) -> list[Follower]:
    """Returns these nodes so that a cut from the end loses the least.

    Nodes with the only copy of a record give way last. Of the others, newcomers do so first, then the oldest
    state, then the highest ranks.
    """
    kept = needed(by_rank, members)
    return sorted(
        by_rank,
        key=lambda each: (each.node.id not in kept, each.node.id not in members, -state_generation(each)),
    )


def _dispensable(held: Records, members: Collection[str]) -> set[str]:
    """Returns nodes that can go together with no record lost.

    Nodes that mirror each other form chains and rings. To find as many as possible, it walks along each from
    a node that has to stay, or else from the highest rank, and so takes every other one.
    """
    copies: dict[int, list[str]] = defaultdict(list)
    for node, owners in held.items():
        for owner in owners:
            copies[owner].append(node)

    def is_needed(node: str) -> bool:
        return any(len(copies[owner]) == 1 for owner in held[node])

    def let_go(node: str) -> None:
        if node not in dispensable and not is_needed(node):
            dispensable.add(node)
            for owner in held[node]:
                copies[owner].remove(node)

    dispensable: set[str] = set()
    for node in held:
        if node not in members:
            let_go(node)
    stack, seen = sorted(held, key=is_needed), set()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            let_go(node)
            stack += (neighbour for owner in held[node] for neighbour in copies[owner])
    return dispensable
