"""Reads and loads all of a DeepSpeedEngine's training but its module, with no collective.

ZeRO's flat partitions become blocks of tensors that have their parameters' names and shapes, so that they fit
any world size. The module is a value of its own, as a node keeps it only once unless ZeRO-3 partitions it.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reconvene._compat import UnsupportedRelease, deepspeed
from reconvene._compat.deepspeed import Master
from reconvene._compat.torch import state as torch_state
from reconvene._compat.torch.fsdp1 import FlatRange
from reconvene.recovery import flat_values
from reconvene.recovery.sharding import layouts
from reconvene.recovery.sharding.layouts import Blocks, LayoutError

PROGRESS = "progress"  # The last key of an engine's state. It has all that changes and is no tensor.
_NOT_SETTINGS = ("params", "param_names")


def check(engine: Any) -> None:
    """Raises LayoutError if some of an engine's training would be missing from its state."""
    try:
        setting = deepspeed.unsupported(engine)
    except UnsupportedRelease as error:
        raise LayoutError(str(error)) from None
    inner, scheduler = deepspeed.inner_optimizer(engine), engine.lr_scheduler
    if not setting and inner and not torch_state.has_default_optimizer_state(inner):
        setting = f"the optimizer {type(inner).__name__} with a state_dict of its own"
    if not setting and scheduler is not None and not hasattr(scheduler, "load_state_dict"):
        setting = f"the scheduler {type(scheduler).__name__} without load_state_dict"
    if setting:
        raise LayoutError(f"DeepSpeed uses {setting}, which a State cannot hold; use engine.save_checkpoint")
    if deepspeed.has_offloaded_states(engine):
        raise LayoutError("offload_states() has moved its tensors; call reload_states() first")


def _named_masters(engine: Any) -> list[tuple[Master, list[str]]]:
    """Returns an engine's masters, each with the names of its parameters."""
    check(engine)
    names = {id(parameter): name for name, parameter in engine.module.named_parameters()}
    masters = list(deepspeed.masters(engine))
    if any(id(each) not in names for master in masters for each in master.parameters):
        raise LayoutError("its optimizer has a parameter that is not in its module; make it one of those")
    return [
        (each, [names[id(parameter)] for parameter in each.parameters]) for each in masters if each.parameters
    ]


def _is_in_module(master: Master) -> bool:
    """Tells whether a master is the very memory of its parameters, as it can be in float32."""
    first = master.parameters[0]
    if deepspeed.is_partitioned(first):
        return deepspeed.partition(first).data_ptr() == master.tensor.data_ptr()
    return first is master.tensor


def _is_sharded(master: Master, key: str, value: Any) -> bool:
    """Tells whether an item of a master's state has one element for each of its own."""
    is_tensor = bool(master.ranges) and flat_values.is_set_aside(value)
    return is_tensor and key != "step" and value.shape == master.tensor.shape


def _split(master: Master, tensor: Tensor) -> list[Blocks]:
    """Returns this rank's blocks of each parameter, in a tensor that is laid out as their master."""
    flat = tensor.detach()
    return [layouts.split(found, flat[start : start + found.count]) for found, start in master.ranges]


def _entries(engine: Any, tensors: list[Tensor]) -> list[dict[str, Any]]:
    inner = deepspeed.inner_optimizer(engine)
    return [inner.state.get(tensor, {}) for tensor in tensors] if inner else []


def read(engine: Any) -> dict[str, Any]:
    """Returns an engine's state, with views of its tensors."""
    named, tensors = _named_masters(engine), deepspeed.master_tensors(engine)
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    entries = _entries(engine, tensors)
    whole = [
        {key: each for key, each in entry.items() if flat_values.is_set_aside(each)} for entry in entries
    ]
    masters: dict[str, object] = {}
    sharded: dict[str, dict[str, Blocks]] = {}
    places: dict[str, tuple[int, int]] = {}
    for master, names in named:
        number = numbers[id(master.tensor)]
        places |= dict.fromkeys(names, (master.group, number))
        if not _is_in_module(master):
            values = _split(master, master.tensor) if master.ranges else [master.tensor.detach()]
            masters |= zip(names, values, strict=False)
        for key in [key for key, each in whole[number].items() if _is_sharded(master, key, each)]:
            for name, blocks in zip(names, _split(master, whole[number].pop(key)), strict=True):
                sharded.setdefault(name, {})[key] = blocks
    is_zero = deepspeed.is_zero(engine)
    rest = flat_values.leaves([whole, (progress := read_progress(engine))["state"]], Tensor)
    return {
        "is_zero": is_zero,
        # A factored or quantized state describes one partition. This keeps the shares from being merged.
        "only_for": _position(engine) if is_zero and any(each.numel() > 1 for _, each in rest) else None,
        "places": places,
        "masters": masters,
        "sharded_state": sharded,
        "whole_state": whole,
        PROGRESS: progress,
    }


def _position(engine: Any) -> tuple[int, int]:
    return engine.global_rank, engine.world_size


def read_progress(engine: Any) -> dict[str, Any]:
    """Returns the last item of an engine's state."""
    inner, scaler = deepspeed.inner_optimizer(engine), deepspeed.grad_scaler(engine)
    groups, state = (inner.param_groups, inner.state) if inner else ([], {})
    return {
        "counters": {name: getattr(engine, name) for name in deepspeed.COUNTERS},
        "accumulation_period": deepspeed.accumulation_period(engine),
        "param_groups": [
            {k: each for k, each in group.items() if k not in _NOT_SETTINGS} for group in groups
        ],
        "state": [
            {key: each for key, each in entry.items() if not flat_values.is_set_aside(each)}
            for entry in _entries(engine, deepspeed.master_tensors(engine))
        ],
        "global_state": {key: each for key, each in state.items() if isinstance(key, str)},
        "loss_scale": deepspeed.loss_scale(engine),
        "grad_scaler": scaler.state_dict() if scaler else {},
        "lr_scheduler": None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict(),
    }


def fingerprint(engine: Any) -> tuple[list[Any], list[Any]]:
    """Returns what is equal, and what are the same objects, for as long as only `read_progress` changes."""
    tensors = deepspeed.master_tensors(engine)
    entries = _entries(engine, tensors)
    tensors += [each for entry in entries for each in entry.values() if flat_values.is_set_aside(each)]
    addresses = list(map(Tensor.data_ptr, tensors))
    return [list(map(list, entries)), addresses, deepspeed.has_offloaded_states(engine)], tensors


def ranges(engine: Any, saved: Any) -> Iterator[tuple[Any, FlatRange]]:
    """Yields each sharded tensor in a saved state, with the range that this rank has of it."""
    for master, names in _fitting_masters(engine, saved):
        for name, (found, _) in zip(names, master.ranges, strict=False):
            if name in saved["masters"]:
                yield saved["masters"][name], found
            yield from ((each, found) for each in saved["sharded_state"].get(name, {}).values())


def _fitting_masters(engine: Any, saved: Any) -> list[tuple[Master, list[str]]]:
    """Returns `_named_masters`. Raises LayoutError if a saved state is that of other ones."""
    named = _named_masters(engine)
    if not (isinstance(saved, dict) and PROGRESS in saved):
        raise LayoutError("it was not saved from a DeepSpeedEngine")
    if saved["is_zero"] != deepspeed.is_zero(engine):
        raise LayoutError("it has ZeRO stage 0 on one side only: here, or where it was saved")
    if saved["only_for"] not in (None, _position(engine)):
        raise LayoutError(f"its optimizer's state fits only the world size {saved['only_for'][1]}")
    groups = {(name, master.group) for master, names in named for name in names}
    if different := groups ^ {(name, group) for name, (group, _) in saved["places"].items()}:
        name, group = min(different)
        raise LayoutError(f"it trains {name} in group {group} on one side only: here, or where it was saved")
    if any(not _is_in_module(master) and names[0] not in saved["masters"] for master, names in named):
        raise LayoutError("it was saved without master weights, under another precision or stage")
    return named


def load(engine: Any, saved: Any) -> None:
    """Copies a result of `read` into an engine, whose optimizer need not have made a step."""
    named = _fitting_masters(engine, saved)
    progress = copy.deepcopy(saved[PROGRESS])  # Its tensors, if it has any, are the commit's own memory.
    if inner := deepspeed.inner_optimizer(engine):
        for group, settings in zip(inner.param_groups, progress["param_groups"], strict=True):
            kept = {key: group[key] for key in _NOT_SETTINGS if key in group}
            own = {k: _copied(v, group.get(k), "cpu") for k, v in settings.items() if isinstance(v, Tensor)}
            group.clear()
            group.update(settings | own | kept)
        for key in [key for key in inner.state if isinstance(key, str)]:
            del inner.state[key]
        inner.state.update(progress["global_state"])
        for master, names in named:
            _load_master(master, names, saved)
            live, group = inner.state.pop(master.tensor, {}), inner.param_groups[master.group]
            if entry := _entry(master, names, saved, live, group):
                inner.state[master.tensor] = entry
    _load_progress(engine, progress)
    deepspeed.drop_gradients(engine)
    deepspeed.refresh_views(engine)


def _load_master(master: Master, names: list[str], saved: Any) -> None:
    if _is_in_module(master):
        return
    if master.ranges:
        _join(master, master.tensor, [saved["masters"][name] for name in names])
    elif (source := saved["masters"][names[0]]).shape == master.tensor.shape:
        master.tensor.copy_(source)
    else:
        raise LayoutError(f"the master weights of {names[0]} were saved with the shape {tuple(source.shape)}")


def _join(master: Master, target: Tensor, sources: list[Blocks]) -> None:
    for blocks, source in zip(_split(master, target), sources, strict=True):
        layouts.copy_blocks(blocks, source)


def _entry(master: Master, names: list[str], saved: Any, live: Any, group: Any) -> dict[str, Any]:
    """Returns the optimizer's saved state for one master, in the tensors of its `live` state if they fit."""
    # ZeRO-3 cuts a group anew for each world size, and steps all of its pieces equally often.
    _, number = saved["places"][names[0]]
    entry: dict[str, Any] = copy.deepcopy(saved[PROGRESS]["state"][number])
    counts_on_cpu = not (group.get("fused") or group.get("capturable"))
    for key, tensor in saved["whole_state"][number].items():
        device = "cpu" if key == "step" and counts_on_cpu else master.tensor.device
        entry[key] = _copied(tensor, live.get(key), device)
    for key in saved["sharded_state"].get(names[0], ()):
        sources = [saved["sharded_state"][name][key] for name in names]
        dtype = next((block.tensor.dtype for blocks in sources for block in blocks), master.tensor.dtype)
        is_reusable = _is_sharded(master, key, live.get(key)) and live[key].dtype == dtype
        entry[key] = live[key] if is_reusable else torch.zeros_like(master.tensor, dtype=dtype)
        _join(master, entry[key], sources)
    return entry


def _copied(saved: Tensor, live: object, device: torch.device | str) -> Tensor:
    if isinstance(live, Tensor) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
        return live.copy_(saved)
    return saved.to(device, copy=True)


def _load_progress(engine: Any, progress: dict[str, Any]) -> None:
    counters = progress["counters"]
    # Without a step in between the gathered copies are still right, so one rank may roll back alone.
    if counters["global_steps"] != engine.global_steps:
        deepspeed.release_parameters(engine)
    for name in deepspeed.COUNTERS:
        setattr(engine, name, counters[name])
    if period := progress["accumulation_period"]:
        engine.micro_steps = engine.micro_steps // period * engine.gradient_accumulation_steps()
    deepspeed.set_loss_scale(engine, progress["loss_scale"])
    if (scaler := deepspeed.grad_scaler(engine)) and progress["grad_scaler"]:
        scaler.load_state_dict(progress["grad_scaler"])
        torch_state.reset_scaler(scaler)
    if engine.lr_scheduler is not None and progress["lr_scheduler"] is not None:
        engine.lr_scheduler.load_state_dict(progress["lr_scheduler"])
