"""Records what fixtures patch, seed and set in pytest's process, so that the ranks can do the same."""

import contextlib
import importlib
import inspect
import logging
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from reconvene import log
from reconvene._compat import mock
from reconvene.forkserver.patches import observe
from reconvene.launching import imports

# The functions, by module, that the ranks call again if a fixture has.
SETTERS = {
    "random": ("seed",),
    "numpy.random": ("seed",),
    "torch": (
        "manual_seed",
        "set_default_device",
        "set_default_dtype",
        "set_float32_matmul_precision",
        "set_num_threads",
        "use_deterministic_algorithms",
    ),
}


class _Absent:
    """The value of an attribute or item that does not exist. A class is still itself after pickling."""


@dataclass
class SetterCall:
    """A call that seeds a generator or changes a setting of the whole process."""

    module: str
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __str__(self) -> str:
        return f"the call of {self.module}.{self.name}"

    def apply(self) -> None:
        """Makes the call in this process."""
        getattr(importlib.import_module(self.module), self.name)(*self.arguments, **self.keywords)


@dataclass
class Patch:
    """One value of an object's attribute or of a mapping's item."""

    target: Any
    name: Any
    is_item: bool
    value: Any = _Absent

    def __str__(self) -> str:
        return f"the patch of {self.name!r}"

    def read(self) -> Any:
        """Returns the value that the attribute or item has now."""
        if self.is_item:
            return self.target.get(self.name, _Absent)
        if inspect.isclass(self.target):
            return inspect.getattr_static(self.target, self.name, _Absent)
        return getattr(self.target, self.name, _Absent)

    def apply(self) -> None:
        """Gives the attribute or item this patch's value, or deletes it."""
        if self.value is not _Absent and self.is_item:
            self.target[self.name] = self.value
        elif self.value is not _Absent:
            setattr(self.target, self.name, self.value)
        elif self.is_item:
            self.target.pop(self.name, None)
        else:
            with log.suppress(AttributeError):
                delattr(self.target, self.name)


@dataclass
class SideEffects:
    """The calls and patches of one fixture. Each patch here holds the value from before the fixture."""

    calls: list[SetterCall] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)

    @contextlib.contextmanager
    def recording(self, namespaces: Iterable[object]) -> Iterator[None]:
        """Records a fixture's set-up. `namespaces` are the test's module and class, which it may change."""
        before = [(namespace, dict(vars(namespace))) for namespace in namespaces]
        with contextlib.ExitStack() as observers:
            for owner, name, callback in self._observers():
                observers.enter_context(observe(owner, name, before=callback))
            yield
        for namespace, values in before:
            for name, value in vars(namespace).items():
                is_new = value is not values.get(name, _Absent)
                if is_new and not name.startswith("__") and name not in mock.CLASS_RECORDS:
                    self.patches.append(Patch(namespace, name, False, values.get(name, _Absent)))

    def active(self) -> Iterator[SetterCall | Patch]:
        """Yields the calls, and then each patch that is still in place, with its present value."""
        yield from self.calls
        for patch in self.patches:
            if not _is_same(now := patch.read(), patch.value):
                yield Patch(_by_name(patch.target), patch.name, patch.is_item, now)

    def _observers(self) -> Iterator[mock.Observer]:
        for module, names in SETTERS.items():
            if module.partition(".")[0] in sys.modules:
                for name in names:
                    yield importlib.import_module(module), name, partial(self._on_call, module, name)
        yield pytest.LogCaptureFixture, "set_level", self._on_set_level
        on_attribute, on_item = partial(self._on_patch, is_item=False), partial(self._on_patch, is_item=True)
        for verb in ("set", "del"):
            yield pytest.MonkeyPatch, f"{verb}attr", partial(_on_monkeypatch, on_attribute)
            yield pytest.MonkeyPatch, f"{verb}item", partial(_on_monkeypatch, on_item)
        yield from mock.patch_observers(on_attribute, on_item)

    def _on_call(self, module: str, name: str, /, *arguments: Any, **keywords: Any) -> None:
        self.calls.append(SetterCall(module, name, arguments, keywords))

    def _on_set_level(self, _caplog: object, /, *arguments: Any, **keywords: Any) -> None:
        self._on_call(__name__, _set_log_level.__name__, *arguments, **keywords)

    def _on_patch(self, target: object, name: object, *, is_item: bool) -> None:
        if target is not os.environ:  # The environment reaches the ranks anyway.
            patch = Patch(target, name, is_item)
            patch.value = patch.read()
            self.patches.append(patch)


def _on_monkeypatch(
    on_patch: Callable[..., None], _: object, /, target: Any = None, name: Any = None, *rest: Any, **more: Any
) -> None:
    with log.suppress(Exception):  # pytest reports what is wrong with the call.
        target = more.get("dic", target)
        if isinstance(target, str):
            path, _, name = target.rpartition(".")
            target = pkgutil.resolve_name(path)
        on_patch(target, name)


def _set_log_level(level: int | str, logger: str | None = None) -> None:
    logging.getLogger(logger).setLevel(level)


@contextlib.contextmanager
def patches_undone(effects: Iterable[SideEffects], *, of_stdlib: bool) -> Iterator[None]:
    """Undoes, for the block, either the patches of the standard library or all the others.

    The launcher needs the standard library whole. And pickle would send a replacement function by the name
    of the original, if it found it under that name.
    """
    patches = [patch for each in effects for patch in each.patches if _is_stdlib(patch.target) == of_stdlib]
    with contextlib.ExitStack() as redo:
        for patch in reversed(patches):
            if not _is_same(now := patch.read(), patch.value):
                redo.callback(Patch(patch.target, patch.name, patch.is_item, now).apply)
                patch.apply()
        yield


def _is_stdlib(target: object) -> bool:
    name = target.__name__ if isinstance(target, types.ModuleType) else getattr(target, "__module__", "")
    return isinstance(target, type | types.ModuleType) and name.partition(".")[0] in sys.stdlib_module_names


def _is_same(one: object, other: object) -> bool:
    return one is other or (inspect.ismethod(one) and one == other)


@dataclass
class _GlobalReference:
    """A name that unpickles as the rank's own object of that name, and not as a copy."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def _by_name(target: object) -> object:
    """Returns a reference to a patch's target if a module holds it, a user's before any other."""
    if isinstance(target, type | types.ModuleType):
        return target
    modules = filter(imports.file_of, list(sys.modules))
    for module in sorted(modules, key=imports.is_users, reverse=True):
        is_users = imports.is_users(module)
        for name, value in list(imports.namespace_of(sys.modules[module]).items()):
            if value is target and name.isidentifier():
                return _GlobalReference(f"{module}:{name}")
            if is_users and not isinstance(value, types.ModuleType):
                for attribute, inner in getattr(value, "__dict__", {}).items():
                    if inner is target:
                        return _GlobalReference(f"{module}:{name}.{attribute}")
    return target
