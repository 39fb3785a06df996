"""A value taken apart: its tensors, and a small pickle of all the rest."""

import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reconvene.recovery.members import Member
from reconvene.recovery.process_sets import ProcessSet, same_host

_PLAIN = frozenset([Tensor, torch.nn.Parameter])
# What a state may hold of ours. Checkpoints have these ids and no module's name, so the code is free to move.
_OURS = {"ProcessSet": ProcessSet, "same host": same_host, "Member": Member}
_IDS = {id(value): name for name, value in _OURS.items()}

Form = tuple[torch.Size, torch.dtype, torch.device]
_form = operator.attrgetter("shape", "dtype", "device")


class FlatValue(NamedTuple):
    skeleton: bytes
    tensors: list[Tensor]
    forms: Sequence[Form] = ()
    """In a copy: what the tensors were like."""


def forms_of(tensors: Sequence[Tensor]) -> list[Form]:
    """Returns each tensor's form. Equal ones are shared, as thousands of tuples set the collector off."""
    known: dict[Form, Form] = {}
    return [known.setdefault(form, form) for form in map(_form, tensors)]


def may_be_sharded() -> bool:
    """Tells whether this process can have a sharded tensor at all."""
    return "torch.distributed.tensor" in sys.modules


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class _Pickler(pickle.Pickler):
    """Sets tensors aside, and refers to them and to our own names by persistent ids."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        sharded = sys.modules.get("torch.distributed.tensor")
        self._kinds = _PLAIN | {sharded.DTensor} if sharded else _PLAIN
        self._numbers: dict[int, int] = {}
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | str | None:
        if type(value) not in self._kinds:
            return _IDS.get(id(value))
        if value.layout is not torch.strided or value.is_quantized:
            return None
        number = self._numbers.setdefault(id(value), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(value)
        return number


class Unpickler(pickle.Unpickler):
    """Loads a skeleton. `tensor` is asked once for each of its tensors, by number."""

    def __init__(self, skeleton: bytes, tensor: Callable[[int], object]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensor = functools.cache(tensor)

    def persistent_load(self, name: int | str) -> object:
        if isinstance(name, int):
            return self._tensor(name)
        return self._tensor if name == "tensor" else _OURS[name]


def take_apart(value: object) -> FlatValue:
    """The tensors are still the value's own."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return FlatValue(file.getvalue(), pickler.tensors)


def put_together(skeleton: bytes, tensor: Callable[[int], object]) -> Any:
    return Unpickler(skeleton, tensor).load()


def copy_of(record: FlatValue, earlier: FlatValue | None, device: str | None = None) -> FlatValue:
    """Into the buffers of an earlier copy, as far as they still fit."""
    sources = record.tensors
    if not sources:
        return record
    forms = forms_of(sources)
    with torch.inference_mode(False), torch.no_grad():
        if _PLAIN.issuperset(map(type, sources)):
            copies = (
                earlier.tensors if earlier and earlier.forms == forms else _buffers(forms, earlier, device)
            )
            torch._foreach_copy_(copies, sources)
        else:
            copies = [
                source.detach().to(device or source.device, copy=True).resolve_conj().contiguous()
                for source in sources
            ]
    return FlatValue(record.skeleton, copies, forms)


def _buffers(forms: Sequence[Form], earlier: FlatValue | None, device: str | None) -> list[Tensor]:
    """Returns a tensor of each form: the earlier copy's where that fits, and else a new one."""
    old = dict(enumerate(zip(earlier.forms, earlier.tensors, strict=False))) if earlier else {}
    return [
        old[index][1]
        if index in old and old[index][0] == form
        else torch.empty(form[0], dtype=form[1], device=device or form[2])
        for index, form in enumerate(forms)
    ]
