"""Stands in for the script's classes, so that a saver can compare and merge values without running it.

A stand-in keeps what its pickle gives it, and is pickled as the real object was.
"""

import copyreg
import sys
import traceback
import types
from collections.abc import Iterable
from typing import Any, SupportsIndex

from reconvene import log
from reconvene.recovery import flat_values
from reconvene.recovery.flat_values import TensorNumber

MAX_MODULES = 1000


class _StandInClass(type):
    """Stands for a class or a function, and has any attribute, as a pickle may name a nested one."""

    def __getattr__(cls, name: str) -> Any:
        return _attribute(cls, cls.__module__, f"{cls.__qualname__}.", name)


class _StandIn(metaclass=_StandInClass):
    """Stands for an object of any class."""

    _arguments: tuple[Any, ...]
    _keywords: dict[str, Any]
    _items: list[Any]
    _pairs: list[tuple[Any, Any]]
    _state: Any = None
    _is_called = False

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> "_StandIn":
        made = super().__new__(cls)
        made._arguments, made._keywords, made._items, made._pairs = arguments, keywords, [], []
        return made

    def __init__(self, /, *_: Any, **__: Any) -> None:
        self._is_called = True

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self._pairs.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        self._items += items

    def __hash__(self) -> int:
        return hash(type(self))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __reduce_ex__(self, _: SupportsIndex) -> tuple[Any, ...]:
        make: tuple[Any, Any] = (type(self), self._arguments)
        if not self._is_called:
            make = copyreg.__newobj_ex__, (type(self), self._arguments, self._keywords)  # type: ignore[attr-defined]
        return (*make, self._state, iter(self._items), iter(self._pairs))


class _StandInModule(types.ModuleType):
    """Stands for a module or a package that this process does not have."""

    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        return _attribute(self, self.__name__, "", name)


def provide(treespecs: Iterable[bytes]) -> None:
    """Puts stand-ins in the place of the script, and of the modules in these treespecs that do not load."""
    sys.modules["__main__"] = _StandInModule("__main__")
    for treespec in treespecs:
        for _ in range(MAX_MODULES):
            if not (name := _failing_module(treespec)):
                break
            sys.modules[name] = _StandInModule(name)


def _failing_module(treespec: bytes) -> str | None:
    """Returns the first module that is missing, or that needs a worker's arguments or variables to load."""
    try:
        flat_values.unflatten(treespec, TensorNumber)
    except (Exception, SystemExit) as error:
        log.swallowed(error)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "<module>":
                return str(frame.f_globals["__name__"])
        if isinstance(error, ModuleNotFoundError):
            return error.name
    return None


def _attribute(owner: object, module: str, prefix: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    made = _StandInClass(name, (_StandIn,), {"__module__": module, "__qualname__": prefix + name})
    setattr(owner, name, made)
    return made
