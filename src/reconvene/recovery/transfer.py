"""Sends flat values to the ranks that need them, on the CPU.

A signed outline goes to every rank. The tensors go to every node once: each of its workers receives a share
into its inbox, where the others read it. A rank gets the values only once all of their bytes are on its
node, so a death in between leaves its state as it was.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene.recovery import exchange, flat_values, pipeline, routes
from reconvene.recovery.exchange import Group
from reconvene.recovery.flat_values import FlatValue, TensorSpec
from reconvene.recovery.memory.files import aligned, size_of, view
from reconvene.recovery.memory.inbox import PRIVATE, Address, Inbox, Room
from reconvene.recovery.pipeline import PendingChunk, Pipeline
from reconvene.recovery.routes import Nodes, Routes

K = TypeVar("K")

# With fewer bytes than this, it is quicker for each worker to receive all of them.
WORTH_SHARING = 256 * 1024


def broadcast(
    values: dict[K, FlatValue],
    donors: Sequence[int],
    needy: Sequence[int],
    group: Group,
    inbox: Inbox | None = None,
    *,
    are_equal: bool = False,
) -> dict[K, FlatValue]:
    """Gives the donors' values to the needy ranks. Returns what this rank has received, or else its `values`.

    Args:
        values: Only a donor's count. Their `specs` tell the receivers on which devices they were.
        donors: The ranks that have the values.
        needy: The ranks that do not.
        group: A Gloo group of all ranks.
        inbox: All ranks have one, or none has. Without it, each rank counts as a node.
        are_equal: Whether all donors have the same tensors. A node then takes a part from each of their
            nodes, and otherwise everything from one donor.
    """
    if not needy:
        return values

    def node_of(rank: int) -> Hashable:
        return inbox.nodes[rank] if inbox else rank

    rank = dist.get_rank()
    sources, joiners = routes.by_node(donors, node_of), routes.by_node(needy, node_of)
    teams: list[tuple[Nodes, Nodes]] = [(sources, joiners)]
    if not are_equal:
        teams = [([[donor]], its) for donor, its in routes.assign_donors(sources, joiners, node_of).items()]
    for its_sources, its_joiners in teams:
        if any(rank in node for node in its_sources):
            _give(values, its_sources, its_joiners, group, inbox)
        elif any(rank in node for node in its_joiners):
            return _take(its_sources, its_joiners, group, inbox)
    return values


def send(values: dict[K, FlatValue], target: int, group: Group, inbox: Inbox | None = None) -> None:
    """Sends values to a rank that calls `receive`."""
    broadcast(values, [dist.get_rank()], [target], group, inbox)


def receive(source: int, group: Group, inbox: Inbox | None = None) -> dict[Any, FlatValue]:
    """Returns the values that a rank sends."""
    return broadcast({}, [source], [dist.get_rank()], group, inbox)


class _Shipment:
    """Some tensors as segments and chunks, with their routes. Every rank derives the same from the sizes."""

    def __init__(self, sizes: Sequence[int], donors: Nodes, joiners: Nodes) -> None:
        self.is_large = sum(sizes) >= WORTH_SHARING
        self.joiners = joiners if self.is_large else [[rank] for node in joiners for rank in node]
        self.segments = pipeline.segments_of(sizes)
        ranges = [segment.chunks() for segment in self.segments]
        self.chunks = [(number, chunk) for number, chunks in enumerate(ranges) for chunk in chunks]
        self.routes = Routes(donors, self.joiners, [[c.stop - c.start for c in chunks] for chunks in ranges])

    def lay_out(self, node: Sequence[int]) -> tuple[list[tuple[int, int]], dict[int, int]]:
        """Returns who keeps each segment on a node and at which offset, and the size of each one's share."""
        places, sizes = [], dict.fromkeys(node, 0)
        for number, segment in enumerate(self.segments):
            keeper = self.routes.keeper(node, number)
            places.append((keeper, sizes[keeper]))
            sizes[keeper] += aligned(segment.size)
        return places, sizes


def _give(
    values: dict[K, FlatValue], donors: Nodes, joiners: Nodes, group: Group, inbox: Inbox | None
) -> None:
    rank = dist.get_rank()
    if rank == donors[0][0]:
        outlines = {key: flat_values.outline(value) for key, value in values.items()}
        specs = {key: flat_values.specs_of(value.tensors) for key, value in values.items()}
        _pass_on((outlines, specs), rank, joiners, group)
    tensors = [tensor for value in values.values() for tensor in value.tensors]
    shipment = _Shipment([tensor.nbytes for tensor in tensors], donors, joiners)
    packed = functools.lru_cache(1)(lambda number: pipeline.pack(shipment.segments[number], tensors))
    with Pipeline(group, inbox.check if inbox else None) as messages:
        for hop in shipment.routes.hops(rank):
            number, chunk = shipment.chunks[hop.chunk]
            messages.send(packed(number)[chunk], hop.target)


def _take(donors: Nodes, joiners: Nodes, group: Group, inbox: Inbox | None) -> dict[Any, FlatValue]:
    rank = dist.get_rank()
    outlines, specs_by_key = _pass_on(None, donors[0][0], joiners, group)
    specs: list[TensorSpec] = [spec for its_specs in specs_by_key.values() for spec in its_specs]
    shipment = _Shipment(list(map(size_of, specs)), donors, joiners)
    places, sizes = shipment.lay_out(next(node for node in shipment.joiners if rank in node))
    room = inbox.take(sizes[rank]) if inbox and shipment.is_large else Room.private(sizes[rank])
    receipts: dict[int, PendingChunk] = {}
    with Pipeline(group, inbox.check if inbox else None) as messages:
        for hop in shipment.routes.hops(rank):
            number, chunk = shipment.chunks[hop.chunk]
            data = room.data[places[number][1] :][chunk]
            if hop.target == rank:
                # New pages can cost more than the bytes in them. These are made while earlier chunks arrive.
                receipts[hop.chunk] = messages.receive(room.touch(data), hop.source)
            else:
                messages.wait(receipts[hop.chunk])
                messages.send(data, hop.target)
        messages.flush()
        shares = {rank: room.data} | (_share(room, sizes, messages, inbox) if inbox else {})
    found = {
        number: view(shares[keeper], start + offset, specs[number])
        for segment, (keeper, start) in zip(shipment.segments, places, strict=True)
        for number, offset in segment.offsets.items()
    }
    tensors = (
        found[number] if number in found else torch.empty(shape, dtype=dtype, device="cpu")
        for number, (shape, dtype, _) in enumerate(specs)
    )
    return {
        key: outline._replace(tensors=[next(tensors) for _ in specs_by_key[key]])
        for key, outline in outlines.items()
    }


def _pass_on(message: Any, first: int, joiners: Nodes, group: Group) -> Any:
    """Gives the first rank's message to the joiners' ranks, in rounds that double those that have it."""
    rank = dist.get_rank()
    have, needy = [first], [each for node in joiners for each in node]
    while needy:
        served, needy = needy[: len(have)], needy[len(have) :]
        if rank in served:
            message = exchange.receive(have[served.index(rank)], group)
        elif rank in have[: len(served)]:
            exchange.send(message, served[have.index(rank)], group)
        have += served
    return message


def _share(room: Room, sizes: dict[int, int], messages: Pipeline, inbox: Inbox) -> dict[int, Tensor]:
    """Returns the shares of the node's other workers, once those are whole. Any that is private is sent."""
    answers = {rank: torch.tensor(PRIVATE, device="cpu") for rank in sizes if rank != dist.get_rank()}
    ours = [torch.tensor(room.address, device="cpu")]
    messages.trade(dict.fromkeys(answers, ours), {rank: [answer] for rank, answer in answers.items()})
    addresses = {rank: Address(*answer.tolist()) for rank, answer in answers.items()}
    copies = {rank: Room.private(sizes[rank]).data for rank, theirs in addresses.items() if theirs == PRIVATE}
    messages.trade(
        {rank: [room.data] for rank in addresses if room.address == PRIVATE},
        {rank: [copy] for rank, copy in copies.items()},
    )
    return copies | {
        rank: inbox.read(theirs, sizes[rank]) for rank, theirs in addresses.items() if rank not in copies
    }
