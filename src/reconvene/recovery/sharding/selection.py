"""Matches a saved value's tensors with the live value's layout, to cut this rank's share and to load it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reconvene._compat import deepspeed
from reconvene._compat.torch import dtensor
from reconvene._compat.torch.fsdp1 import FlatRange
from reconvene.recovery import flat_values, stateful
from reconvene.recovery.flat_values import FlatValue, Shard, TensorNumber, TensorSpec
from reconvene.recovery.sharding import engine_modules, engines, flat_parameters, layouts, zero
from reconvene.recovery.sharding.layouts import Block, Blocks, LayoutError, MeshLayout, Sizes
from reconvene.recovery.sharding.resharding import WholeValue

Layout = MeshLayout | FlatRange | None  # None is for a tensor that is whole.


class _Wanted:
    """A block of a whole tensor that this rank needs."""

    def __init__(self, number: int, offsets: Sizes, shape: Sizes) -> None:
        self.number, self.offsets, self.shape = number, offsets, shape


def select(
    value: object, part: Mapping[str, object], whole: WholeValue
) -> tuple[FlatValue, list[tuple[int, Sizes]]]:
    """Returns empty tensors for this rank's share of one of a part's values, and where each of them lies."""
    shapes = {number: tuple(tensor.shape) for number, tensor in enumerate(whole.tensors)}
    found = _layouts(value, part, whole.treespec, shapes)

    def blocks(number: int) -> _Wanted | Blocks:
        if isinstance(layout := found.get(number), FlatRange):
            return Blocks(_Wanted(number, *extent) for extent in layouts.extents(layout))
        if layout:
            return _Wanted(number, layout.offsets, layout.local_shape)
        return _Wanted(number, (0,) * len(shapes[number]), shapes[number])

    treespec, wanted = whole.treespec, list[Any](map(blocks, shapes))
    has_zero = stateful.is_stateful(value) and any(map(zero.is_zero, stateful.objects(value)))
    if has_zero or any(isinstance(each, Blocks) for each in wanted):
        tree, placements = flat_values.unflatten_with_placements(treespec, wanted.__getitem__)
        for item, state in stateful.pairs(value, tree[1]):
            if isinstance(item, Optimizer):
                _drop_other_ranks_state(item, state, part)
        treespec, wanted = flat_values.set_aside(tree, [_Wanted])
        kept = {new: placements[each.number] for new, each in enumerate(wanted) if each.number in placements}
        treespec = flat_values.with_placements(treespec, kept)
    sources = [whole.tensors[each.number] for each in wanted]
    specs: list[TensorSpec] = [
        (torch.Size(each.shape), source.dtype, torch.device(source.device))
        for each, source in zip(wanted, sources, strict=True)
    ]
    flat = FlatValue(
        treespec,
        [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype, _ in specs],
        specs,
        {
            new: Shard(shapes[each.number], each.offsets)
            for new, each in enumerate(wanted)
            if found.get(each.number)
        },
        frozenset(
            new for new, each in enumerate(wanted) if sources[new].is_buffer and not found.get(each.number)
        ),
    )
    return flat, [(each.number, each.offsets) for each in wanted]


def _drop_other_ranks_state(optimizer: Optimizer, state: Any, part: Mapping[str, object]) -> None:
    ranges = flat_parameters.ranges_by_index(optimizer, stateful.modules_in(part))
    others = {index for index, found in ranges.items() if not found.local_shape[0]}
    if zero.is_zero(optimizer):
        others |= set(range(len(zero.parameters(optimizer)))).difference(zero.own_indices(optimizer))
    for index in others:
        state["state"].pop(index, None)


def shard_wrapper(
    value: object, part: Mapping[str, object], flat: FlatValue
) -> Callable[[int, Tensor], object]:
    """Returns a function that turns a saved tensor, by its number, into what the live value loads."""
    shapes = {number: tuple(shard.shape) for number, shard in flat.shards.items()}
    found = _layouts(value, part, flat.treespec, shapes) if shapes else {}

    def wrap(number: int, tensor: Tensor) -> object:
        if number not in shapes:
            return tensor
        block, layout = Block(tensor, *flat.shards[number]), found.get(number)
        if not layout:
            raise LayoutError(
                f"it has a shard of a tensor of shape {block.shape}, which is not sharded in this process; "
                "shard it before the elastic function"
            )
        return layout.wrap(block) if isinstance(layout, MeshLayout) else block

    return wrap


def _layouts(
    value: object, part: Mapping[str, object], treespec: bytes, shapes: Mapping[int, Sizes]
) -> dict[int, Layout]:
    """Returns how this rank holds the saved tensors that have these numbers and whole shapes."""
    (_, content, _), placements = flat_values.unflatten_with_placements(treespec, TensorNumber)
    matches: Iterator[Match]
    if stateful.is_stateful(value):
        matches = (each for pair in stateful.pairs(value, content) for each in _match_object(*pair, part))
    else:
        matches = _match_paths(value, content)
    found: dict[int, Layout] = {}
    for saved, layout, is_guess in matches:
        for number in (each.number for each in (saved if isinstance(saved, Blocks) else [saved])):
            if number not in shapes or (is_guess and not shapes[number] and number not in placements):
                continue  # An optimizer's counters are plain, though a parameter may have their shape.
            if not layout or layout.shape == shapes[number]:
                found[number] = layout
            elif not is_guess:
                raise LayoutError(
                    f"a tensor was saved with the shape {shapes[number]}, which it has not here"
                )
    unmatched = placements.keys() & shapes.keys() - found.keys()
    if unmatched and (meshes := _meshes(part)):
        found |= {each: MeshLayout.described(placements[each], shapes[each], meshes) for each in unmatched}
    return found


Match = tuple[Any, Layout, bool]
"""A saved tensor, the layout of its counterpart, and whether the two may be unrelated."""


def _match_object(item: Any, saved: Any, part: Mapping[str, object]) -> Iterator[Match]:
    if isinstance(item, Optimizer) and isinstance(saved, dict) and "state" in saved:
        ranges = flat_parameters.ranges_by_index(item, stateful.modules_in(part))
        for index, parameter in enumerate(zero.parameters(item)):
            layout = ranges.get(index) or _layout_of(parameter)
            for path, tensor in flat_values.leaves(saved["state"].get(index), TensorNumber | Blocks):
                if path != ("step",):
                    yield tensor, layout, bool(layout)
    elif deepspeed.is_engine(item):
        yield from ((tensor, layout, False) for tensor, layout in engines.ranges(item, saved))
    elif isinstance(item, nn.Module) and isinstance(saved, dict):
        ranges_by_key = flat_parameters.ranges_by_key(item) if flat_parameters.is_wrapped(item) else {}
        if engine := engine_modules.engine_of(item, stateful.engines_in(part)):
            ranges_by_key = engine_modules.ranges_by_key(engine)
        yield from ((saved[key], layout, False) for key, layout in ranges_by_key.items() if key in saved)
        for key, live in stateful.read(item, part).items():
            if isinstance(live, Tensor) and isinstance(saved.get(key), TensorNumber):
                yield saved[key], _layout_of(live), False
            else:
                yield from _match_paths(live, saved.get(key))
    elif dtensor.types() and not isinstance(item, torch.utils.data.DataLoader):
        yield from _match_paths(stateful.read(item, part), saved)


def _match_paths(live: object, saved: object) -> Iterator[Match]:
    """Matches tensors that lie at the same path, or at the same place within an object that lies there."""
    if isinstance(saved, TensorNumber):
        if flat_values.is_sharded(live):
            yield saved, _layout_of(live), True
    elif isinstance(live, dict) and isinstance(saved, dict):
        for key in (key for key in saved if key in live):
            yield from _match_paths(live[key], saved[key])
    elif isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        for pair in zip(live, saved, strict=False):
            yield from _match_paths(*pair)
    elif type(live) is type(saved) and hasattr(live, "__dict__") and dtensor.types():
        tensors = flat_values.set_aside(live, [Tensor, nn.Parameter, *dtensor.types()])[1]
        numbers = flat_values.set_aside(saved, [TensorNumber])[1]
        if len(tensors) == len(numbers):
            yield from _match_paths(tensors, numbers)


def _layout_of(tensor: object) -> MeshLayout | None:
    return MeshLayout.of(tensor) if flat_values.is_sharded(tensor) else None


def _meshes(part: Mapping[str, object]) -> list[Any]:
    """Returns the meshes of the DTensors that are among a part's values and in its modules and optimizers."""
    tensors: list[Any] = []
    for _, each in flat_values.leaves(dict(part), Tensor | nn.Module | Optimizer):
        if isinstance(each, nn.Module):
            tensors += [tensor for _, tensor in flat_values.leaves(stateful.read(each, part), Tensor)]
        else:
            tensors += zero.parameters(each) if isinstance(each, Optimizer) else [each]
    return list(
        {id(each.device_mesh): each.device_mesh for each in filter(flat_values.is_sharded, tensors)}.values()
    )
