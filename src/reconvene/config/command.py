"""Checks the script or program to run, before anything starts."""

import dataclasses
import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder

from reconvene import log
from reconvene.errors import UsageError
from reconvene.spec import Command, CommandKind


class UnusableProgram(UsageError):
    """The workers' program cannot run. `problem` says why without naming --no-python."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"--no-python: {problem}")
        self.problem = problem


def checked_command(command: Command, variables: Mapping[str, str]) -> Command:
    """Returns the command with this host's interpreter. Raises UsageError if it cannot run here."""
    working_folder()
    target, kind, python = command.target, command.kind, sys.executable
    if kind is not CommandKind.RUN_PATH:
        python = variables.get("PYTHON_EXEC") or python
    if kind is CommandKind.PROGRAM:
        if problem := _problem_with_program(target):
            raise UnusableProgram(problem)
    elif problem := _problem_with_program(python):
        raise UsageError(f"PYTHON_EXEC: {problem}")
    if kind in (CommandKind.SCRIPT, CommandKind.RUN_PATH):
        _check_script(target)
    elif kind is CommandKind.MODULE and python == sys.executable and not module_spec(target):
        hint = "; -m takes a module's name, not a file's" if target.endswith(".py") else ""
        raise UsageError(f"no module named {target!r} to run{hint}")
    return dataclasses.replace(command, python=python)


def working_folder() -> str:
    """Returns the current directory. Raises UsageError if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working directory no longer exists") from None


def _check_script(path: str) -> None:
    file = os.path.join(path, "__main__.py") if os.path.isdir(path) else path
    if not os.path.exists(file):
        hint = "; to run a program, pass --no-python" if shutil.which(path) else ""
        raise UsageError(f"cannot find the script {file!r} (looked from {os.getcwd()}){hint}")
    if not os.access(file, os.R_OK):
        raise UsageError(f"cannot read the script {file!r}: permission denied")


def _problem_with_program(name: str) -> str | None:
    if path := shutil.which(name):
        problem = _problem_with_first_line(path)
    elif os.path.isfile(name):
        problem = f"write ./{name}" if os.access(name, os.X_OK) else "make it executable with chmod +x"
    else:
        return f"cannot find the program {name!r}"
    return f"cannot run {name!r}; {problem}" if problem else None


def _problem_with_first_line(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError as error:
        log.swallowed(error)
        return None  # A program can be executable without being readable.
    if not start.startswith(b"#!"):
        return None if b"\0" in start else "its first line must name its interpreter, as in #!/bin/sh"
    line = start[2:].partition(b"\n")[0]
    if line.endswith(b"\r"):
        return "it has Windows line ends"
    interpreter = os.fsdecode((line.split() or [b""])[0])
    return None if os.path.exists(interpreter) else f"its interpreter {interpreter!r} does not exist"


def module_spec(name: str) -> ModuleSpec | None:
    """Returns what `python -m` would run, without importing its packages. It may have no file."""
    top, *parts = name.split(".")
    if not top or (name.endswith(".py") and os.path.isfile(name)):
        return None
    spec = PathFinder.find_spec(top, [os.getcwd()])
    if (spec is None or not spec.has_location) and top != "__main__":
        spec = importlib.util.find_spec(top) or spec
    for part in (*parts, "__main__"):
        if spec is None or spec.submodule_search_locations is None:
            return spec if part == "__main__" else None
        found = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        if not (found or spec.has_location) and importlib.util.find_spec(top):
            return spec  # An installed namespace package may have finders of its own.
        spec = found
    return spec
