"""Stops a launcher where it would start a process, and has it read files as people save them."""

import contextlib
import io
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

from reconvene.errors import UsageError

MAX_FILE = 16 * 1024 * 1024


class Intercepted(BaseException):
    """What a launcher was about to start. It is no Exception, so that the launcher does not catch it."""

    def __init__(
        self, argv: Sequence[str], variables: Mapping[str, str], flags: Mapping[str, str] | None = None
    ) -> None:
        self.argv = list(argv)
        self.variables = dict(variables)
        self.torchrun_flags = flags
        """They are None unless it has called torchrun."""

    def words_from(self, script: str) -> list[str]:
        """Returns the script and what follows it."""
        return self.argv[self.argv.index(script) :]


def intercepted(launcher: Callable[[], object], script: str) -> Intercepted:
    """Calls a launcher, and returns the first process that it would start with this script."""
    start_process = subprocess.Popen.__init__

    def stop_at_script(process: Any, args: Any, *more: Any, **keywords: Any) -> None:
        if keywords.get("env") and script in args:
            raise Intercepted(args, keywords["env"])
        start_process(process, args, *more, **keywords)  # It asks programs such as nvidia-smi about the host.

    try:
        with mock.patch.object(subprocess.Popen, "__init__", stop_at_script):
            launcher()
    except Intercepted as start:
        return start
    raise UsageError(f"with these settings the launcher does not start {script} in a way that we know")


def refusing(text: str) -> Callable[..., NoReturn]:
    """Returns a function that raises UsageError with this text."""

    def refuse(*_: object) -> NoReturn:
        raise UsageError(text)

    return refuse


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that were added or changed."""
    return {name: value for name, value in after.items() if before.get(name) != value}


def open_text(path: str, *_: object, **__: object) -> io.StringIO:
    """Opens a user's file, without its byte order mark and with any kind of line ends."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE + 1)
        if len(data) > MAX_FILE:
            raise UsageError(f"{path} is longer than {MAX_FILE} bytes")
        return io.StringIO(data.decode("utf-8-sig"), newline=None)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save it as that") from None


def reading_as_saved(module: ModuleType) -> contextlib.AbstractContextManager[object]:
    """Has a launcher's module open files with `open_text`."""
    return mock.patch.object(module, "open", open_text, create=True)
