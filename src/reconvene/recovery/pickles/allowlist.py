"""Decides what a pickle may do with each class and function that it names.

Well-known ones are listed by name. Any other is judged as the object that it is, and not by the name under
which the pickle reaches it, so `from os import system` does not make that function the script's own.
"""

import copyreg
import dataclasses
import enum
import inspect
import sys
from typing import Any

import msgspec
import torch

from reconvene._compat import pickled_names
from reconvene._compat.pickled_names import Use
from reconvene.recovery.pickles.script_modules import ScriptModules

_ANY = ~Use.NONE
# Python calls these by itself, so a class that has one acts on whatever a pickle has put into its object.
_HOOKS = frozenset(
    f"__{name}__"
    for group in (
        "new del call setstate reduce reduce_ex getattr getattribute setattr get getitem setitem",
        "iter next len contains hash eq bool index int float enter exit fspath array",
    )
    for name in group.split()
)


@dataclasses.dataclass(frozen=True, eq=False)
class Global:
    """A name in a pickle, and what may be done with it."""

    module: str
    name: str
    use: Use
    found: Any = None  # The object, unless the name alone has decided.
    is_missing: bool = False  # Whether its module is there, and has no such name.

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def is_registered(self) -> bool:
        """Tells whether the script has vouched for it, so that a pickle may do anything with it."""
        return self.use == _ANY

    @property
    def canonical(self) -> str:
        """Returns the name that it has in `pickled_names`."""
        return f"{pickled_names.canonical(self.module)}.{self.name}"

    @property
    def makes_callables(self) -> bool:
        """Tells whether it is a method, or a class whose objects can be called and may do anything then."""
        if self.found is not None:
            return "__call__" in dir(self.found)
        # Of those that are listed, the constructors make only harmless ones, such as an `itemgetter`.
        return Use.CALL not in self.use and "__call__" in dir(_find(sys.modules.get(self.module), self.name))

    def run_by_a_call(self) -> list[Any]:
        """Returns the functions with which a call of it begins, unless a pickle may call it anyway."""
        if Use.CALL in self.use:
            return []
        if isinstance(self.found, type):
            return _methods(self.found, "__init__")
        return [self.found, *_methods(type(self.found), "__call__")]

    def run_by_a_call_of_its_object(self) -> list[Any]:
        """Returns the functions with which a call of this class's objects begins."""
        is_barred = isinstance(self.found, type) and not self.is_registered
        return _methods(self.found, "__call__", "forward") if is_barred else []


class Allowlist:
    """The globals that are allowed, as of now. A resume has nothing that is imported or registered later.

    Args:
        packages: Installed packages that count as the script's own.
        has_messages: Whether the classes that reconvene's ranks send each other are allowed too.
    """

    def __init__(self, *packages: str, has_messages: bool = False) -> None:
        self.modules = ScriptModules(packages)
        self._has_messages = has_messages
        entries = torch.serialization.get_safe_globals()
        given = (each[0] if isinstance(each, tuple) else each for each in entries)
        self._registered = [each.__func__ if inspect.ismethod(each) else each for each in given]
        self._registered_ids = set(map(id, self._registered))

    def look_up(self, module: str, name: str) -> Global:
        """Returns a global with its uses. It runs no code that the name could choose."""
        if self.modules.has_library(module) and (use := pickled_names.use_of(module, name)):
            found = _find(sys.modules.get(module), name)
            return Global(module, name, _ANY if id(found) in self._registered_ids else use)
        if (found := _find(home := self.modules.get(module), name)) is None:
            return Global(module, name, Use.NONE, is_missing=home is not None and "." not in name)
        return Global(module, name, self._use_of(found), found)

    def trusts(self, module: object) -> bool:
        """Tells whether the module of this name is the script's own, or defines something registered."""
        homes = (getattr(each, "__module__", "") for each in self._registered)
        return self.modules.is_own(module) or module in homes

    def is_own_method(self, kind: type, name: str) -> bool:
        """Tells whether a class has a method of this name that the script has written or registered."""
        method = inspect.getattr_static(kind, name, None)
        is_allowed = inspect.isfunction(method) and Use.VALUE in self._use_of(method)
        return is_allowed and not name.startswith("__")

    def _use_of(self, found: Any) -> Use:
        if id(found) in self._registered_ids:
            return _ANY
        if isinstance(found, type):
            return self._use_of_class(found)
        if isinstance(found, enum.Enum):
            return self._use_of_class(type(found)) & Use.VALUE
        if self.modules.is_own(type(found).__module__):  # A singleton, whose `__reduce__` returns its name.
            return self._use_of_class(type(found)) & Use.VALUE if _has_reducer(type(found)) else Use.NONE
        if not (
            inspect.isfunction(found)
            or inspect.isfunction(inspect.getattr_static(found, "__wrapped__", None))
        ):
            return Use.NONE
        is_rule = self._has_messages and found.__module__ == "reconvene.recovery.process_sets"
        return Use.VALUE if is_rule or self.modules.is_own(found.__module__) else Use.NONE

    def _use_of_class(self, kind: type) -> Use:
        if issubclass(kind, enum.Enum):
            is_inert = all(
                self.modules.is_own(each.__module__) or "__call__" not in vars(each) for each in kind.__mro__
            )
            return Use.VALUE | Use.CALL if is_inert else Use.NONE
        if self._has_messages and kind.__module__.startswith("reconvene."):
            if issubclass(kind, Exception | msgspec.Struct):
                return Use.CALL | Use.FILL
            if kind.__name__ == "ProcessSet":
                return Use.NEW | Use.FILL
        is_record = dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
        if not (self.modules.is_own(kind.__module__) or is_record):
            return Use.NONE
        listed = {base for each in kind.__mro__ if _is_listed(each) for base in each.__mro__}
        if not all(each in listed or self._is_safe_base(each) for each in kind.__mro__):
            return Use.NONE
        numpy = sys.modules.get("numpy")
        if issubclass(kind, torch.Tensor) or (numpy and issubclass(kind, numpy.ndarray)):
            return Use.VALUE  # Their constructors take addresses. Checked functions rebuild them.
        # Only a class that pickles itself in that way has its `__init__` called.
        return Use.VALUE | Use.NEW | Use.FILL | (Use.CALL if _has_reducer(kind) else Use.NONE)

    def _is_safe_base(self, kind: type) -> bool:
        if id(kind) in self._registered_ids:
            return True
        if self.modules.is_own(kind.__module__):
            return "__del__" not in vars(kind)
        return all(_is_generated(vars(kind)[name]) for name in _HOOKS & vars(kind).keys())


def _methods(kind: type, *names: str) -> list[Any]:
    return [vars(base).get(name) for base in kind.__mro__ for name in names]


def _is_listed(kind: type) -> bool:
    return Use.VALUE in pickled_names.use_of(kind.__module__, kind.__qualname__)


def _find(module: object, name: str) -> Any:
    """Follows a dotted name from a module through classes, without `getattr`, which may import or compute."""
    first, *rest = name.split(".")
    found = getattr(module, "__dict__", {}).get(first)
    for step in rest:
        if isinstance(found, enum.EnumType) and step in found.__members__:
            found = found[step]
        else:
            found = inspect.getattr_static(found, step, None) if isinstance(found, type) else None
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


def _has_reducer(kind: type) -> bool:
    is_inherited = all(
        getattr(kind, name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")
    )
    return not is_inherited or kind in copyreg.dispatch_table


def _is_generated(method: Any) -> bool:
    """Tells whether `dataclass` or `namedtuple` has written a method."""
    function = getattr(method, "__func__", method)
    if not inspect.isfunction(function):
        return method is None
    return function.__code__.co_filename == "<string>" or function.__module__ == "dataclasses"
