"""Calls a function as soon as a module has been imported, before any other code can use that module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[Any], object]) -> Callable[[], None]:
    """Has the callback called once with this module, at once if it is loaded. Returns how to cancel that."""
    finder = _WaitingFinder(name, callback)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)
    return finder.leave


class _WaitingFinder:
    """An import hook that lets the others find one module, and leaves once that has run."""

    def __init__(self, name: str, callback: Callable[[Any], object]) -> None:
        self._name = name
        self._callback = callback
        self._is_asking = False  # Another hook of this kind asks us in turn.

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            others = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        finally:
            self._is_asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _CallingLoader(spec, self._finish)  # type: ignore[assignment]
        return spec

    def leave(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _finish(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.leave()
            self._callback(module)


class _CallingLoader:
    """Stands in for a module's loader until the module is about to run."""

    def __init__(self, spec: ModuleSpec, finish: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._finish = finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._finish(module)
