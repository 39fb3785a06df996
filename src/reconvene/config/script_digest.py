"""A digest of what a job runs, which nodes with no shared home make their key from."""

import functools
import hashlib
import inspect
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence

from reconvene import log
from reconvene.config.command import module_spec
from reconvene.forkserver.modules import is_installed
from reconvene.spec import Command, CommandKind

MAX_READ = 16 * 1024 * 1024
SCRIPT_ENDINGS = (".py", ".sh")
_INTERPRETER = re.compile(r"python[\d.]*t?|(ba|da|z)?sh|env")
_CODE_FLAG = re.compile(r"-[a-zA-Z]*c")
_SHELL_WORD = re.compile(r"[^\s'\";&|()<>]+")


def of_command(command: Command) -> str:
    """Returns the digest of a command's script, or nothing if that cannot be read.

    Arguments and paths play no part, as they may differ between nodes.
    """
    if command.digest:
        return command.digest
    if command.kind is CommandKind.MODULE:
        return _of_file(_file_of_module(command.target))
    if command.kind is not CommandKind.PROGRAM:
        return _of_file(command.target)
    return _of_program(shutil.which(command.target) or command.target, command.arguments)


def _of_program(program: str, arguments: Sequence[str]) -> str:
    """Returns the digest of the script that a program is given, since python or a profiler is everyone's."""
    if program.endswith(SCRIPT_ENDINGS):
        return _of_file(program)
    code = next((word for flag, word in itertools.pairwise(arguments) if _CODE_FLAG.fullmatch(flag)), "")
    words = itertools.pairwise((program, *arguments, *_SHELL_WORD.findall(code)))
    files = sorted(itertools.starmap(_file_named, words), key=is_installed)
    if not _is_interpreter(program):
        return _of_first([*files, program])
    files += filter(os.path.isfile, itertools.filterfalse(_is_interpreter, arguments))  # With any ending.
    return _of_first(files) or (code and hashlib.sha256(os.fsencode(code.partition(" --")[0])).hexdigest())


def _of_first(paths: Sequence[str]) -> str:
    return next(filter(None, map(_of_file, paths)), "")


def _is_interpreter(program: str) -> bool:
    return bool(_INTERPRETER.fullmatch(os.path.basename(program)))


def _file_named(before: str, word: str) -> str:
    """Returns the script or the module's file that a word of a command names, if any."""
    if word.endswith(SCRIPT_ENDINGS) and before not in ("source", "."):
        return word
    return _file_of_module(word) if before == "-m" else ""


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


def _file_of_module(name: str) -> str:
    spec = module_spec(name)
    return (spec and spec.origin) or ""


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
