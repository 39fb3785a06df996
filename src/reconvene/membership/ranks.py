"""From an ordered list of nodes to each one's ranks and address."""

from collections import Counter
from collections.abc import Iterator, Sequence
from ipaddress import ip_address

from reconvene.membership.messages import Join
from reconvene.membership.model import Assignment, Node, Route, Store

LOOPBACK = "127.0.0.1"


def founding_order(node: Node) -> tuple[int, str, int]:
    return (node.rank or 0, node.host, node.pid)


def stays_on_one_host(route: Route) -> bool:
    return route.near == route.far or ip_address(route.near.partition("%")[0]).is_loopback


def addresses(members: Sequence[Join]) -> list[str]:
    """The address at which the other members reach each member.

    A connection within the coordinator's host shows nothing about the network. Nodes there take
    the address at which the other hosts reached it.
    """
    remote = [m.route if m.route and not stays_on_one_host(m.route) else None for m in members]
    reached_at = Counter(route.far for route in remote if route).most_common(1)
    coordinator_host = reached_at[0][0] if reached_at else LOOPBACK
    return [route.near if route else coordinator_host for route in remote]


def assign(
    members: Sequence[Join], store: Store, *, generation: int, restarts: int, max_restarts: int
) -> Iterator[Assignment]:
    role_sizes: Counter[str] = Counter()
    for member in members:
        role_sizes[member.node.role] += member.node.workers
    world_size = role_sizes.total()
    reachable_at = addresses(members)
    ranks_given: Counter[str] = Counter()
    for node_rank, member in enumerate(members):
        node = member.node
        yield Assignment(
            generation=generation,
            restarts=restarts,
            max_restarts=max_restarts,
            node_rank=node_rank,
            node_count=len(members),
            first_rank=ranks_given.total(),
            world_size=world_size,
            first_role_rank=ranks_given[node.role],
            role_size=role_sizes[node.role],
            address=reachable_at[node_rank],
            store_address=members[0].node.address or reachable_at[0],
            store=store,
        )
        ranks_given[node.role] += node.workers
