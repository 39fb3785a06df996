"""The script or program to run, checked before anything starts."""

import argparse
import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder

from reconvene.agent.config import Command, Form
from reconvene.errors import UsageError


def command(words: list[str], options: argparse.Namespace, variables: Mapping[str, str]) -> Command:
    if not words:
        raise UsageError("no script given; usage: reconvene run [flags] SCRIPT [arguments]")
    target, *arguments = words
    python = variables.get("PYTHON_EXEC") or sys.executable
    if options.run_path:
        form, python = Form.RUN_PATH, sys.executable
    elif options.no_python and options.module:
        raise UsageError("--module runs Python, so it cannot go with --no-python")
    else:
        form = Form.PROGRAM if options.no_python else Form.MODULE if options.module else Form.SCRIPT

    if form is Form.PROGRAM:
        _check_program(target, "--no-python")
    else:
        _check_program(python, "PYTHON_EXEC")
    if form in (Form.SCRIPT, Form.RUN_PATH):
        _check_script(target)
    elif form is Form.MODULE and python == sys.executable and not _module_exists(target):
        hint = "; -m takes a module's name, not a file's" if target.endswith(".py") else ""
        raise UsageError(f"no module named {target!r}{hint}")
    return Command(target, tuple(arguments), form, python)


def _check_script(path: str) -> None:
    file = os.path.join(path, "__main__.py") if os.path.isdir(path) else path
    if not os.path.exists(file):
        hint = "; to run a program, pass --no-python" if shutil.which(path) else ""
        raise UsageError(f"cannot find the script {file!r} (looked from {os.getcwd()}){hint}")
    if not os.access(file, os.R_OK):
        raise UsageError(f"cannot read the script {file!r}: permission denied")


def _check_program(name: str, source: str) -> None:
    if not shutil.which(name):
        if not os.path.isfile(name):
            raise UsageError(f"{source}: cannot find the program {name!r}")
        mend = f"write ./{name}" if os.access(name, os.X_OK) else "make it executable with chmod +x"
        raise UsageError(f"{source}: cannot run {name!r}; {mend}")


def _module_exists(name: str) -> bool:
    """Without importing its packages."""
    top, *parts = name.split(".")
    if not top or (name.endswith(".py") and os.path.isfile(name)):
        return False
    spec = PathFinder.find_spec(top, [os.getcwd()])
    if spec is None or not spec.has_location:
        # A package that is installed, or spread over several folders, may have its own ways.
        return spec is not None or top in sys.modules or importlib.util.find_spec(top) is not None
    for part in parts:
        if not (spec := PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))):
            return False
    return True
