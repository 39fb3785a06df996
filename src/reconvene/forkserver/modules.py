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
    package, _, _ = name.rpartition(".")
    if package:
        parent = locate(package)
        folders = list(parent.submodule_search_locations or ()) if parent else []
        # Asked by its last part alone, as the finder would import the parent of a namespace package.
        return PathFinder.find_spec(name.rpartition(".")[2], folders) if folders else None
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None) or ModuleSpec(name, None, origin="built-in")
    for finder in sys.meta_path:
        if spec := finder.find_spec(name, None):
            return spec
    return None


def is_library(spec: ModuleSpec) -> bool:
    """Editable installs and plain folders on PYTHONPATH count as the user's own."""
    if spec.name.partition(".")[0] == "reconvene" or str(spec.origin).startswith(_OURS):
        return True
    places = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or []
    return all(
        place.startswith(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(place.split(os.sep))
        for place in places
    )


def parse(path: str | None) -> ast.Module | None:
    """None for anything but readable, valid source. The worker will report that in Python's words."""
    if path is None or not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return ast.parse(file.read(), path)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        log.swallowed(error)
        return None
