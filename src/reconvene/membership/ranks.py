"""From an ordered list of nodes to each one's address, slots and ranks."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from reconvene.constants import LOOPBACK
from reconvene.membership.messages import Join
from reconvene.membership.model import Assignment, Node, StoreAddress
from reconvene.membership.state import Entry, JobState, Roster

MAX_COMMANDS = 4096
NO_STORE = StoreAddress(0, served=True)


def founding_order(node: Node) -> tuple[int, list[str | int], str, int]:
    """Returns the key by which nodes get their first ranks. As in torchrun, node9 comes before node10."""
    parts = re.split("([0-9]{1,18})", node.host)
    name = [int(part) if index % 2 else part for index, part in enumerate(parts)]
    return (node.rank or node.order, name, node.host, node.pid)


def enrol(members: Sequence[Join], coordinator: str, before: Roster) -> Roster:
    """For members in the order of their ranks.

    A connection within the coordinator's host shows nothing about the network. Nodes there take
    the address at which the other hosts reached it.
    """
    remote = [join.route if join.route and not join.route.within_one_host else None for join in members]
    reached_at = Counter(route.far for route in remote if route).most_common(1)
    earlier = next((entry.address for entry in before.entries if entry.node.id == coordinator), LOOPBACK)
    our_host = reached_at[0][0] if reached_at else earlier
    entries = [
        Entry(join.node, route.near if route else our_host, node_rank)
        for node_rank, (join, route) in enumerate(zip(members, remote, strict=True))
    ]
    # Ids are random, so the loss of a rack does not take all the first heirs.
    entries.sort(key=lambda entry: (entry.node.id != coordinator, entry.node.id))
    commands = dict.fromkeys([*before.commands, *(join.node.command for join in members)])
    return Roster(tuple(entries), tuple(commands)[-MAX_COMMANDS:])


def with_slots(roster: Roster, before: Roster) -> Roster:
    """Survivors keep their slots, and newcomers inherit the lowest vacant ones."""
    held = _slots(before.by_rank())
    slots = {entry.node.id: held[entry.node.id] for entry in roster.entries if entry.node.id in held}
    taken = set(itertools.chain(*slots.values()))
    vacant = (slot for slot in itertools.count() if slot not in taken)
    for node in (entry.node for entry in roster.by_rank() if entry.node.id not in slots):
        slots[node.id] = tuple(itertools.islice(vacant, node.workers))
    return replace(roster, entries=tuple(replace(e, slots=slots[e.node.id]) for e in roster.entries))


def without_slots(roster: Roster) -> Roster:
    return replace(roster, entries=tuple(replace(entry, slots=()) for entry in roster.entries))


def assign(job_state: JobState, roster: Roster) -> dict[str, Assignment]:
    """By node id. In a recovery's pause, what new workers are to assume until they are healed."""
    if not (job_state.store or job_state.recovering) or job_state.winding_down or job_state.outcome:
        return {}
    entries = roster.by_rank()
    slots, shares = _slots(entries), job_state.shares if job_state.store else {}
    parts = [shares.get(entry.node.id, tuple(range(entry.node.workers))) for entry in entries]
    role_sizes: Counter[str] = Counter()
    for entry, local_ranks in zip(entries, parts, strict=True):
        role_sizes[entry.node.role] += len(local_ranks)
    ranks_given: Counter[str] = Counter()
    hosts = {host: rank for rank, host in enumerate(dict.fromkeys(entry.node.host for entry in entries))}
    assignments = {}
    for entry, local_ranks in zip(entries, parts, strict=True):
        node = entry.node
        assignments[node.id] = Assignment(
            run=job_state.run,
            generation=job_state.generation,
            restarts=job_state.restarts,
            max_restarts=job_state.policy.max_restarts,
            node_rank=entry.node_rank,
            node_count=len(entries),
            first_rank=ranks_given.total(),
            world_size=role_sizes.total(),
            first_role_rank=ranks_given[node.role],
            role_size=role_sizes[node.role],
            address=entry.address,
            store_address=entries[0].node.address or entries[0].address,
            store=job_state.store or NO_STORE,
            local_ranks=local_ranks,
            slots=slots[node.id],
            heals=job_state.recovering,
            host_rank=hosts[node.host],
            host_count=len(hosts),
        )
        ranks_given[node.role] += len(local_ranks)
    return assignments


def _slots(by_rank: Sequence[Entry]) -> dict[str, tuple[int, ...]]:
    ranks = itertools.count()
    return {e.node.id: e.slots or tuple(itertools.islice(ranks, e.node.workers)) for e in by_rank}
