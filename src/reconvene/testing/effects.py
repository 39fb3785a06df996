"""What a fixture does to pytest's process, beside returning a value, so that the ranks can do it too."""

import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import pytest

from reconvene import log
from reconvene.forkserver.patches import observe
from reconvene.launching import imports
from reconvene.testing import stand_ins

SETTINGS = {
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
_OF_UNITTEST = ("_class_cleanups", "_classSetupFailed", "tearDown_exceptions")


class _Absent:
    pass


@dataclass
class Call:
    module: str
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __str__(self) -> str:
        return f"the call of {self.module}.{self.name}"

    def apply(self) -> None:
        getattr(importlib.import_module(self.module), self.name)(*self.arguments, **self.keywords)


@dataclass
class Patch:
    target: Any
    name: Any
    is_item: bool
    value: Any = _Absent

    def __str__(self) -> str:
        return f"the patch of {self.name!r}"

    def read(self) -> Any:
        if self.is_item:
            return self.target.get(self.name, _Absent)
        return (inspect.getattr_static if inspect.isclass(self.target) else getattr)(
            self.target, self.name, _Absent
        )

    def apply(self) -> None:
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
class Effects:
    """Of one fixture. A patch holds the value from before it."""

    calls: list[Call] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)

    @contextlib.contextmanager
    def recorded(self, holders: Iterable[object]) -> Iterator[None]:
        """`holders` are the test's module and class, to which set-up methods simply assign."""
        before = [(holder, dict(vars(holder))) for holder in holders]
        with contextlib.ExitStack() as observers:
            for owner, name, note in self._observed():
                observers.enter_context(observe(owner, name, before=note))
            yield
        for holder, values in before:
            for name, value in vars(holder).items():
                is_new = value is not values.get(name, _Absent)
                if is_new and not name.startswith("__") and name not in _OF_UNITTEST:
                    self.patches.append(Patch(holder, name, False, values.get(name, _Absent)))

    def in_force(self) -> Iterator[Call | Patch]:
        yield from self.calls
        for patch in self.patches:
            if not _is_same(now := patch.read(), patch.value):
                yield Patch(_as_the_ranks_find_it(patch.target), patch.name, patch.is_item, now)

    def _observed(self) -> Iterator[tuple[object, str, Callable[..., object]]]:
        for module, names in SETTINGS.items():
            for name in names if module.partition(".")[0] in sys.modules else ():
                yield importlib.import_module(module), name, functools.partial(self._call, module, name)
        yield (
            pytest.LogCaptureFixture,
            "set_level",
            lambda _, *arguments, **keywords: self._call(
                stand_ins.__name__, "set_log_level", *arguments, **keywords
            ),
        )
        for name in ("setattr", "delattr", "setitem", "delitem"):
            yield pytest.MonkeyPatch, name, functools.partial(self._monkeypatch, name.endswith("item"))
        yield (
            mock._patch,
            "__enter__",
            lambda patcher: self._patch(patcher.getter(), patcher.attribute, False),
        )
        yield mock._patch_dict, "_patch_dict", self._patch_dictionary

    def _call(self, module: str, name: str, /, *arguments: Any, **keywords: Any) -> None:
        self.calls.append(Call(module, name, arguments, keywords))

    def _monkeypatch(
        self,
        is_item: bool,
        _patcher: object,
        /,
        target: Any = None,
        name: Any = None,
        *_value: Any,
        **others: Any,
    ) -> None:
        with log.suppress(Exception):  # pytest reports what is wrong with the call.
            target = others.get("dic", target)
            if isinstance(target, str):
                path, _, name = target.rpartition(".")
                target = pkgutil.resolve_name(path)
            self._patch(target, name, is_item)

    def _patch_dictionary(self, patcher: Any) -> None:
        target = (
            pkgutil.resolve_name(patcher.in_dict) if isinstance(patcher.in_dict, str) else patcher.in_dict
        )
        for key in {*patcher.values, *(target if patcher.clear else ())}:
            self._patch(target, key, True)

    def _patch(self, target: object, name: object, is_item: bool) -> None:
        if target is not os.environ:  # Variables reach the ranks anyway.
            patch = Patch(target, name, is_item)
            patch.value = patch.read()
            self.patches.append(patch)


@contextlib.contextmanager
def lifted(effects: Iterable[Effects], *, of_python: bool) -> Iterator[None]:
    """Takes back the patches of Python's own modules, or else all others.

    The launcher needs the first. And pickle would send a function that has taken another's name by that name.
    """
    patches = [patch for each in effects for patch in each.patches if _is_pythons(patch.target) == of_python]
    with contextlib.ExitStack() as again:
        for patch in reversed(patches):
            if not _is_same(now := patch.read(), patch.value):
                again.callback(Patch(patch.target, patch.name, patch.is_item, now).apply)
                patch.apply()
        yield


def _is_pythons(target: object) -> bool:
    name = target.__name__ if isinstance(target, types.ModuleType) else getattr(target, "__module__", "")
    return isinstance(target, type | types.ModuleType) and name.partition(".")[0] in sys.stdlib_module_names


def _is_same(one: object, other: object) -> bool:
    return one is other or (inspect.ismethod(one) and one == other)


@dataclass
class _Global:
    """Pickles as the ranks' own object of this name, and not as a copy."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def _as_the_ranks_find_it(target: object) -> object:
    if isinstance(target, type | types.ModuleType):
        return target
    for module in sorted(
        filter(imports.file_of, list(sys.modules)), key=lambda name: not imports.is_users(name)
    ):
        is_users = imports.is_users(module)
        for name, value in list(imports.namespace_of(sys.modules[module]).items()):
            if value is target and name.isidentifier():
                return _Global(f"{module}:{name}")
            if is_users and not isinstance(value, types.ModuleType):
                for attribute, inner in getattr(value, "__dict__", {}).items():
                    if inner is target:
                        return _Global(f"{module}:{name}.{attribute}")
    return target
