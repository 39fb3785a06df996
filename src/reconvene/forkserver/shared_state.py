"""Tells whether an import has changed what other imports see, and so cannot change places with them."""

import contextlib
import logging
import os
import random
import signal
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from reconvene import log
from reconvene._compat import cpython
from reconvene.forkserver.parent import BLOCKED_SIGNALS

# torch sets it as it starts CUDA, and only the driver reads it.
_IGNORED_VARIABLES = {"CUDA_MODULE_LOADING"}
# Python's other lists and dicts are caches and registries, to which any import may add.
_PYTHONS_SETTINGS = ("sys.path", "sys.meta_path", "sys.path_hooks")
_CACHES = {"tempfile.tempdir"}
_MISSING = object()
# Whoever goes through `sys.modules` asks for these, and so does a plain `import`.
_LABELS = frozenset(
    {"__class__", "__dict__", "__file__", "__loader__", "__module__", "__name__", "__package__", "__spec__"}
)


def namespace_of(module: object) -> dict[str, Any]:
    """Returns a module's variables without waking it, if it is a lazy one."""
    with log.suppress(AttributeError):
        found: dict[str, Any] = object.__getattribute__(module, "__dict__")
        return found
    return {}


def changed_variables(before: dict[bytes, bytes]) -> set[str]:
    """Returns the names of the variables that have been set or removed since."""
    changed = before.items() ^ cpython.raw_variables().items()
    return {os.fsdecode(name) for name, _ in changed} - _IGNORED_VARIABLES


class SharedState:
    """The variables, the process's settings and the attributes of these modules and their classes, now."""

    def __init__(self, names: Collection[str], unfinished: Collection[str]) -> None:
        self._variables = cpython.raw_variables()
        self._settings = _settings()
        self._modules = {name: sys.modules[name] for name in names if name in sys.modules}
        self._namespaces: list[tuple[str, Any, dict[str, Any]]] = []
        self._containers: list[tuple[str, Any, list[object]]] = []
        for name, module in self._modules.items():
            if name not in unfinished and name.partition(".")[0] not in ("__main__", "reconvene"):
                self._note_module(name, namespace_of(module))

    def first_change(self) -> str:
        """Returns what has been done to them, or "" if nothing."""
        return next(self._changes(), "")

    def _note_module(self, name: str, namespace: dict[str, Any]) -> None:
        lazy = {"__getattr__": None} if hasattr(type(self._modules[name]), "__getattr__") else {}
        self._namespaces.append((name, namespace, {**lazy, **namespace}))
        is_pythons = name.partition(".")[0] in sys.stdlib_module_names
        for key, value in list(namespace.items()):
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                self._namespaces.append((f"{name}.{key}", vars(value), dict(vars(value))))
            elif type(value) in (dict, list, set):
                is_setting = f"{name}.{key}" in _PYTHONS_SETTINGS if is_pythons else _is_public(key)
                if is_setting:
                    self._containers.append((f"{name}.{key}", value, _items_of(value)))

    def _changes(self) -> Iterator[str]:
        for name in sorted(changed_variables(self._variables)):
            yield f"sets {name}"
        for name, value in _settings().items():
            if value != self._settings[name]:
                yield f"changes {name}"
        for name, module in self._modules.items():
            if sys.modules.get(name) is not module:
                yield f"replaces the module {name}"
        for owner, now, then in self._namespaces:
            for key, value in list(now.items()):
                if then.get(key, _MISSING) is not value and _is_patch(f"{owner}.{key}", key, value, then):
                    yield f"changes {owner}.{key}"
            for key in filter(_is_public, then.keys() - now.keys()):
                yield f"removes {owner}.{key}"
        for name, container, items in self._containers:
            if list(map(id, items)) != list(map(id, _items_of(container))):
                yield f"changes {name}"


def _settings() -> dict[str, object]:
    """Returns what imports commonly set by a call, and of which a process has only one."""
    return {
        "the working directory": os.getcwd(),
        "the root logger": (logging.root.level, list(logging.root.handlers)),
        "the state of `random`": random.getstate(),
        **{f"the handler of {each.name}": signal.getsignal(each) for each in sorted(BLOCKED_SIGNALS)},
    }


def _is_public(key: object) -> bool:
    return not str(key).startswith("_")


def _items_of(container: Any) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _is_patch(path: str, key: str, value: object, then: dict[str, Any]) -> bool:
    """Tells a patch from a module's own book-keeping: a submodule, a lazy name, or a private value."""
    if key not in then and (issubclass(type(value), types.ModuleType) or "__getattr__" in then):
        return False
    return path not in _CACHES and (_is_public(key) or callable(value))


@contextlib.contextmanager
def watched_for_use(names: Collection[str], on_use: Callable[[str], object]) -> Iterator[None]:
    """Calls `on_use` with the module's name if, in the block, one of these is read or written."""
    found = {id(sys.modules[name]): (sys.modules[name], type(sys.modules[name]), name) for name in names}
    originals = [each for each in found.values() if issubclass(each[1], types.ModuleType)]
    for module, kind, name in originals:
        _set_class(module, _reporting(kind, name, on_use))
    try:
        yield
    finally:
        for module, kind, _ in originals:
            _set_class(module, kind)


def _set_class(module: object, kind: type) -> None:
    types.ModuleType.__setattr__(module, "__class__", kind)


def _reporting(kind: Any, name: str, on_use: Callable[[str], object]) -> type:
    def look_up(module: object, attribute: str) -> object:
        # Another thread's `import` would go on to wait for the paused one, and so for good.
        would_wait = attribute == "__spec__" and threading.get_ident() != threading.main_thread().ident
        if would_wait or attribute not in _LABELS:
            on_use(name)
        return kind.__getattribute__(module, attribute)

    def assign(module: object, attribute: str, value: object) -> None:
        on_use(name)
        kind.__setattr__(module, attribute, value)

    return type(kind.__name__, (kind,), {"__getattribute__": look_up, "__setattr__": assign, "__slots__": ()})
