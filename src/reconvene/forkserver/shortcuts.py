"""Spares the imports work whose result is known in a cheaper way."""

import inspect
import sys
import types
from typing import Any

from reconvene.forkserver.patches import Patches
from reconvene.forkserver.shared_state import namespace_of


def take(patches: Patches) -> None:
    """Puts the shortcuts in place while the patches last."""
    search = inspect.getmodule

    # torch asks this for each operator that it defines, and `inspect` then resolves every module's path.
    def getmodule(value: Any, *arguments: Any, **keywords: Any) -> types.ModuleType | None:
        if type(value) is types.FrameType:
            module = sys.modules.get(value.f_globals.get("__name__", ""))
            if module is not None and namespace_of(module).get("__file__") == value.f_code.co_filename:
                return module
        return search(value, *arguments, **keywords)

    patches.replace(inspect, "getmodule", getmodule)
