"""Has a rank import the user's modules from the files that the caller has them from."""

import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Collection, Mapping
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from reconvene.forkserver import modules
from reconvene.forkserver.import_plan import lineage

in_progress = False
"""Whether this process is a rank that is importing what its function needs."""


class ModuleLocation(NamedTuple):
    """The file of a module, and the folders of a package."""

    file: str | None
    folders: list[str] | None


def namespace_of(module: object) -> Mapping[str, Any]:
    """Returns a module's globals, without waking one that loads lazily."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def file_of(name: str) -> str | None:
    """Returns the file that a loaded module of this name came from, if any."""
    spec = namespace_of(sys.modules.get(name)).get("__spec__")
    return spec.origin if isinstance(spec, ModuleSpec) and spec.has_location and spec.name == name else None


def is_users(name: str) -> bool:
    """Tells whether this is a loaded module of the user's own, and no installed library."""
    file = file_of(name)
    return file is not None and not _is_library(name, file)


def users_modules() -> list[str]:
    """Returns the names of the user's loaded modules."""
    return _users_among(tuple(sys.modules))


def locations(also: Collection[str]) -> dict[str, ModuleLocation]:
    """Returns where the user's modules and these others are, which `sys.path` alone may not tell."""
    found = {}
    for name in (*users_modules(), *also):
        if str(file := file_of(name)).endswith(".py"):
            found[name] = ModuleLocation(file, _folders(name))
            for parent in lineage(name.rpartition(".")[0]):
                if not file_of(parent):
                    found[parent] = ModuleLocation(None, _folders(parent) or [])
    return found


class CallersModules:
    """A rank's import finder for the modules whose locations the caller has sent."""

    def __init__(self, known: Mapping[str, ModuleLocation], loader: Callable[[str, str], Loader]) -> None:
        self._known = known
        self._loader = loader

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Returns how to load a known module, and None for any other."""
        if name not in self._known:
            return None
        file, folders = self._known[name]
        if file:
            return importlib.util.spec_from_file_location(
                name, file, loader=self._loader(name, file), submodule_search_locations=folders
            )
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = folders
        return spec


def _folders(name: str) -> list[str] | None:
    folders = namespace_of(sys.modules.get(name)).get("__path__")
    return None if folders is None else list(folders)


@functools.lru_cache(maxsize=1)
def _users_among(names: tuple[str, ...]) -> list[str]:
    return list(filter(is_users, names))


@functools.cache
def _is_library(name: str, file: str) -> bool:
    spec = ModuleSpec(name, None, origin=file)
    spec.has_location = True
    return modules.is_library(spec)
