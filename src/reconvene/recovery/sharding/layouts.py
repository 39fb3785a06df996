"""Says which blocks of a whole tensor this rank holds, for a DTensor and for a range of a flat parameter."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from reconvene._compat.torch import dtensor
from reconvene._compat.torch.fsdp1 import FlatRange

Sizes = tuple[int, ...]


class LayoutError(Exception):
    """A value is sharded in a way that cannot be committed or restored. Its text can follow "as"."""


class Block(NamedTuple):
    """A tensor that lies at these offsets in a larger one, which has this shape."""

    tensor: Tensor
    shape: Sizes
    offsets: Sizes


class Blocks(list[Any]):
    """Stands in a state for one tensor of which this rank has any number of blocks."""


class MeshLayout(NamedTuple):
    """Where this rank's shard of a DTensor lies."""

    spec: Any
    shape: Sizes
    offsets: Sizes
    local_shape: Sizes

    @classmethod
    def of(cls, tensor: Any) -> Self:
        """Returns a DTensor's layout. Raises LayoutError if its shard is not one block of the whole."""
        dtensor.check(tensor)
        mesh, placements = tensor.device_mesh, tensor.placements
        if (coordinate := mesh.get_coordinate()) is None:
            raise LayoutError("it has a DTensor on a mesh that this rank is not in")
        sizes, offsets = list(tensor.shape), [0] * tensor.ndim
        for index, dimension in _order_of_splits(placements, mesh.shape):
            chunk = -(-sizes[dimension] // mesh.shape[index])
            start = min(sizes[dimension], chunk * coordinate[index])
            sizes[dimension] = min(chunk, sizes[dimension] - start)
            offsets[dimension] += start
        return cls(dtensor.spec_of(tensor), tuple(tensor.shape), tuple(offsets), tuple(sizes))

    @classmethod
    def described(cls, description: str, shape: Sizes, meshes: Sequence[Any]) -> Self:
        """Returns the layout of a new DTensor, on the one of these meshes that fits a `description`."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        names, splits = json.loads(description)
        fitting = {mesh for mesh in meshes if _names(mesh) == names}
        if len(fitting) != 1:
            raise LayoutError(
                "it has a DTensor that this process has not made yet, and no other value shows which mesh "
                "that belongs on; make it before the elastic function"
            )
        mesh, placements = fitting.pop(), []
        for index, (dimension, is_strided) in enumerate(splits):
            if is_strided:
                later = (each for each in range(index + 1, mesh.ndim) if splits[each][0] == dimension)
                placements.append(dtensor.strided_shard(dimension, math.prod(map(mesh.size, later))))
            else:
                placements.append(Replicate() if dimension is None else Shard(dimension))
        whole = torch.empty(shape, device="meta")
        return cls.of(DTensor.from_local(whole, mesh, placements, shape=whole.shape, stride=whole.stride()))

    @property
    def description(self) -> str:
        """Returns the mesh's names and the placements, in words that hold at any world size."""
        placements = self.spec.placements
        splits = [(dtensor.sharded_dimension(each), dtensor.split_factor(each) > 1) for each in placements]
        return json.dumps([_names(self.spec.mesh), splits])

    def block_of(self, tensor: Tensor) -> Block:
        """Returns this rank's shard of the DTensor. Raises LayoutError if that is not as torch splits it."""
        local = dtensor.finished_local_tensor(tensor)
        if type(local) not in (Tensor, torch.nn.Parameter):
            raise LayoutError(f"it has a DTensor whose shard is a {type(local).__name__}, not a plain tensor")
        if local.shape != self.local_shape:
            if local.numel() or math.prod(self.local_shape):
                raise LayoutError(
                    f"it has a DTensor of shape {self.shape} whose shard here has the shape "
                    f"{tuple(local.shape)}, where its placements give {self.local_shape}"
                )
            local = local.new_empty(self.local_shape)
        return Block(local, self.shape, self.offsets)

    def wrap(self, block: Block) -> Tensor:
        """Returns a DTensor around a saved shard. Raises LayoutError if that is not this rank's."""
        check_blocks([block], self.shape, [(self.offsets, self.local_shape)])
        return dtensor.from_local(block.tensor, self.spec)


def _names(mesh: Any) -> list[str]:
    return list(mesh.mesh_dim_names or [""] * mesh.ndim)


def _order_of_splits(placements: Sequence[Any], mesh_shape: Sizes) -> Iterator[tuple[int, int]]:
    """Yields each dimension of a mesh with the tensor's dimension that it splits, first cut first."""
    orders: dict[int, list[int]] = {}
    for index, placement in reversed(list(enumerate(placements))):
        if (dimension := dtensor.sharded_dimension(placement)) is not None:
            order = orders.setdefault(dimension, [])
            parts = [math.prod(mesh_shape[each] for each in order[:end]) for end in range(len(order) + 1)]
            if dtensor.split_factor(placement) not in parts:
                raise LayoutError(f"it has a DTensor placed as {placement!r}, whose shards are interleaved")
            order.insert(parts.index(dtensor.split_factor(placement)), index)
        elif not placement.is_replicate():
            raise LayoutError(f"it has a DTensor placed as {placement!r}; store its full_tensor()")
    return ((index, dimension) for dimension, order in orders.items() for index in order)


def extents(layout: FlatRange) -> list[tuple[Sizes, Sizes]]:
    """Returns the offsets and shapes of the few blocks that make up a range of a parameter's elements."""
    order = sorted(range(len(layout.shape)), key=lambda dimension: -layout.strides[dimension])
    places = [order.index(dimension) for dimension in range(len(order))]
    found = _cover(tuple(layout.shape[each] for each in order), layout.start, layout.start + layout.count)
    return [
        (tuple(offsets[each] for each in places), tuple(shape[each] for each in places))
        for offsets, shape in found
    ]


def _cover(shape: Sizes, start: int, stop: int) -> Iterator[tuple[Sizes, Sizes]]:
    """Yields blocks for a range of a contiguous tensor: a part of a row, whole rows, and a part of a row."""
    if start < stop and not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, skipped = divmod(start, row_size)
        if not skipped and (rows := (stop - start) // row_size):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(row_size, skipped + stop - start)
            for offsets, sizes in _cover(shape[1:], skipped, end):
                yield (row, *offsets), (1, *sizes)
            start += end - skipped


def split(layout: FlatRange, local: Tensor) -> Blocks:
    """Returns views of a rank's range of a parameter, or of a tensor that is sharded like it, as blocks."""
    if local.ndim != 1:
        return Blocks([Block(local, layout.shape, (0,) * local.ndim)])
    blocks, local = Blocks(), local.contiguous()
    for offsets, shape in extents(layout):
        first = sum(offset * stride for offset, stride in zip(offsets, layout.strides, strict=True))
        view = local.as_strided(shape, layout.strides, int(local.storage_offset()) + first - layout.start)
        blocks.append(Block(view, layout.shape, offsets))
    return blocks


def copy_blocks(targets: Blocks, sources: object) -> None:
    """Copies saved blocks into this rank's. Raises LayoutError unless they are the same ones."""
    if not isinstance(sources, Blocks):
        raise LayoutError("it was saved unsharded, and is sharded here")
    shape = targets[0].shape if targets else ()
    check_blocks(sources, shape, [(each.offsets, tuple(each.tensor.shape)) for each in targets])
    for target, source in zip(targets, sources, strict=True):
        target.tensor.copy_(source.tensor)


def check_blocks(blocks: Sequence[Block], shape: Sizes, expected: list[tuple[Sizes, Sizes]]) -> None:
    """Raises LayoutError unless the blocks have these offsets and shapes, in a tensor of this shape."""
    found = [(tuple(each.offsets), tuple(each.tensor.shape)) for each in blocks]
    if found != expected or any(tuple(each.shape) != shape for each in blocks):
        raise LayoutError(
            f"it was sharded in another way: of a tensor of shape {shape}, this rank has the offsets and "
            f"shapes {expected}, and the saved ones are {found}"
        )
