"""A value taken apart: its tensors, and a small pickle of all the rest."""

import copyreg
import io
import operator
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PLAIN = frozenset([Tensor, torch.nn.Parameter])

Form = tuple[torch.Size, torch.dtype, torch.device]
_form = operator.attrgetter("shape", "dtype", "device")


class Record(NamedTuple):
    skeleton: bytes
    tensors: list[Tensor]
    forms: Sequence[Form] = ()
    """In a copy: what the tensors were like."""


def forms_of(tensors: Sequence[Tensor]) -> list[Form]:
    return list(map(_form, tensors))


def tensor_at(index: int) -> Tensor:
    """Stands for a tensor in a skeleton. Checkpoints hold this name."""
    raise pickle.UnpicklingError(f"tensor {index} is not in the pickle; use reconvene to load it")


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def take_apart(value: object) -> Record:
    """The tensors are still the value's own."""
    tensors: list[Tensor] = []

    def set_aside(tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided or tensor.is_quantized:
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        tensors.append(tensor)
        return tensor_at, (len(tensors) - 1,)

    sharded = sys.modules.get("torch.distributed.tensor")
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    kinds = (*_PLAIN, sharded.DTensor) if sharded else _PLAIN
    pickler.dispatch_table = {**copyreg.dispatch_table, **dict.fromkeys(kinds, set_aside)}
    pickler.dump(value)
    return Record(file.getvalue(), tensors)


def put_together(skeleton: bytes, tensor: Callable[[int], object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return (
                tensor
                if (module, name) == (__name__, tensor_at.__name__)
                else super().find_class(module, name)
            )

    return Unpickler(io.BytesIO(skeleton)).load()


def copy_of(record: Record, earlier: Record | None, device: str | None = None) -> Record:
    """Into the buffers of an earlier copy, as far as they still fit."""
    sources = record.tensors
    if not sources:
        return record
    forms = forms_of(sources)
    with torch.inference_mode(False), torch.no_grad():
        if earlier and earlier.forms == forms and _PLAIN.issuperset(map(type, sources)):
            torch._foreach_copy_(earlier.tensors, sources)
            return Record(record.skeleton, earlier.tensors, forms)
        buffers = dict(enumerate(zip(earlier.forms, earlier.tensors, strict=False))) if earlier else {}
        copies = [
            buffers[index][1].copy_(source)
            if index in buffers and buffers[index][0] == form and type(source) in _PLAIN
            else source.detach().to(device or source.device, copy=True).resolve_conj().contiguous()
            for index, (source, form) in enumerate(zip(sources, forms, strict=True))
        ]
    return Record(record.skeleton, copies, forms)
