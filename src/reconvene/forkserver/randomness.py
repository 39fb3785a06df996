"""Gives each fork its own random state where a cold start would, and only there.

A generator without a seed gets new entropy in each fork, which is right as long as no import has drawn from
it. A seed that was given is kept, which is right unless it differs between cold workers. An import that
takes entropy or a pid stops the preloading anyway, so only the clock is left for a seed to come from.
"""

import functools
import gc
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from reconvene._compat import import_values, numpy, require
from reconvene.forkserver import harmless
from reconvene.forkserver.after_import import after_import
from reconvene.forkserver.harmless import Varying
from reconvene.forkserver.patches import Patches

_SHARED: random.Random = random.seed.__self__  # type: ignore[attr-defined]


class _Unseeded(NamedTuple):
    """A Python generator that was given no seed, its state at that time, and the modules that made it."""

    generator: random.Random
    state: object
    makers: list[str]


class RandomGenerators:
    """The generators that the imports have made, and how a fork is to seed each."""

    def __init__(self) -> None:
        self.clock_reader = ""
        """The last module that has read the clock, if any has."""
        self._report: Callable[[str], None] = lambda _: None
        self._pythons: dict[int, _Unseeded] = {}  # By id, as are the next two.
        self._numpys: dict[int, tuple[Any, list[str]]] = {}  # Each without a seed, and its makers.
        self._seeded_numpys: dict[int, tuple[Any, object]] = {}  # Each with its last state.
        self._numpy_class: type | None = None
        self._torch: Any = None
        self._has_torch_seed = False  # Since the last check.
        self._torch_seed = 0
        self._torch_state = b""
        self._shared_state: Any = None

    def watch(self, patches: Patches, report: Callable[[str], None]) -> None:
        """Follows the seeding of generators while the patches last, and reports what no fork can repair."""
        self._report = report
        self._note_unseeded(_SHARED, [])
        patches.observe(random.Random, "seed", before=self._check_python, after=self._on_python_seed)
        patches.observe(
            random,
            "seed",
            before=lambda *_, **__: self._check_python(_SHARED),
            after=lambda result, *args, **kwargs: self._on_python_seed(result, _SHARED, *args, **kwargs),
        )
        patches.observe(
            random, "getrandbits", before=lambda *_: self._check_python(_SHARED), after=self._on_shared_draw
        )
        patches.observe(random, "getstate", before=self._on_shared_copy)
        for name, start in (
            (numpy.SEEDING_MODULE, self._watch_numpy_seeds),
            ("numpy.random", self._watch_numpy_module),
            ("torch", self._watch_torch),
        ):
            patches.callback(after_import(name, functools.partial(start, patches)))

    def takes_for_numpy(self) -> bool:
        """Tells whether the entropy that is being taken goes into a new generator of NumPy's."""
        new = [each for each in self._find_numpys() if numpy.seeds_of(each) is None]
        for generator in new:
            del self._seeded_numpys[id(generator)]
            self._numpys[id(generator)] = generator, harmless.callers()
        return bool(new)

    def check(self) -> None:
        """Reports the generators that no fork can put right."""
        for each in list(self._pythons.values()):
            self._check_python(each.generator)
        self._check_numpys()
        self._check_torch()
        if self._has_torch_seed:
            self._has_torch_seed = False
            self._on_given_seed()
        self._shared_state = None if id(_SHARED) in self._pythons else _SHARED.getstate()

    def reseed(self) -> None:
        """Gives a new fork the random state that its own imports would have left."""
        for each in self._pythons.values():
            each.generator.seed()
        if self._shared_state:  # Python reseeds it in every fork, also if it was seeded on purpose.
            _SHARED.setstate(self._shared_state)
        for generator, _ in self._numpys.values():
            generator.__init__()
        if self._torch is not None:
            self._torch.seed()
        import_values.refresh(import_values.WITH_ENTROPY)

    def _on_given_seed(self) -> None:
        if self.clock_reader:
            self._report(f"seeds a generator after reading the clock (in {self.clock_reader})")

    def _on_draw(self, kind: str, makers: list[str]) -> None:
        if not harmless.is_harmless(Varying.ENTROPY, makers):
            where = f" (made in {harmless.culprit(makers)})" if makers else ""
            self._report(f"draws from a {kind} generator that has no seed{where}")

    def _note_unseeded(self, generator: random.Random, makers: list[str]) -> None:
        self._pythons[id(generator)] = _Unseeded(generator, random.Random.getstate(generator), makers)

    def _on_python_seed(
        self, _result: None, generator: random.Random, a: object = None, *_: object, **__: object
    ) -> None:
        if a is None:
            self._note_unseeded(generator, [] if generator is _SHARED else harmless.callers())
        else:
            self._pythons.pop(id(generator), None)
            self._on_given_seed()

    def _on_shared_draw(self, *_: object) -> None:
        if id(_SHARED) in self._pythons and harmless.is_harmless(Varying.ENTROPY, harmless.callers()):
            self._note_unseeded(_SHARED, [])

    def _on_shared_copy(self) -> None:
        if id(_SHARED) in self._pythons:
            self._on_draw("Python", harmless.callers())

    def _check_python(self, generator: random.Random, *_: object, **__: object) -> None:
        if (known := self._pythons.get(id(generator))) and random.Random.getstate(generator) != known.state:
            self._on_draw("Python", known.makers)

    def _watch_numpy_seeds(self, patches: Patches, module: Any) -> None:
        require(module, numpy.SEED_CONVERTER, feature="preloading it")
        self._numpy_class = module.BitGenerator
        gc.freeze()  # No older object is a generator, so no search need look at one.
        patches.observe(module, numpy.SEED_CONVERTER, before=lambda *_: self._find_numpys())

    def _watch_numpy_module(self, patches: Patches, module: Any) -> None:
        shared = module.get_bit_generator()
        self._seeded_numpys.pop(id(shared), None)
        self._numpys[id(shared)] = shared, []  # Anyone may draw from it, so its makers are no excuse.
        patches.observe(module, "seed", before=lambda *_, **__: self._check_numpys())

    def _find_numpys(self) -> list[Any]:
        """Returns the bit generators that are new, and keeps them, as one may be drawn from and dropped."""
        if self._numpy_class is None:
            return []
        young = gc.get_objects()
        gc.freeze()  # So that the next search has only newer objects to look at.
        kinds = {kind for kind in set(map(type, young)) if issubclass(kind, self._numpy_class)}
        found = [each for each in young if type(each) in kinds] if kinds else []
        new = [each for each in found if id(each) not in self._numpys and id(each) not in self._seeded_numpys]
        for generator in new:
            self._seeded_numpys[id(generator)] = generator, None
        return new

    def _check_numpys(self) -> None:
        if self.clock_reader:
            self._find_numpys()
        for key, (generator, makers) in list(self._numpys.items()):
            if numpy.seeds_of(generator) is None:  # `RandomState(1)` and `seed(1)` replace its entropy.
                del self._numpys[key]
                self._seeded_numpys[key] = generator, None
            elif numpy.is_used(generator):
                self._on_draw("NumPy", makers)
        for key, (generator, earlier) in list(self._seeded_numpys.items()):
            if (state := numpy.state_of(generator)) != earlier:
                self._seeded_numpys[key] = generator, state
                self._on_given_seed()

    def _watch_torch(self, patches: Patches, torch: Any) -> None:
        names = ("seed", "initial_seed", "manual_seed", "get_state")
        require(torch, "default_generator", *(f"Generator.{each}" for each in names), feature="preloading it")
        self._torch = torch.default_generator
        self._torch_seed, self._torch_state = self._read_torch()
        if self._torch_seed < 2**32:  # Its own seeds have 64 bits, so `sitecustomize` has given this one.
            self._torch = None
        patches.observe_lookups(torch.Generator, "seed", self._on_torch_entropy)
        patches.observe_lookups(torch.Generator, "initial_seed", self._on_torch_initial_seed)
        patches.observe_lookups(torch.Generator, "manual_seed", self._on_torch_seed)

    def _read_torch(self) -> tuple[int, bytes]:
        kind = type(self._torch)  # A lookup on the class is not reported.
        return kind.initial_seed(self._torch), bytes(kind.get_state(self._torch).tolist())

    def _on_torch_entropy(self, generator: object) -> None:
        if _is_call(generator):
            self._report(f"{Varying.ENTROPY.value} (in {harmless.culprit(harmless.callers())})")

    def _on_torch_initial_seed(self, generator: object) -> None:
        if generator is not None:
            self._check_torch()
        if generator is self._torch:
            self._on_torch_entropy(generator)

    def _on_torch_seed(self, generator: object) -> None:
        if _is_call(generator):
            self._check_torch()
            self._has_torch_seed = True  # Its argument is yet to be computed.

    def _check_torch(self) -> None:
        if self._torch is not None:
            seed, state = self._read_torch()
            if seed != self._torch_seed:
                self._torch = None
            elif state != self._torch_state:
                self._on_draw("torch", [])


def _is_call(generator: object) -> bool:
    """Tells whether the lookup of a method on this torch generator, or on the class, is taken for a call."""
    return generator is not None and not harmless.is_harmless(Varying.ENTROPY, harmless.callers())
