"""The exit statuses that are our own, and the errors that end a command with one line."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")

USAGE = 2
# Kubeflow retries 128 and above, and signals end at 192.
NEVER_FORMED = 200
NODE_LOST = 201
LAUNCHER_FAILED = 202
HUNG = 203

# Among other settings, or before the host in a URL.
_MAY_HOLD_PASSWORD = re.compile(r"password|:.*@", re.IGNORECASE | re.DOTALL)


class UsageError(Exception):
    """What the user asked for cannot be done as asked. The text names the cause and the fix."""


class LauncherError(Exception):
    """The machine or one of our own processes failed, through no fault of the script."""


COMMAND_ERRORS = (UsageError, LauncherError, OSError)


def checked(parse: Callable[[str], T], source: str, text: str) -> T:
    """Parses the text of a flag or variable. A ValueError becomes a UsageError that names this source."""
    try:
        return parse(text)
    except ValueError as error:
        value = "" if _MAY_HOLD_PASSWORD.search(text) else f"={text[:200]!r}"
        raise UsageError(f"{source}{value}: {error}") from None


def checked_variable(parse: Callable[[str], T], name: str, variables: Mapping[str, str]) -> T | None:
    """Parses an environment variable as `checked` does, or returns None if it is unset or empty."""
    return checked(parse, name, variables[name]) if variables.get(name) else None


def error_status(error: Exception) -> int:
    """Returns the exit status of a command that one of COMMAND_ERRORS has ended."""
    return USAGE if isinstance(error, UsageError) else LAUNCHER_FAILED


def signal_status(signum: int) -> int:
    """Returns the exit status that a shell gives to a process which this signal has ended."""
    return 128 + signum
