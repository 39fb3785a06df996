"""How NumPy's generators were seeded. Importing this does not import NumPy."""

from typing import Any

from reconvene._compat import require

# A function that each new `SeedSequence` calls, and its module.
SEEDING_MODULE, SEED_CONVERTER = "numpy.random.bit_generator", "_coerce_to_uint32_array"


def seeds_of(bit_generator: Any) -> Any:
    """Returns a bit generator's `SeedSequence`, or None while it is being made or after a legacy seed."""
    require(bit_generator, "_seed_seq", feature="warm start")
    return bit_generator._seed_seq


def state_of(bit_generator: Any) -> object:
    """Returns a bit generator's state in a form that can be compared."""

    def plain(value: Any) -> object:
        if isinstance(value, dict):
            return {name: plain(each) for name, each in value.items()}
        return value.tolist() if hasattr(value, "tolist") else value

    return plain(bit_generator.state)


def is_used(bit_generator: Any) -> bool:
    """Tells whether a bit generator that has a `SeedSequence` has been drawn from, or has spawned others."""
    seeds = seeds_of(bit_generator)
    has_spawned = bool(getattr(seeds, "n_children_spawned", 0))
    return has_spawned or state_of(bit_generator) != state_of(type(bit_generator)(seeds))
