"""Tells which of the batches that a wrapper has read are in a value that it hands on."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from reconvene.recovery.data.devices import parts

_PLAIN = (bool, int, float, str, type(None))


def by_identity(value: object, batches: Sequence[object]) -> int | None:
    """Returns the index of the last batch that alone has an object in common with the value."""
    given = {id(part) for part in parts(value) if not isinstance(part, _PLAIN)}
    owners: dict[int, set[int]] = {}
    for index, batch in enumerate(batches):
        for key in given.intersection(map(id, parts(batch))):
            owners.setdefault(key, set()).add(index)
    return max((min(indices) for indices in owners.values() if len(indices) == 1), default=None)


def by_content(value: object, batches: Sequence[object]) -> int | None:
    """Returns the index of the last batch that alone has the numbers of one of the value's tensors."""
    candidates = [_tensors(batch) for batch in batches]
    found = []
    for given in _tensors(value):
        owners = [index for index, own in enumerate(candidates) if any(_is_copy(given, each) for each in own)]
        found += owners if len(owners) == 1 else []
    return max(found, default=None)


def merges(value: object, batches: Sequence[object]) -> bool:
    """Tells whether the value is made of all the batches: by `cat` or `stack`, or as a result like a loss."""
    leaves = [part for part in parts(value) if not isinstance(part, list | tuple | dict)]
    if all(isinstance(leaf, _PLAIN) or getattr(leaf, "ndim", None) == 0 for leaf in leaves):
        return any(getattr(part, "ndim", 0) for batch in batches for part in parts(batch))
    sizes = [[tensor.numel() for tensor in _tensors(batch)] for batch in batches]
    totals = {sum(column) for column in zip(*sizes, strict=False)}.difference(*sizes)
    return any(tensor.numel() in totals for tensor in _tensors(value))


def is_nothing(value: object) -> bool:
    """Tells whether the value is only None, by which some prefetchers say that they have ended."""
    return value is None or (isinstance(value, list | tuple) and all(item is None for item in value))


def _tensors(value: object) -> list[torch.Tensor]:
    """Returns the tensors in a value, and its arrays and lists of numbers as tensors."""
    numpy: Any = sys.modules.get("numpy")
    found = []
    for part in parts(value):
        if isinstance(part, torch.Tensor):
            found += [part] if part.layout == torch.strided and not (part.is_meta or part.is_nested) else []
        elif numpy and isinstance(part, numpy.ndarray) and part.dtype.kind in "biuf":
            found.append(torch.from_numpy(part.astype("float64")))
        elif isinstance(part, list) and part and all(isinstance(item, int | float) for item in part):
            found.append(torch.tensor([float(item) for item in part], dtype=torch.float64, device="cpu"))
    return found


def _is_copy(given: torch.Tensor, original: torch.Tensor) -> bool:
    return given.numel() == original.numel() and torch.equal(given.flatten(), original.to(given).flatten())
