"""Finds objects by their type, among the half million that torch makes."""

import gc
import itertools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

# Nine in ten are of these, and no one asks for them.
_COMMON = frozenset(
    {dict, list, tuple, set, frozenset, type, property, weakref.ref, types.FunctionType, types.CellType}
)


class Census:
    """Of those that exist now, and are not frozen."""

    def __init__(self) -> None:
        everything = gc.get_objects()
        # Listing itself would make it a cycle, which would keep all the rest alive.
        is_common = map((_COMMON | {Census}).__contains__, map(type, everything))
        self._objects = list(itertools.compress(everything, map(operator.not_, is_common)))
        self._kinds = list(map(type, self._objects))

    def instances(self, is_wanted: Callable[[type], bool]) -> list[Any]:
        wanted = set(filter(is_wanted, set(self._kinds)))
        return list(itertools.compress(self._objects, map(wanted.__contains__, self._kinds)))
