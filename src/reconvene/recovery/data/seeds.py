"""Seeds the global generators of torch, Python and NumPy for a dataset's code, and puts them back."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


def mix(*numbers: object) -> int:
    """Hashes numbers into one seed. A sum would give seed 1 the epochs of seed 0."""
    return int.from_bytes(_digest(numbers)[:7], "big")


def seed_globals(*numbers: object) -> None:
    """Seeds the global generators on the CPU, each differently, as all three use one algorithm."""
    digest = _digest(numbers)
    torch.default_generator.manual_seed(int.from_bytes(digest[:7]))
    random.seed(int.from_bytes(digest[8:16]))
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(int.from_bytes(digest[16:20]))


class GlobalStates(NamedTuple):
    """The states of the global generators on the CPU, in the form that is fastest to switch between.

    A commit has them as `random_states` gives them, in the form that is fastest to pickle.
    """

    of_torch: torch.Tensor
    of_python: tuple[Any, ...]
    of_numpy: Any

    @classmethod
    def read(cls) -> "GlobalStates":
        """Returns the states as they are now."""
        numpy = sys.modules.get("numpy")
        of_numpy = numpy and numpy.random.get_state()
        if isinstance(of_numpy, tuple):  # NumPy sets its key from a list far faster than from an array.
            of_numpy = (of_numpy[0], of_numpy[1].tolist(), *of_numpy[2:])
        return cls(torch.get_rng_state(), random.getstate(), of_numpy)

    def restore(self) -> None:
        """Sets the generators to these states."""
        torch.set_rng_state(self.of_torch)
        random.setstate(self.of_python)
        if self.of_numpy:
            sys.modules["numpy"].random.set_state(self.of_numpy)


def next_draws() -> tuple[float, ...]:
    """Draws from each global generator. That tells two states apart for less than reading them costs."""
    numpy = sys.modules.get("numpy")
    of_torch = torch.rand((), dtype=torch.float64, device="cpu").item()
    return of_torch, random.random(), numpy.random.random() if numpy else 0.0


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Puts the global generators back afterwards, so that the script draws as if nothing had been read."""
    states = GlobalStates.read()
    try:
        yield
    finally:
        states.restore()


def _digest(numbers: tuple[object, ...]) -> bytes:
    return hashlib.sha256(repr(numbers).encode()).digest()
