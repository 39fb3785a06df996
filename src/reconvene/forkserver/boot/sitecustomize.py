"""Gives a worker its hooks, or turns it into the fork server, just before Python would run the script.

The agent puts this folder first on PYTHONPATH, and this takes it off again. Of a fork server, only a forked
worker returns from this import, and the interpreter then runs the script itself. That is why `__main__`,
tracebacks, exit codes and shutdown need no imitation.

A wrapper may start any release of Python 3, so this file has no newer syntax.
"""

import os
import site
import sys

TYPE_CHECKING = False  # Importing `typing` could hide a module of the user's.
if TYPE_CHECKING:
    from typing import Any

_OLDEST = (3, 11)
_HERE = os.path.normpath(os.path.dirname(__file__))
# The spellings of this folder that say what PYTHONPATH was before.
_UNSET, _EMPTY = os.path.join(_HERE, os.curdir), os.path.join(_HERE, "")


def _restore_python_path() -> None:
    """Undoes `ipc.commands.boot_path`, also where a wrapper has since added to the variable."""
    found = os.environ.get("PYTHONPATH", "")
    entries = found.split(os.pathsep)
    # Where the agent found none, a wrapper's `$PYTHONPATH:src` would have named the working folder.
    names_working_folder = len(entries) > 1 and any(each in (_UNSET, _EMPTY) for each in entries)
    rest = ["" if each in (_UNSET, _EMPTY) else each for each in entries if each != _HERE]
    os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    if found == _UNSET:
        del os.environ["PYTHONPATH"]
    place = sys.path.index(_HERE)
    sys.path[place : place + 1] = [os.getcwd()] if names_working_folder else []
    sys.path_importer_cache.pop(_HERE, None)


def _run_users_customizations() -> None:
    del sys.modules[__name__]
    site.execsitecustomize()
    if site.ENABLE_USER_SITE:
        site.execusercustomize()


def _imported(name: str) -> "Any":
    """Imports one of our modules, also in an interpreter that lacks reconvene."""
    sys.path.append(os.path.normpath(os.path.join(_HERE, *[os.pardir] * 3)))
    try:
        __import__(name)
    finally:
        sys.path.pop()
    return sys.modules[name]


def _run_fork_server() -> None:
    try:
        _restore_python_path()
        before = set(sys.modules)
        import random

        ours, state = set(sys.modules) - before, random.getstate()
        _run_users_customizations()
        loaded_by_python, has_used_random = set(sys.modules) - ours, state != random.getstate()
        _imported("reconvene.forkserver.server").main(loaded_by_python, has_used_random)
    except BaseException:
        # Python would report this and go on to run the script, in a process that is no worker.
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _start_cold() -> None:
    _restore_python_path()
    _run_users_customizations()
    if sys.version_info < _OLDEST or sys.implementation.name != "cpython":
        return
    loaded_by_python = set(sys.modules)
    try:
        _imported("reconvene.forkserver.cold").main(loaded_by_python)
    except Exception:
        # Another interpreter may lack a module that we need. Its script then runs without the hooks.
        for name in set(sys.modules) - loaded_by_python:
            del sys.modules[name]


if os.environ.pop("RECONVENE_FORK_SERVER", ""):
    _run_fork_server()
else:
    _start_cold()
if __name__ not in sys.modules:
    raise ModuleNotFoundError(name=__name__)  # Python takes this to mean that there is none.
