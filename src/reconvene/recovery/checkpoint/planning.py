"""Finds out which values are equal on all ranks, and decides which rank writes what. It is pure."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from reconvene import log
from reconvene.recovery import flat_values, replication
from reconvene.recovery.checkpoint import layout
from reconvene.recovery.checkpoint.layout import Outline, StoredValue
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue, TensorNumber
from reconvene.recovery.sharding import resharding
from reconvene.recovery.sharding.layouts import Sizes
from reconvene.recovery.sharding.resharding import Piece, WholeTensor, WholeValue
from reconvene.recovery.sharing import Key, Sharing


class RankValues(NamedTuple):
    """A copy of one rank's values at one commit, on the CPU."""

    rank: int
    parts: tuple[str, ...]
    values: Mapping[Key, FlatValue]
    sharings: Mapping[Key, Sharing]
    digests: Mapping[Key, int]  # Those that are known already.
    uncopied: Collection[Key]  # These values are taken to be replicas, and have only their buffers.
    differing: Collection[Key]  # The values that were known to differ by rank.
    first_digests: Mapping[Key, int]


class ValueSummary(NamedTuple):
    """What the plan needs to know of one rank's value."""

    sharing: Sharing
    digest: int
    is_copied: bool
    checksums: Mapping[int, int]  # Those of its buffers, or if it is sharded of all tensors, by number.
    outline: FlatValue | None  # Only a sharded value has one. It has no tensors.


class RankSummary(NamedTuple):
    """What the plan needs to know of one rank."""

    rank: int
    parts: tuple[str, ...]
    values: dict[Key, ValueSummary]
    differing: Collection[Key]
    first_digests: Mapping[Key, int]


@dataclass
class WriteTask:
    """The values and shards that one rank is to write into a checkpoint."""

    keyed: list[Key] = field(default_factory=list)  # Unsharded values that go under their paths.
    pieces: list[tuple[Key, int, str, Sizes]] = field(default_factory=list)
    """Tensors of sharded values, by number, each with the key of its whole and its offsets there."""
    own: list[Key] = field(default_factory=list)  # Values that go into this rank's range.
    buffers: dict[Key, dict[int, int]] = field(default_factory=dict)
    """Buffers that go there too. Each has its number here, under its number in the stored value."""


class Plan:
    """The tasks of all ranks for one checkpoint, and its outlines as far as they are known yet."""

    def __init__(self, summaries: Sequence[RankSummary], world_size: int) -> None:
        self.tasks = {summary.rank: WriteTask() for summary in summaries}
        self.outlines: dict[str, Outline] = {}
        self.shapes: dict[str, Sizes] = {}  # Those of the tensors that are written in pieces, by key.
        self.unequal: set[Key] = set()  # The unsharded values that differ by rank.
        self.is_possible = True  # It is False if what differs has not been copied on every rank.
        self._loads: Counter[int] = Counter()
        for part in sorted({part for summary in summaries for part in summary.parts}):
            members = sorted((each for each in summaries if part in each.parts), key=lambda each: each.rank)
            ranks = {member.rank: (0, 0) for member in members}
            self.outlines[part] = outline = Outline({}, world_size=world_size, ranks=ranks)
            self._add_part(part, members)
            self.is_possible &= len(summaries) == world_size or not outline.per_rank
            if len(members) == 1 and len(summaries) == world_size:
                digests = members[0].first_digests.items()
                outline.first_digests = {name: each for (its_part, name), each in digests if its_part == part}

    def _add_part(self, part: str, members: Sequence[RankSummary]) -> None:
        outline = self.outlines[part]
        writer = max(members, key=lambda member: all(each.is_copied for each in member.values.values()))
        for key in dict.fromkeys(key for member in members for key in member.values if key[0] == part):
            held = {member.rank: member.values[key] for member in members if key in member.values}
            sharings = {each.sharing for each in held.values()}
            if Sharing.SHARDED in sharings:
                is_equal = len(held) == len(members) and len(sharings) == 1 and self._add_sharded(key, held)
            else:
                is_equal = len(held) == len(members) and len({each.digest for each in held.values()}) == 1
                is_equal &= not (len(members) == 1 and key in writer.differing and Sharing.RANDOM in sharings)
                if is_equal:
                    self._add_common(key, held, writer.rank)
                else:
                    self.unequal.add(key)
            if not is_equal:
                outline.differing.append(key[1])
                self.is_possible &= all(each.is_copied for each in held.values())
                # Other tools find the first rank's model where they find any model.
                has_keys = writer is members[0] and not sharings & {Sharing.SHARDED, Sharing.RANDOM}
                for rank in held:
                    task = self.tasks[rank]
                    (task.keyed if has_keys and rank == writer.rank else task.own).append(key)
            if Sharing.PER_RANK in sharings or (not is_equal and sharings != {Sharing.RANDOM}):
                outline.per_rank.append(key[1])

    def _add_common(self, key: Key, held: Mapping[int, ValueSummary], writer: int) -> None:
        self.tasks[writer].keyed.append(key)
        self.is_possible &= held[writer].is_copied
        stored = held[writer].checksums
        for rank, value in held.items():
            if own := {
                number: number for number, each in value.checksums.items() if each != stored.get(number)
            }:
                self.tasks[rank].buffers[key] = own

    def _add_sharded(self, key: Key, held: Mapping[int, ValueSummary]) -> bool:
        """Plans a value as whole tensors. Returns False if the shares make no whole, as in a pipeline."""
        ranks, values = list(held), list(held.values())
        if (whole := _merge([each.outline for each in values if each.outline])) is None:
            return False

        def checksum(piece: Piece) -> int:
            return values[piece.source].checksums[piece.number]

        replicas = [_replicas(tensor) for tensor in whole.tensors]
        for tensor, groups in zip(whole.tensors, replicas, strict=True):
            is_covered = sum(math.prod(pieces[0].shape) for pieces in groups) == math.prod(tensor.shape)
            is_unequal = any(len(set(map(checksum, pieces))) > 1 for pieces in groups if len(pieces) > 1)
            if not is_covered or (is_unequal and not tensor.is_buffer):
                return False
        keys = layout.keys_of(*key, (tensor.path for tensor in whole.tensors))
        for number, (tensor, groups) in enumerate(zip(whole.tensors, replicas, strict=True)):
            self.shapes[keys[number]] = tensor.shape
            for pieces in groups:
                # Small ones stay together, as a rank that resumes reads a large block of each file it opens.
                chosen, size = pieces[0], math.prod(pieces[0].shape) * tensor.dtype.itemsize
                if size >= layout.SMALL and not tensor.is_buffer:
                    chosen = min(pieces, key=lambda piece: self._loads[ranks[piece.source]])
                self._loads[ranks[chosen.source]] += size
                self.tasks[ranks[chosen.source]].pieces.append(
                    (key, chosen.number, keys[number], chosen.offsets)
                )
                for piece in pieces:
                    if checksum(piece) != checksum(chosen):
                        self.tasks[ranks[piece.source]].buffers.setdefault(key, {})[number] = piece.number
        devices = [tensor.device for tensor in whole.tensors]
        self.outlines[key[0]].values[key[1]] = StoredValue(whole.treespec, keys, devices, is_sharded=True)
        return True


def summarize(own: RankValues) -> RankSummary:
    """Returns the digests and outlines by which a rank's values are compared with the other ranks'."""
    values = {}
    for key, value in own.values.items():
        sharing = own.sharings[key]
        is_sharded = sharing is Sharing.SHARDED
        numbers = range(len(value.tensors)) if is_sharded else value.buffers
        values[key] = ValueSummary(
            sharing,
            0 if is_sharded else own.digests[key] if key in own.digests else replication.digest(value),
            key not in own.uncopied,
            {number: replication.checksum([value.tensors[number]]) for number in numbers},
            flat_values.outline(value) if is_sharded else None,
        )
    return RankSummary(own.rank, own.parts, values, own.differing, own.first_digests)


def _merge(outlines: Sequence[FlatValue]) -> WholeValue | None:
    try:
        flat_values.unflatten(outlines[0].treespec, TensorNumber)
    except Exception as error:  # A saver lacks the script. Shares that fit one size are better than none.
        log.swallowed(error)
        return None
    with log.suppress(RecoveryError):
        return resharding.merge(outlines)
    return None


def _replicas(tensor: WholeTensor) -> list[list[Piece]]:
    """Returns the pieces that have elements, with those of one range together, or else the first."""
    filled = [pieces for pieces in resharding.replicas(tensor) if 0 not in pieces[0].shape]
    return filled or [tensor.pieces[:1]]
