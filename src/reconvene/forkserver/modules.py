"""Finds modules without running them, and tells installed libraries from the user's own code."""

import ast
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

import reconvene
from reconvene import log

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = reconvene.__path__[0] + os.sep


def locate(name: str) -> ModuleSpec | None:
    """Returns where an import would find the module, without importing its packages."""
    package, _, last = name.rpartition(".")
    if package:
        parent = locate(package)
        folders = list(parent.submodule_search_locations or ()) if parent else []
        # Asked by its last part alone, as the finder would import the parent of a namespace package.
        return PathFinder.find_spec(last, folders) if folders else None
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None) or ModuleSpec(name, None, origin="built-in")
    for finder in sys.meta_path:
        if spec := finder.find_spec(name, None):
            return spec
    return None


def is_library(spec: ModuleSpec) -> bool:
    """Tells whether a module is installed. Editable installs and folders on PYTHONPATH are the user's own."""
    if spec.name.partition(".")[0] == "reconvene" or is_ours(str(spec.origin)):
        return True
    places = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or []
    return all(map(is_installed, places))


def is_ours(path: str) -> bool:
    """Tells whether a file is part of reconvene, which counts as a library however it is installed."""
    return path.startswith(_OURS)


def is_installed(path: str) -> bool:
    """Tells whether a file or folder belongs to Python or to an installed library."""
    is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return is_in_site or path.startswith(_STANDARD_LIBRARY)


def beside_script(name: str, folder: str | None = None) -> str | None:
    """Returns the file of the user's module of this name, if the folder or the first of `sys.path` has it."""
    folders = [folder] if folder else sys.path[:1]
    spec = None if name in sys.builtin_module_names else PathFinder.find_spec(name, folders)
    return spec.origin if spec and spec.has_location and not is_library(spec) else None


def first_on_path(script: str | None) -> str:
    """Returns the folder that Python puts first on `sys.path` for a script, or with None for a module."""
    if script is None:
        return os.getcwd()
    return os.path.abspath(script) if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))


def written_at(path: str) -> int:
    """Returns when a file was last written, in nanoseconds, or 0 if it is gone."""
    with log.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0


def version_of(path: str) -> tuple[int, ...]:
    """Returns when a file was last written, its size and its inode, or nothing if it is gone."""
    try:  # `log.suppress` would cost as much as the call, for each of thousands of modules.
        status = os.stat(path)
    except (OSError, ValueError) as error:
        log.swallowed(error)
        return ()
    return status.st_mtime_ns, status.st_size, status.st_ino


def loaded_packages() -> dict[str, int]:
    """Returns the first file of each package that is loaded, except Python's own, with `written_at`."""
    names = {name for name in sys.modules if "." not in name} - sys.stdlib_module_names - {"__main__"}
    files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names)
    return {os.path.abspath(file): written_at(file) for file in files if isinstance(file, str)}


def parse(path: str) -> ast.Module | None:
    """Returns a file's syntax tree, or None if it has none. The worker reports that in Python's words."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return ast.parse(file.read(), path)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        log.swallowed(error)
        return None
