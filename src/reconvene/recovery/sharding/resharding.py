"""Merges the ranks' shares of a value into a description of the whole, from which any share can be cut."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from reconvene.recovery import flat_values
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue, Path, TensorNumber
from reconvene.recovery.sharding.layouts import Blocks


class Piece(NamedTuple):
    """A block of a whole tensor, which one of the merged values has as its tensor of this number."""

    source: int
    number: int
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class WholeTensor(NamedTuple):
    """A tensor as it would be unsharded. Where several values have the same piece, each of them is listed."""

    path: tuple[object, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str
    is_buffer: bool
    pieces: list[Piece]


class WholeValue(NamedTuple):
    """A value as it would be unsharded. The numbers in its treespec are those of these tensors."""

    treespec: bytes
    tensors: list[WholeTensor]


def merge(values: Sequence[FlatValue]) -> WholeValue:
    """Returns the union of all ranks' shares of one value. It needs their `specs`, and not their tensors.

    Raises:
        RecoveryError: The shares differ in something other than their keys and their tensors' elements,
            a DTensor is missing from one of them, or a part of a tensor is in none of them.
    """
    first = values[0].treespec
    tree, placements = flat_values.unflatten_with_placements(first, TensorNumber)
    if all(value.treespec == first for value in values) and not any(flat_values.leaves(tree, Blocks)):
        treespec = first
        groups = [
            [(source, number) for source in range(len(values))] for number in range(len(values[0].specs))
        ]
    else:
        union = _Union()
        shares = [flat_values.unflatten_with_placements(value.treespec, TensorNumber) for value in values]
        tree = union.of_values([share for share, _ in shares])
        treespec, found = flat_values.set_aside(tree, [TensorNumber])
        groups = [list(union.groups[each.number]) for each in found]
        placements = {}
        for number, (each, ((source, old), *_)) in enumerate(zip(found, groups, strict=True)):
            each.number = number
            if old in shares[source][1]:
                placements[number] = shares[source][1][old]
        # Only ZeRO and flat parameters leave a rank without a share. With DTensors, it has other modules.
        if placements and any(len(value.specs) != len(groups) for value in values):
            raise _difference(())
        treespec = flat_values.with_placements(treespec, placements)
    paths = {each.number: path for path, each in flat_values.leaves(tree[1], TensorNumber)}
    tensors = [
        _whole(values, group, paths.get(number, (f"#{number}",))) for number, group in enumerate(groups)
    ]
    return WholeValue(treespec, tensors)


def _whole(values: Sequence[FlatValue], group: list[tuple[int, int]], path: Path) -> WholeTensor:
    """Returns the whole of these tensors, each of which is given by its value's index and its number."""
    whole = None
    for source, number in group:
        value = values[source]
        size, dtype, device = value.specs[number]
        shape, offsets = value.shards.get(number, (size, (0,) * len(size)))
        kind = torch.device(device).type
        whole = whole or WholeTensor(path, tuple(shape), dtype, kind, number in value.buffers, [])
        if (tuple(shape), dtype) == (whole.shape, whole.dtype):
            whole.pieces.append(Piece(source, number, tuple(offsets), tuple(size)))
        elif not whole.is_buffer:  # A rank may have resized a cache.
            raise _difference(path)
    assert whole
    blocks = {(piece.offsets, piece.shape) for piece in whole.pieces}
    if sum(math.prod(shape) for _, shape in blocks) < math.prod(whole.shape):
        raise _incomplete(path)
    return whole


class _Union:
    """Merges unflattened values, and notes which of their tensors are pieces of the same one."""

    def __init__(self) -> None:
        self.groups: list[dict[tuple[int, int], None]] = []
        self._known: dict[tuple[int, int], TensorNumber] = {}

    def of_values(self, values: list[Any]) -> tuple[str, Any, list[Any]]:
        """Returns the union of whole values. Its flags are the first one's, as a rank may be evaluating."""
        kinds, contents, modes = zip(*values, strict=True)
        flags, buffers = zip(*map(flat_values.split_modes, modes), strict=True)
        content, all_buffers = self.of(dict(enumerate(contents)), ()), self.of(dict(enumerate(buffers)), ())
        return kinds[0], content, [*flags[0], all_buffers] if all_buffers else flags[0]

    def of(self, shares: dict[int, Any], path: Path) -> Any:
        """Returns the union of what the values, by their indices, have at one path."""
        first = next(iter(shares.values()))
        if all(isinstance(share, TensorNumber | Blocks) for share in shares.values()):
            blocks = {source: each if isinstance(each, Blocks) else [each] for source, each in shares.items()}
            return self._tensor([(source, each.number) for source in blocks for each in blocks[source]], path)
        if any(type(share) is not type(first) for share in shares.values()):
            raise _difference(path)
        if isinstance(first, dict):
            return self._dict(shares, path)
        if type(first) in (list, tuple) and all(len(share) == len(first) for share in shares.values()):
            rows = zip(*shares.values(), strict=True)
            items = (self.of(dict(zip(shares, row, strict=True)), (*path, at)) for at, row in enumerate(rows))
            return type(first)(items)
        return self._other(shares, path)

    def _dict(self, shares: dict[int, Any], path: Path) -> Any:
        keys = list(dict.fromkeys(key for share in shares.values() for key in share))
        items = {
            key: self.of({source: each[key] for source, each in shares.items() if key in each}, (*path, key))
            for key in keys
        }
        union = next(iter(shares.values())).copy()
        for key, item in items.items():
            union[key] = item
        if hasattr(union, "__dict__"):  # A module's state_dict has its modules' versions there.
            vars(union).update(self._dict({source: vars(each) for source, each in shares.items()}, path))
        return union

    def _other(self, shares: dict[int, Any], path: Path) -> Any:
        """Merges objects that cannot be taken apart, and so must be equal but for their tensors."""
        first = next(iter(shares.values()))
        if isinstance(first, int | float | str | set | None) and all(
            each == first for each in shares.values()
        ):
            return first
        flat = {source: flat_values.set_aside(share, [TensorNumber]) for source, share in shares.items()}
        if len(treespecs := {treespec for treespec, _ in flat.values()}) > 1:
            raise _difference(path)
        return flat_values.unflatten(
            treespecs.pop(),
            lambda index: self._tensor([(source, flat[source][1][index].number) for source in flat], path),
        )

    def _tensor(self, members: list[tuple[int, int]], path: Path) -> TensorNumber:
        if not members:
            raise _incomplete(path)
        if not (tensor := self._known.get(members[0])):  # A tied weight comes twice.
            tensor = self._known[members[0]] = TensorNumber(len(self.groups))
            self.groups.append({})
        self.groups[tensor.number].update(dict.fromkeys(members))
        return tensor


def _difference(path: Path) -> RecoveryError:
    return RecoveryError(
        f"the ranks' shares of a sharded value differ in {_words(path)}, so they cannot be merged; keep what "
        "differs by rank in a value of its own"
    )


def _incomplete(path: Path) -> RecoveryError:
    return RecoveryError(f"the ranks' shards of {_words(path)} do not make up the whole tensor")


def _words(path: Path) -> str:
    return ".".join(map(str, path)) or "the value"


def replicas(whole: WholeTensor) -> list[list[Piece]]:
    """Returns a tensor's pieces, with those that cover the same range together."""
    by_range: dict[object, list[Piece]] = {}
    for piece in whole.pieces:
        by_range.setdefault((tuple(piece.offsets), tuple(piece.shape)), []).append(piece)
    return list(by_range.values())


def overlap(
    piece_offsets: Sequence[int], piece_shape: Sequence[int], offsets: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Returns the slices in a piece and in a target that hold the same elements, or None if none do."""
    in_piece, in_target = [], []
    for piece_offset, piece_size, offset, size in zip(
        piece_offsets, piece_shape, offsets, shape, strict=True
    ):
        start, stop = max(piece_offset, offset), min(piece_offset + piece_size, offset + size)
        if start >= stop:
            return None
        in_piece.append(slice(start - piece_offset, stop - piece_offset))
        in_target.append(slice(start - offset, stop - offset))
    return tuple(in_piece), tuple(in_target)
