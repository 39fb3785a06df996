"""Moves batches to a device, one step before they are needed."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from reconvene.recovery.data.steps import Batches


def prefetched(batches: Batches, device: torch.device) -> Batches:
    """Yields each batch on the device, once the copy of the next one has begun."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    device = device if stream is None else stream.device  # "cuda" alone means the current one.
    ahead = None
    for batch, step in batches:
        ready, ahead = ahead, (_Transfer(batch, device, stream), step)
        if ready:
            yield ready[0].result(), ready[1]
    if ahead:
        yield ahead[0].result(), ahead[1]


def pinned(batch: Any) -> Any:
    """Returns a batch with its tensors in pinned memory."""
    return _map(lambda leaf: leaf.pin_memory() if _can_pin(leaf) else leaf, batch)


def parts(batch: Any) -> Iterator[Any]:
    """Yields a batch and all that is nested in it, down to tensors, arrays and plain values."""
    yield batch
    if isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from parts(item)
    elif _is_record(batch):
        for field in dataclasses.fields(batch):
            yield from parts(getattr(batch, field.name))


class _Transfer:
    """A batch on its way to a device. On a GPU its tensors travel on a side stream."""

    def __init__(self, batch: Any, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        self._device = device
        self._stream = stream
        self._tensors: list[torch.Tensor] = []
        self._batch = _map(self._copy, batch)
        self._copied = None if stream is None else stream.record_event()

    def result(self) -> Any:
        """Returns the batch, for use on the current stream."""
        if self._copied is not None:
            current = torch.cuda.current_stream(self._device)
            current.wait_event(self._copied)
            for tensor in self._tensors:
                tensor.record_stream(current)  # Or its memory could go to a later batch while it is in use.
        return self._batch

    def _copy(self, leaf: Any) -> Any:
        if self._stream is None or not _can_pin(leaf):
            return leaf.to(self._device)
        with torch.cuda.stream(self._stream):
            self._tensors.append(leaf.pin_memory().to(self._device, non_blocking=True))
        return self._tensors[-1]


def _can_pin(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _map(function: Callable[[Any], Any], batch: Any) -> Any:
    """Applies a function to each tensor of a batch, and to each object of another kind with a method `to`."""
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, item in batch.items():
            mapped[key] = _map(function, item)
        return mapped
    if hasattr(batch, "to"):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: _map(function, item) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        items = [_map(function, item) for item in batch]
        kind: Any = type(batch)
        return kind(*items) if hasattr(batch, "_fields") else kind(items)
    if _is_record(batch):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, _map(function, getattr(batch, field.name)))
    return batch
