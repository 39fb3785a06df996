"""Divides the shards of a commit in memory among other ranks than those that made it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene import log
from reconvene.recovery import exchange, flat_values, replication, transfer
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.exchange import TAG
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.memory.files import Record
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.replication import WrongSize, bytes_of
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.sharding import resharding
from reconvene.recovery.sharding.resharding import Piece, WholeTensor, WholeValue
from reconvene.recovery.sharing import Key, Sharing


class ShardSource(NamedTuple):
    """Describes the shards that one rank had before the change, and says who can read them now."""

    reader: int  # The rank that sends from it.
    record: Record | None  # It is None unless this node has it.
    outlines: Mapping[Key, FlatValue]


class PieceRequest(NamedTuple):
    """A range of one tensor in a source."""

    source: int
    key: Key
    number: int
    slices: tuple[slice, ...]


def reshard(
    runtime: Runtime,
    state: PartitionedState,
    part: str,
    sources: Sequence[ShardSource],
    own_source: int | None,
    earlier_size: int,
) -> dict[Key, FlatValue]:
    """Returns this rank's new shards of a part, with the buffers of `own_source`. All ranks call it.

    Raises WrongSize if tensors that ought to be replicas are not.
    """
    keys = sorted({key for source in sources for key in source.outlines if key[0] == part})
    if not keys:
        return {}
    stored = {
        (index, key): source.record.tensors(key)
        for index, source in enumerate(sources)
        for key in source.outlines
        if source.record
    }
    wholes = _merge(runtime.control, keys, sources, stored)
    if unmerged := [key for key in keys if key not in wholes]:
        raise _cannot_divide(unmerged, earlier_size)
    values, remote = {}, []
    for key in keys if part in state.parts else ():
        values[key], places = state.parts[part].select(key[1], wholes[key])
        for target, (number, offsets) in zip(values[key].tensors, places, strict=True):
            for piece in _nearest_pieces(wholes[key].tensors[number], sources, own_source):
                if slices := resharding.overlap(piece.offsets, piece.shape, offsets, target.shape):
                    request = PieceRequest(piece.source, key, piece.number, slices[0])
                    if sources[piece.source].record:
                        target[slices[1]].copy_(_read(stored, request))
                    else:
                        remote.append((request, target[slices[1]]))
    _exchange(runtime, sources, stored, remote)
    return values


def undividable(state: PartitionedState, group: dist.ProcessGroup | None) -> set[Key]:
    """Returns the sharded values that `reshard` would refuse, as they are now. All ranks call it."""
    sharings = state.sharings()
    ours = {key: value for key, value in state.flatten().items() if sharings[key] is Sharing.SHARDED}
    outlines = {key: flat_values.outline(value) for key, value in ours.items()}
    answers, found = exchange.gather((tuple(state.parts), outlines), group), set[Key]()
    all_keys = sorted({key for _, theirs in answers for key in theirs})
    for part, grouped in itertools.groupby(all_keys, key=lambda key: key[0]):
        keys = list(grouped)
        members = [rank for rank, (parts, _) in enumerate(answers) if part in parts]
        sources = [ShardSource(rank, None, answers[rank][1]) for rank in members]
        stored = {
            (index, key): dict(enumerate(value.tensors))
            for index, source in enumerate(sources)
            if source.reader == dist.get_rank()
            for key, value in ours.items()
        }
        found |= keys - _merge(group, keys, sources, stored).keys()
    return found


_Stored = Mapping[tuple[int, Key], Mapping[int, Tensor]]


def _merge(
    group: dist.ProcessGroup | None, keys: Sequence[Key], sources: Sequence[ShardSource], stored: _Stored
) -> dict[Key, WholeValue]:
    """Returns those of these values whose shares make up one whole."""
    wholes = {}
    for key in keys:
        if all(key in source.outlines for source in sources):
            with log.suppress(RecoveryError):
                wholes[key] = resharding.merge([source.outlines[key] for source in sources])
    unequal = _unequal_replicas(group, wholes, sources, stored)
    return {key: whole for key, whole in wholes.items() if key not in unequal}


def _read(stored: _Stored, request: PieceRequest) -> Tensor:
    return stored[request.source, request.key][request.number][request.slices]


def _nearest_pieces(whole: WholeTensor, sources: Sequence[ShardSource], own: int | None) -> Iterator[Piece]:
    for pieces in resharding.replicas(whole):
        turn = dist.get_rank() % len(pieces)  # So that the replicas share the sending.
        yield min(
            [*pieces[turn:], *pieces[:turn]],
            key=lambda piece: (piece.source != own, sources[piece.source].record is None),
        )


def _unequal_replicas(
    group: dist.ProcessGroup | None,
    wholes: Mapping[Key, WholeValue],
    sources: Sequence[ShardSource],
    stored: _Stored,
) -> set[Key]:
    """Returns the values in which two ranks have different numbers for one range, as pipeline stages do."""
    ours = [
        ((key, number, place), replication.checksum([stored[piece.source, key][piece.number]]))
        for key, whole in wholes.items()
        for number, tensor in enumerate(whole.tensors)
        for place, pieces in enumerate(resharding.replicas(tensor))
        for piece in pieces
        if len(pieces) > 1 and not tensor.is_buffer and sources[piece.source].reader == dist.get_rank()
    ]
    seen: dict[tuple[Key, int, int], set[int]] = {}
    for theirs in exchange.gather(ours, group):
        for place, checksum in theirs:
            seen.setdefault(place, set()).add(checksum)
    return {key for (key, _, _), checksums in seen.items() if len(checksums) > 1}


def _exchange(
    runtime: Runtime,
    sources: Sequence[ShardSource],
    stored: _Stored,
    remote: Sequence[tuple[PieceRequest, Tensor]],
) -> None:
    """Fills the targets whose pieces are on other nodes, and sends what other ranks ask of this one."""
    remote = [(request, target) for request, target in remote if target.numel()]
    asked = runtime.gather([request for request, _ in remote])
    buffers = [
        target if target.is_contiguous() else torch.empty(target.shape, dtype=target.dtype, device="cpu")
        for _, target in remote
    ]
    # All are posted before any rank waits, so that none can wait for another in a circle.
    receipts = [
        dist.irecv(bytes_of(buffer), sources[request.source].reader, runtime.control, TAG)
        for (request, _), buffer in zip(remote, buffers, strict=True)
    ]
    transfer.wait_for_all(
        dist.isend(bytes_of(_read(stored, request)), rank, runtime.control, TAG)
        for rank, requests in enumerate(asked)
        for request in requests
        if sources[request.source].reader == dist.get_rank()
    )
    transfer.wait_for_all(receipts)
    for (_, target), buffer in zip(remote, buffers, strict=True):
        if buffer is not target:
            target.copy_(buffer)


def _cannot_divide(keys: Sequence[Key], earlier_size: int) -> Exception:
    reason = replication.size_reason(dict.fromkeys(keys, Sharing.SHARDED), keys)
    if earlier_size == dist.get_world_size():  # Waiting for that size would not help.
        return RecoveryError(f"the slots have other ranks than before, but {reason}")
    return WrongSize(earlier_size, reason)
