"""Tells cheaply whether a Mersenne Twister has been used, as asking for its state is slow.

Python's and numpy's keep their state inside the object, so its bytes change when the state does.
"""

import ctypes
import functools
import random
from typing import Any

_HEADER = object.__basicsize__  # It holds the count of references.
_PYTHON_GENERATOR: Any = getattr(random.getstate, "__self__", None)


def python_mark() -> object:
    """Returns something that is unequal to its earlier self if the global generator of `random` has moved."""
    generator = _PYTHON_GENERATOR
    return (_bytes_of(generator), generator.gauss_next) if _python_shows_use() else object()


def numpy_mark(module: Any) -> object:
    """Returns the same for the global generator of `numpy.random`, which is the module that is given."""
    generator = getattr(module.get_state, "__self__", None)
    bits = getattr(generator, "_bit_generator", None)
    if type(bits) is module.MT19937 and _numpy_shows_use(module):
        return _bytes_of(generator), _bytes_of(bits)
    return object()


def _bytes_of(value: object) -> bytes:
    return ctypes.string_at(id(value) + _HEADER, type(value).__basicsize__ - _HEADER)


@functools.cache
def _python_shows_use() -> bool:
    trial = random.Random(0)
    words = trial.getstate()[1]
    return type(_PYTHON_GENERATOR) is random.Random and all(
        bytes(ctypes.c_uint32(word)) in _bytes_of(trial) for word in words[-3:]
    )


@functools.cache
def _numpy_shows_use(module: Any) -> bool:
    trial = module.RandomState(bits := module.MT19937(0))
    trial.standard_normal()
    _, key, position, _, gauss = trial.get_state()
    has_key = key.tobytes() + bytes(ctypes.c_int(position)) in _bytes_of(bits)
    return has_key and bytes(ctypes.c_double(gauss)) in _bytes_of(trial)
