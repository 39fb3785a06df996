"""Sends flat values from rank to rank, on the CPU."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from reconvene.recovery import exchange, flat_values
from reconvene.recovery.exchange import TAG
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.replication import bytes_of

K = TypeVar("K")

MAX_IN_FLIGHT = 64


def broadcast(
    values: dict[K, FlatValue], donors: Sequence[int], needy: Sequence[int], group: dist.ProcessGroup | None
) -> dict[K, FlatValue]:
    """Gives the donors' values to the needy ranks, in rounds that double the ranks that have them.

    Returns what this rank has received, or else its own `values`.
    """
    rank = dist.get_rank()
    while needy:
        served, needy = needy[: len(donors)], needy[len(donors) :]
        if rank in served:
            values = receive(donors[served.index(rank)], group)
        elif rank in donors[: len(served)]:
            send(values, served[donors.index(rank)], group)
        donors = [*donors, *served]
    return values


def send(values: dict[K, FlatValue], target: int, group: dist.ProcessGroup | None) -> None:
    """Sends values to a rank that calls `receive`."""
    outlines = {
        key: (
            flat_values.outline(value),
            [(tensor.shape, tensor.dtype) for tensor in value.tensors],
        )
        for key, value in values.items()
    }
    exchange.send(outlines, target, group)
    tensors = (tensor for value in values.values() for tensor in value.tensors if tensor.numel())
    wait_for_all(dist.isend(bytes_of(tensor).cpu(), target, group, TAG) for tensor in tensors)


def receive(source: int, group: dist.ProcessGroup | None) -> dict[Any, FlatValue]:
    """Returns the values that a rank sends. Their `specs` say on which devices they were."""
    values = {}
    for key, (outline, shapes) in exchange.receive(source, group).items():
        tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in shapes]
        wait_for_all(dist.irecv(bytes_of(each), source, group, TAG) for each in tensors if each.numel())
        values[key] = outline._replace(tensors=tensors)
    return values


def wait_for_all(transfers: Iterable[dist.Work | None]) -> None:
    """Starts transfers as the iterable makes them, with only so many under way, and waits for them."""
    pending: list[dist.Work] = []
    for transfer in filter(None, transfers):
        pending.append(transfer)
        if len(pending) >= MAX_IN_FLIGHT:
            pending.pop(0).wait()
    for transfer in pending:
        transfer.wait()
