"""How NumPy's generators were seeded. Importing this does not import NumPy."""

from typing import Any

from reconvene._compat import require


def seed_of(bit_generator: Any) -> object:
    """Returns a bit generator's seed, or 0 if it does not tell."""
    require(bit_generator, "_seed_seq", feature="warm start")
    if sequence := bit_generator._seed_seq:
        return getattr(sequence, "entropy", 0)
    # `numpy.random.seed(n)` keeps no sequence, but leaves n in the first word of the state.
    return int(bit_generator.state["state"]["key"][0]) if type(bit_generator).__name__ == "MT19937" else 0
