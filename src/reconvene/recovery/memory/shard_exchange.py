"""Divides the shards of a commit in memory among other ranks than those that made it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from reconvene import log
from reconvene.recovery import exchange, flat_values, replication
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.memory.files import Record, aligned, size_of, view
from reconvene.recovery.memory.inbox import Inbox
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.pipeline import Pipeline
from reconvene.recovery.replication import WrongSize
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


class Replica(NamedTuple):
    """A tensor in a source, whose range of the whole is in other sources too."""

    source: int
    key: Key
    number: int
    place: tuple[int, int]  # The number of the whole tensor, and that of the range among its ranges.


def reshard(
    runtime: Runtime,
    state: PartitionedState,
    inbox: Inbox,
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
    wholes = _merge(keys, sources)
    if replicas := _replicas(wholes):  # All ranks know whether there are any.
        ours = [each for each in replicas if sources[each.source].reader == dist.get_rank()]
        checksums = [
            (each, replication.checksum([stored[each.source, each.key][each.number]])) for each in ours
        ]
        for key in _unequal(runtime.gather(checksums)):
            del wholes[key]
    if unmerged := [key for key in keys if key not in wholes]:
        raise _cannot_divide(unmerged, earlier_size)
    values, remote = {}, []
    for key in keys if part in state.parts else ():
        values[key], places = state.parts[part].select(key[1], wholes[key])
        values[key] = _in_inbox(values[key], inbox)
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
    """Returns the sharded values that `reshard` would refuse, as they are now. All ranks call it.

    Only rank 0 gets all outlines, whose length grows with both the ranks and the tensors.
    """
    group = group or dist.group.WORLD
    assert group
    sharings = state.sharings()
    ours = {key: value for key, value in state.flatten().items() if sharings[key] is Sharing.SHARDED}
    outlines = {key: flat_values.outline(value) for key, value in ours.items()}
    answers = exchange.collect((tuple(state.parts), outlines), group)
    found, has_replicas, replicas = exchange.scatter(_examine(answers) if answers else None, group)
    if has_replicas:
        checksums = [(each, replication.checksum([ours[each.key].tensors[each.number]])) for each in replicas]
        collected = exchange.collect(checksums, group)
        found |= exchange.scatter([_unequal(collected)] * group.size() if collected else None, group)
    return set(found)


def _examine(
    answers: Sequence[tuple[tuple[str, ...], Mapping[Key, FlatValue]]],
) -> list[tuple[set[Key], bool, list[Replica]]]:
    """Returns for each rank the values that do not merge, whether any has replicas, and the rank's own."""
    unmerged, replicas = set[Key](), [list[Replica]() for _ in answers]
    all_keys = sorted({key for _, theirs in answers for key in theirs})
    for part, grouped in itertools.groupby(all_keys, key=lambda key: key[0]):
        keys = list(grouped)
        members = [rank for rank, (parts, _) in enumerate(answers) if part in parts]
        wholes = _merge(keys, [ShardSource(rank, None, answers[rank][1]) for rank in members])
        unmerged |= keys - wholes.keys()
        for each in _replicas(wholes):
            replicas[members[each.source]].append(each)
    has_replicas = any(replicas)
    return [(unmerged, has_replicas, its) for its in replicas]


_Stored = Mapping[tuple[int, Key], Mapping[int, Tensor]]


def _merge(keys: Sequence[Key], sources: Sequence[ShardSource]) -> dict[Key, WholeValue]:
    """Returns those of these values whose shares make up one whole."""
    wholes = {}
    for key in keys:
        if all(key in source.outlines for source in sources):
            with log.suppress(RecoveryError):
                wholes[key] = resharding.merge([source.outlines[key] for source in sources])
    return wholes


def _in_inbox(value: FlatValue, inbox: Inbox) -> FlatValue:
    """Returns a value whose tensors are yet to be filled, with those in the inbox."""
    *offsets, size = itertools.accumulate((aligned(size_of(spec)) for spec in value.specs), initial=0)
    room = inbox.take(size)
    data = room.touch(room.data)
    return value._replace(tensors=[view(data, *each) for each in zip(offsets, value.specs, strict=True)])


def _read(stored: _Stored, request: PieceRequest) -> Tensor:
    return stored[request.source, request.key][request.number][request.slices]


def _nearest_pieces(whole: WholeTensor, sources: Sequence[ShardSource], own: int | None) -> Iterator[Piece]:
    for pieces in resharding.replicas(whole):
        turn = dist.get_rank() % len(pieces)  # So that the replicas share the sending.
        yield min(
            [*pieces[turn:], *pieces[:turn]],
            key=lambda piece: (piece.source != own, sources[piece.source].record is None),
        )


def _replicas(wholes: Mapping[Key, WholeValue]) -> list[Replica]:
    return [
        Replica(piece.source, key, piece.number, (number, place))
        for key, whole in wholes.items()
        for number, tensor in enumerate(whole.tensors)
        for place, pieces in enumerate(resharding.replicas(tensor))
        for piece in pieces
        if len(pieces) > 1 and not tensor.is_buffer
    ]


def _unequal(checksums: Iterable[Iterable[tuple[Replica, int]]]) -> set[Key]:
    """Returns the values in which two ranks have different numbers for one range, as pipeline stages do."""
    seen: dict[tuple[Key, tuple[int, int]], set[int]] = {}
    for replica, checksum in itertools.chain.from_iterable(checksums):
        seen.setdefault((replica.key, replica.place), set()).add(checksum)
    return {key for (key, _), found in seen.items() if len(found) > 1}


def _exchange(
    runtime: Runtime,
    sources: Sequence[ShardSource],
    stored: _Stored,
    remote: Sequence[tuple[PieceRequest, Tensor]],
) -> None:
    """Fills the targets whose pieces are on other nodes, and sends what other ranks ask of this one."""
    sends: dict[int, list[Tensor]] = {}
    for rank, requests in enumerate(runtime.gather([request for request, _ in remote])):
        for request in requests:
            if sources[request.source].reader == dist.get_rank():
                sends.setdefault(rank, []).append(_read(stored, request))
    receives: dict[int, list[Tensor]] = {}
    for request, target in remote:
        receives.setdefault(sources[request.source].reader, []).append(target)
    with Pipeline(runtime.control, runtime.check) as messages:
        messages.trade(sends, receives)


def _cannot_divide(keys: Sequence[Key], earlier_size: int) -> Exception:
    reason = replication.size_reason(dict.fromkeys(keys, Sharing.SHARDED), keys)
    if earlier_size == dist.get_world_size():  # Waiting for that size would not help.
        return RecoveryError(f"the slots have other ranks than before, but {reason}")
    return WrongSize(earlier_size, reason)
