"""Tells which modules are the script's own, and which a resume can rely on having.

A file never decides what is imported: its writer may have put a module beside it. So a module counts only if
it was loaded when training began, if the script's own source imports it somewhere, or if it is installed and
on the list of well-known ones.
"""

import ast
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from reconvene import log
from reconvene._compat.pickled_names import LIBRARIES
from reconvene.forkserver.modules import is_installed


class ScriptModules:
    """The modules of this process as they are now. Installed `packages` count as the script's own."""

    def __init__(self, packages: Iterable[str]) -> None:
        self._packages = {each.partition(".")[0] for each in packages}
        self._loaded = frozenset(sys.modules)

    def get(self, name: str) -> ModuleType | None:
        """Returns a module, which it imports only if the script would."""
        if name in self._loaded:
            return sys.modules.get(name)
        if name in self._imported:
            with log.suppress(ImportError):  # `from a import b` may name something else.
                return importlib.import_module(name)
        return None

    def has_library(self, name: str) -> bool:
        """Tells whether importing a module would run only a package that is loaded, or else installed."""
        top = name.partition(".")[0]
        return top in sys.modules or top in sys.builtin_module_names or is_installed(_source_of(top) or "")

    def is_own(self, name: object) -> bool:
        """Tells whether the loaded module of this name is part of the script, and not a library."""
        if name == "__main__":
            return True
        return isinstance(name, str) and self._is_own_file(name, _file_of(name))

    def _is_own_file(self, name: str, path: str | None) -> bool:
        top = name.partition(".")[0]
        if not path or top in LIBRARIES:
            return False
        return top in self._packages or not is_installed(path)

    @functools.cached_property
    def _imported(self) -> set[str]:
        """Returns the modules that the script's own import statements name, also those in functions."""
        pending = [(name, path) for name in self._loaded if self.is_own(name) and (path := _file_of(name))]
        found: set[str] = set()
        while pending:
            for name in set(_imports_in(*pending.pop())) - found - self._loaded:
                found.add(name)
                if (path := _source_of(name)) and self._is_own_file(name, path):
                    pending.append((name, path))
        return found


def _file_of(name: str) -> str | None:
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return path if isinstance(path, str) else None


def _source_of(name: str) -> str | None:
    """Finds a module's file without importing its packages."""
    top, *rest = name.split(".")
    with log.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(top)) and not rest:
            return spec.origin
        for folder in (spec and spec.submodule_search_locations) or ():
            for path in (Path(folder, *rest, "__init__.py"), Path(folder, *rest).with_suffix(".py")):
                if path.is_file():
                    return str(path)
    return None


def _imports_in(name: str, path: str) -> Iterator[str]:
    package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
    if name == "__main__":
        package = vars(sys.modules[name]).get("__package__") or ""
    nodes: list[ast.AST] = []
    with log.suppress(OSError, SyntaxError, ValueError):  # It may be an extension, or be gone.
        nodes += ast.walk(ast.parse(Path(path).read_bytes()))
    for node in nodes:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with log.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
        for parts in (each.split(".") for each in names):
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
