"""Finds objects by their type, among the half million that torch makes."""

import functools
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
    """Of those that are not frozen, when it is first asked."""

    def instances(self, is_wanted: Callable[[type], bool]) -> list[Any]:
        objects, kinds = self._uncommon
        wanted = set(filter(is_wanted, set(kinds)))
        return list(itertools.compress(objects, map(wanted.__contains__, kinds)))

    def forget(self) -> None:
        vars(self).clear()

    @functools.cached_property
    def _uncommon(self) -> tuple[list[Any], list[type]]:
        everything = gc.get_objects()
        is_common = map(_COMMON.__contains__, map(type, everything))
        objects = list(itertools.compress(everything, map(operator.not_, is_common)))
        return objects, list(map(type, objects))
