"""A digest of what a job runs, which nodes with no shared home make their key from."""

import functools
import hashlib
import inspect
import itertools
import os
import shutil
import sys
from collections.abc import Callable

from reconvene import log
from reconvene.config.command import module_spec
from reconvene.spec import Command, CommandKind

MAX_READ = 16 * 1024 * 1024
SCRIPT_ENDINGS = (".py", ".sh")


def of_command(command: Command) -> str:
    """Returns the digest of a command's script, or nothing if that cannot be read.

    Arguments and paths play no part, as they may differ between nodes.
    """
    if command.digest:
        return command.digest
    if command.kind is CommandKind.MODULE:
        return _of_module(command.target)
    if command.kind is not CommandKind.PROGRAM:
        return _of_file(command.target)
    # A program such as python, bash or a profiler is everyone's. The script that it is given is the user's.
    program = shutil.which(command.target) or command.target
    if not program.endswith(SCRIPT_ENDINGS):
        for before, word in itertools.pairwise((program, *command.arguments)):
            if word.endswith(SCRIPT_ENDINGS) and (digest := _of_file(word)):
                return digest
            if before == "-m" and (digest := _of_module(word)):
                return digest
    return _of_file(program)


def of_function(function: Callable[..., object]) -> str:
    """Returns the digest of the file that defines a function, or in a notebook that of its code."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    if digest := _of_file(file or ""):
        return digest
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return ""
    # Other constants are shown with an address, or in an order that differs between processes.
    constants = [each for each in code.co_consts if isinstance(each, str | bytes | int | float)]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _of_module(name: str) -> str:
    spec = module_spec(name)
    return _of_file(spec.origin or "") if spec else ""


def _of_file(path: str) -> str:
    if os.path.isdir(path):
        path = os.path.join(path, "__main__.py")
    if not os.path.isfile(path):  # Reading a pipe would take the script from the workers.
        return ""
    with log.suppress(OSError), open(path, "rb") as file:
        contents = file.read(MAX_READ)
        # An installer writes its own host's interpreter into the first line.
        return hashlib.sha256(contents.partition(b"\n")[2] if contents[:2] == b"#!" else contents).hexdigest()
    return ""
