"""From an ordered list of nodes to each one's address and ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence

from reconvene.membership.decree import Decree, Entry, Roster
from reconvene.membership.messages import Join
from reconvene.membership.model import LOOPBACK, Assignment, Node


def founding_order(node: Node) -> tuple[int, str, int]:
    return (node.rank or 0, node.host, node.pid)


def enrol(members: Sequence[Join], coordinator: str, before: Mapping[str, Entry]) -> tuple[Entry, ...]:
    """A roster's entries, for members in the order of their ranks.

    A connection within the coordinator's host shows nothing about the network. Nodes there take
    the address at which the other hosts reached it.
    """
    remote = [join.route if join.route and not join.route.within_one_host else None for join in members]
    reached_at = Counter(route.far for route in remote if route).most_common(1)
    earlier = before[coordinator].address if coordinator in before else LOOPBACK
    our_host = reached_at[0][0] if reached_at else earlier
    entries = [
        Entry(join.node, route.near if route else our_host, node_rank)
        for node_rank, (join, route) in enumerate(zip(members, remote, strict=True))
    ]
    # Ids are random, so the loss of a rack does not take all the first heirs.
    return tuple(sorted(entries, key=lambda entry: (entry.node.id != coordinator, entry.node.id)))


def assign(decree: Decree, roster: Roster) -> dict[str, Assignment]:
    """By node id. Empty unless the decree starts a generation."""
    if decree.store is None or decree.winding_down or decree.outcome:
        return {}
    entries = roster.by_rank()
    role_sizes: Counter[str] = Counter()
    for entry in entries:
        role_sizes[entry.node.role] += entry.node.workers
    ranks_given: Counter[str] = Counter()
    assignments = {}
    for entry in entries:
        node = entry.node
        assignments[node.id] = Assignment(
            generation=decree.generation,
            restarts=decree.restarts,
            max_restarts=decree.terms.max_restarts,
            node_rank=entry.node_rank,
            node_count=len(entries),
            first_rank=ranks_given.total(),
            world_size=role_sizes.total(),
            first_role_rank=ranks_given[node.role],
            role_size=role_sizes[node.role],
            address=entry.address,
            store_address=entries[0].node.address or entries[0].address,
            store=decree.store,
        )
        ranks_given[node.role] += node.workers
    return assignments
