"""The process's global random generators as stateful values, and which other values are generators.

Their states are bytes and not tensors, as a new tensor at each commit would cost more than it saves.
"""

import copy
import ctypes
import importlib
import random
import struct
import sys
from typing import Any

import torch
from torch import Tensor

from reconvene._compat import generators
from reconvene.recovery import gpus


class GlobalGenerator:
    """A generator that belongs to the process, and that a script uses without naming it."""

    def mark(self) -> object:
        """Returns something that is equal to its earlier self only if the state is."""
        return object()


class RankLocal:
    """A stateful value that may differ by rank, as a generator may. A new slot takes a peer's."""

    @property
    def fits_any_size(self) -> bool:
        """Whether another number of ranks can go on from it."""
        return True


class _TorchGenerator(GlobalGenerator):
    """torch's generator for the CPU."""

    def state_dict(self) -> bytes:
        return as_bytes(torch.default_generator.get_state())

    def load_state_dict(self, state: bytes) -> None:
        torch.default_generator.set_state(as_tensor(state))


class _CudaGenerators(GlobalGenerator):
    """The generators of the GPUs that are in use, with this rank's own first."""

    def mark(self) -> object:
        return object() if torch.cuda.is_initialized() else None

    def state_dict(self) -> list[bytes]:
        if not torch.cuda.is_initialized():
            return []
        return [as_bytes(torch.cuda.get_rng_state(device)) for device in self._devices()]

    def load_state_dict(self, states: list[bytes]) -> None:
        if states and torch.cuda.is_available():
            for device, state in zip(self._devices(), states, strict=False):
                torch.cuda.set_rng_state(as_tensor(state), device)

    def _devices(self) -> list[torch.device]:
        used = gpus.in_use()
        return used if len(used) == 1 else list(dict.fromkeys([gpus.own_device("cuda"), *used]))


class _PythonGenerator(GlobalGenerator):
    """The generator behind the functions of `random`."""

    def mark(self) -> object:
        return generators.python_mark()

    def state_dict(self) -> tuple[int, bytes, float | None]:
        version, words, gauss = random.getstate()
        return version, struct.pack(f"<{len(words)}I", *words), gauss

    def load_state_dict(self, state: tuple[int, bytes, float | None]) -> None:
        version, words, gauss = state
        random.setstate((version, struct.unpack(f"<{len(words) // 4}I", words), gauss))


class _NumpyGenerator(GlobalGenerator):
    """The generator behind the functions of `numpy.random`. It has no state until that is loaded."""

    def mark(self) -> object:
        return (module := sys.modules.get("numpy.random")) and generators.numpy_mark(module)

    def state_dict(self) -> dict[str, Any] | None:
        if not (module := sys.modules.get("numpy.random")):
            return None
        state: dict[str, Any] = module.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tobytes()
        return state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state:
            numpy = importlib.import_module("numpy")
            if state["bit_generator"] == "MT19937":
                state["state"]["key"] = numpy.frombuffer(state["state"]["key"], numpy.uint32)
            numpy.random.set_state(state)


def values() -> dict[str, object]:
    """Returns the global generators by name. The names are the same whatever this process has loaded."""
    return {
        "_torch_random": _TorchGenerator(),
        "_cuda_random": _CudaGenerators(),
        "_python_random": _PythonGenerator(),
        "_numpy_random": _NumpyGenerator(),
    }


def read_globals(*, with_cuda: bool = False) -> dict[str, Any]:
    """Returns the states of the global generators as plain values, by default of those on the CPU."""
    generators: dict[str, Any] = values()
    return {name: each.state_dict() for name, each in generators.items() if with_cuda or "cuda" not in name}


def restore_globals(states: dict[str, Any]) -> None:
    """Sets the global generators to the states that `read_globals` has returned."""
    generators: dict[str, Any] = values()
    for name, state in states.items():
        generators[name].load_state_dict(copy.deepcopy(state))


def is_generator(value: object) -> bool:
    """Tells whether a value is a random generator, or a list or a dict of nothing else."""
    if isinstance(value, dict | list | tuple):
        return bool(value) and all(map(is_generator, value.values() if isinstance(value, dict) else value))
    if isinstance(value, GlobalGenerator | torch.Generator | random.Random):
        return True
    numpy = sys.modules.get("numpy.random")
    return bool(numpy and isinstance(value, numpy.Generator | numpy.RandomState | numpy.BitGenerator))


def copy_state(target: Any, source: Any) -> bool:
    """Gives Python's or numpy's generators the states of their copies. Returns False for other values."""
    if type(target) is not type(source) or not (is_generator(target) and is_generator(source)):
        return False
    if isinstance(target, dict):
        return target.keys() == source.keys() and all(copy_state(target[key], source[key]) for key in target)
    if isinstance(target, list | tuple):
        return len(target) == len(source) and all(map(copy_state, target, source))
    if isinstance(target, random.Random):
        target.setstate(source.getstate())
    elif hasattr(target, "set_state"):
        target.set_state(source.get_state(legacy=False))
    elif hasattr(target, "bit_generator"):
        return copy_state(target.bit_generator, source.bit_generator)
    elif _spawned(target) == _spawned(source):
        target.state = source.state
    else:
        return False  # That count cannot be set, and later children depend on it.
    return True


def _spawned(bit_generator: object) -> int:
    return getattr(getattr(bit_generator, "seed_seq", None), "n_children_spawned", 0)


def as_bytes(state: Tensor) -> bytes:
    """Returns the state of one of torch's generators as bytes."""
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def as_tensor(state: bytes) -> Tensor:
    """Returns a generator's state in the form that torch takes, from its bytes."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
