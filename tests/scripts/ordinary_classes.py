"""A module of ordinary_values.py's own."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float
    layers: tuple


class Outer:
    @dataclasses.dataclass
    class Inner:
        depth: int


def halve(value):
    return value / 2
