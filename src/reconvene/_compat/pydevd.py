"""How pydevd, the debugger inside debugpy and PyCharm, follows child processes.

It rewrites the command line of each Python that a debugged process starts. Workers are started by the reaper,
between a fork and an exec that pydevd cannot follow. So the agent asks for the rewritten command line itself.
"""

import contextlib
import os
import sys

from reconvene._compat import available

_PATCHES = "_pydev_bundle.pydev_monkey"
_PATCHED = ("fork", "execve", "execvpe")


def is_following() -> bool:
    """Tells whether this process has a debugger that attaches to its children."""
    # Without the option to debug subprocesses, pydevd leaves `os.execve` alone, or only has it warn.
    return _PATCHES in sys.modules and os.execve.__name__ == "new_execve"


def followed(argv: list[str]) -> list[str]:
    """Returns the command line with which this process's debugger, if any, attaches to a child."""
    if not is_following():
        return argv
    patches = sys.modules[_PATCHES]
    if not available(patches, "patch_args", otherwise="the debugger does not attach to the workers"):
        return argv
    return list(patches.patch_args(argv))


def not_following() -> contextlib.AbstractContextManager[object]:
    """Keeps a debugger away from the programs that this thread runs in the block, but for `followed`."""
    patches = sys.modules.get(_PATCHES)
    otherwise = "the debugger also attaches to reconvene's own programs"
    if patches is None or not available(patches, "skip_subprocess_arg_patch", otherwise=otherwise):
        return contextlib.nullcontext()
    skipping: contextlib.AbstractContextManager[object] = patches.skip_subprocess_arg_patch()
    return skipping


def stop_following() -> None:
    """Keeps a debugger of this process away from its children."""
    for name in _PATCHED:
        setattr(os, name, getattr(os, f"original_{name}", getattr(os, name)))
