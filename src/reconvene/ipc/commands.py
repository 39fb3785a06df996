"""The command lines with which reconvene starts its own processes, and the user's."""

import os
import sys
from collections.abc import Callable, Iterable

import reconvene

# A folder whose files have come from the launching machine, and whose new files go back there.
TRANSFER_VARIABLE = "RECONVENE_TRANSFER_FOLDER"
# Has the boot folder's `sitecustomize` turn Python into the fork server.
FORK_SERVER_VARIABLE = "RECONVENE_FORK_SERVER"
LOCAL_RANK_MACRO = "${local_rank}"

_BOOT = os.path.normpath(os.path.join(reconvene.__path__[0], "forkserver", "boot"))


def python_command(function: Callable[..., object], *arguments: int) -> list[str]:
    """Returns a command that calls one of our functions in a new interpreter.

    It finds reconvene where this process did, and imports nothing from the working folder.
    """
    root, name = os.path.dirname(reconvene.__path__[0]), function.__name__
    call = f"from {function.__module__} import {name}; {name}({', '.join(map(repr, arguments))})"
    return [sys.executable, "-P", "-c", f"import sys; sys.path.append({root!r}); {call}"]


def boot_path(users_path: str | None) -> str:
    """Returns a PYTHONPATH with which Python runs our `sitecustomize`, which then restores the user's."""
    if users_path:
        return _BOOT + os.pathsep + users_path
    return os.path.join(_BOOT, os.curdir if users_path is None else "")


def with_local_rank(arguments: Iterable[str], local_rank: int) -> list[str]:
    """Fills in torchrun's `${local_rank}`."""
    return [argument.replace(LOCAL_RANK_MACRO, str(local_rank)) for argument in arguments]
