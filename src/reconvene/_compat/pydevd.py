"""How pydevd, the debugger inside debugpy and PyCharm, follows child processes.

It rewrites the command line of each Python that a debugged process starts. Workers are started by the reaper,
between a fork and an exec that pydevd cannot follow. So the agent asks for the rewritten command line itself.
"""

import os
import sys

from reconvene._compat import available

_PATCHED = ("fork", "execve", "execvpe")


def followed(argv: list[str]) -> list[str]:
    """Returns the command line with which this process's debugger, if any, attaches to a child."""
    patches = sys.modules.get("_pydev_bundle.pydev_monkey")
    # Without the option to debug subprocesses, pydevd leaves `os.execve` alone, or only has it warn.
    if patches is None or os.execve.__name__ != "new_execve":
        return argv
    if not available(patches, "patch_args", otherwise="the debugger does not attach to the workers"):
        return argv
    return list(patches.patch_args(argv))


def stop_following() -> None:
    """Keeps a debugger of this process away from its children."""
    for name in _PATCHED:
        setattr(os, name, getattr(os, f"original_{name}", getattr(os, name)))
