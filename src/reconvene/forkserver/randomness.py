"""Gives each fork its own random state where a cold start would, and only there."""

import contextlib
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

from reconvene.forkserver.gc_scan import Census
from reconvene.forkserver.patches import observe

# What a new torch.Generator starts from.
TORCH_CONSTANT_SEED = 67280421310721
_DAY = 86400


class Randomness:
    """While entered, it learns which seeds come from entropy."""

    def __init__(self) -> None:
        self._entropy: set[object] = set()
        self._chosen: dict[int, bool] = {}
        self._reseeds: list[Callable[[], object]] = []
        self._patches = contextlib.ExitStack()

    def __enter__(self) -> "Randomness":
        shared = vars(random)["_inst"]
        for patch in (
            observe(os, "urandom", after=self._drawn),
            observe(random, "_urandom", after=self._drawn),
            observe(random.Random, "seed", before=self._seeded),
            observe(random, "seed", before=lambda *args, **kwargs: self._seeded(shared, *args, **kwargs)),
        ):
            self._patches.enter_context(patch)
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()

    def take_stock(self, census: Census) -> None:
        """Find the generators once, so that a fork need not search."""
        numpy_base = getattr(sys.modules.get("numpy.random.bit_generator"), "BitGenerator", ())
        for generator in census.instances(lambda kind: issubclass(kind, (random.Random, numpy_base))):
            if isinstance(generator, random.Random):
                self._stock_python(generator)
            elif self._is_entropy(_numpy_seed(generator)):
                self._reseeds.append(generator.__init__)
        if "torch" in sys.modules:
            self._stock_torch(sys.modules["torch"].Generator)

    def reseed(self) -> None:
        for reseed in self._reseeds:
            reseed()
        if process := sys.modules.get("multiprocessing.process"):
            process.current_process().authkey = os.urandom(32)

    def _stock_python(self, generator: random.Random) -> None:
        if not self._chosen.get(id(generator)):
            self._reseeds.append(generator.seed)
        elif not isinstance(generator, random.SystemRandom):
            # Python reseeds the shared generator in every fork, also one that was seeded on purpose.
            state = generator.getstate()
            self._reseeds.append(lambda: generator.setstate(state))

    def _stock_torch(self, kind: Any) -> None:
        """The collector does not track these, so they are looked for in modules' globals."""
        namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        found = {id(value): value for names in namespaces for value in names.values() if type(value) is kind}
        for generator in found.values():
            # torch draws 64 bits of entropy where we cannot see it. People choose smaller seeds.
            seed = generator.initial_seed()
            if (seed >= 2**32 and seed != TORCH_CONSTANT_SEED) or self._is_entropy(seed):
                self._reseeds.append(generator.seed)

    def _drawn(self, data: bytes) -> None:
        self._entropy.add(data)
        if len(data) >= 4:
            self._entropy.update((int.from_bytes(data, "big"), int.from_bytes(data, "little")))

    def _seeded(self, generator: random.Random, a: object = None, *_: object, **__: object) -> None:
        self._chosen[id(generator)] = not self._is_entropy(a)

    def _is_entropy(self, seed: object) -> bool:
        if not isinstance(seed, int):
            return (
                seed is None or isinstance(seed, float) or (isinstance(seed, bytes) and seed in self._entropy)
            )
        is_clock = 0 < seed < 2**64 and any(
            abs(seed / unit - time.time()) < _DAY for unit in (1, 1e3, 1e6, 1e9)
        )
        return is_clock or seed == os.getpid() or seed in self._entropy


def _numpy_seed(generator: Any) -> object:
    if sequence := getattr(generator, "_seed_seq", None):
        return getattr(sequence, "entropy", 0)
    # `numpy.random.seed(n)` keeps no sequence, but leaves n in the first word of the state.
    return int(generator.state["state"]["key"][0]) if type(generator).__name__ == "MT19937" else 0
