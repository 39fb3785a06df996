"""Gives each fork its own random state where a cold start would, and only there."""

import contextlib
import functools
import gc
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from reconvene._compat import cpython, numpy
from reconvene.forkserver.patches import observe

_DAY = 86400


class RandomGenerators:
    """The generators that the imports have made, and how a fork is to seed each."""

    def __init__(self) -> None:
        self._entropy: set[object] = set()
        self._is_seeded_on_purpose: dict[int, bool] = {}  # By the generator's id.
        self._reseeds: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Learns, until the block ends, which seeds come from entropy."""
        shared = random.seed.__self__  # type: ignore[attr-defined]
        with (
            observe(os, "urandom", after=self._on_entropy),
            observe(random, cpython.URANDOM_IN_RANDOM, after=self._on_entropy),
            observe(random.Random, "seed", before=self._on_seed),
            observe(random, "seed", before=functools.partial(self._on_seed, shared)),
        ):
            yield

    def find_all(self) -> None:
        """Finds the generators once, so that a fork need not search."""
        kinds: Any = (random.Random, getattr(sys.modules.get("numpy.random"), "BitGenerator", ()))
        for generator in [each for each in gc.get_objects() if issubclass(type(each), kinds)]:
            if isinstance(generator, random.Random):
                self._add_pythons(generator)
            elif self._is_entropy(numpy.seed_of(generator)):
                self._reseeds.append(generator.__init__)
        if "torch" in sys.modules:
            self._add_torchs(sys.modules["torch"].Generator)

    def reseed(self) -> None:
        """Gives a new fork the random state that its own imports would have left."""
        for reseed in self._reseeds:
            reseed()
        if process := sys.modules.get("multiprocessing.process"):
            process.current_process().authkey = os.urandom(32)

    def _add_pythons(self, generator: random.Random) -> None:
        if not self._is_seeded_on_purpose.get(id(generator)):
            self._reseeds.append(generator.seed)
        elif not isinstance(generator, random.SystemRandom):
            # Python reseeds the shared generator in every fork, also one that was seeded on purpose.
            state = generator.getstate()
            self._reseeds.append(lambda: generator.setstate(state))

    def _add_torchs(self, kind: Any) -> None:
        """Adds torch's generators from the modules' globals, since the collector does not track them."""
        namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        found = {id(value): value for names in namespaces for value in names.values() if type(value) is kind}
        for generator in found.values():
            # torch draws 64 bits of entropy where we cannot see it. People choose smaller seeds.
            seed = generator.initial_seed()
            if (seed >= 2**32 and seed != kind().initial_seed()) or self._is_entropy(seed):
                self._reseeds.append(generator.seed)

    def _on_entropy(self, data: bytes) -> None:
        self._entropy.add(data)
        if len(data) >= 4:
            self._entropy.update((int.from_bytes(data, "big"), int.from_bytes(data, "little")))

    def _on_seed(self, generator: random.Random, a: object = None, *_: object, **__: object) -> None:
        self._is_seeded_on_purpose[id(generator)] = not self._is_entropy(a)

    def _is_entropy(self, seed: object) -> bool:
        if not isinstance(seed, int):
            return isinstance(seed, float | None) or (isinstance(seed, bytes) and seed in self._entropy)
        units = (1, 1e3, 1e6, 1e9)
        is_clock = 0 < seed < 2**64 and any(abs(seed / unit - time.time()) < _DAY for unit in units)
        return is_clock or seed == os.getpid() or seed in self._entropy
