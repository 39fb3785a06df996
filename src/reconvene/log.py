"""The debug log, which torchrun's `LOGLEVEL` turns on in every one of reconvene's processes.

`INFO` shows what the job and its workers are told to do. `DEBUG` adds each message, and each exception that
is swallowed. What a user must see is never logged, but said on the console.
"""

import contextlib
import logging
import os
import traceback
from types import TracebackType

LEVEL_VARIABLE = "LOGLEVEL"
# It starts every line of the log, so that a worker's own last words can be told from it.
PREFIX = "reconvene["

_FORMAT = PREFIX + "%(process)d] %(asctime)s %(levelname)s %(module)s:%(lineno)d %(message)s"
_logger = logging.getLogger("reconvene")


def get_logger(name: str) -> logging.Logger:
    """Returns a module's logger. Getting it here makes sure that `LOGLEVEL` has been applied."""
    return logging.getLogger(name)


def configure() -> None:
    """Applies `LOGLEVEL`, which importing this module has done once."""
    name = os.environ.get(LEVEL_VARIABLE, "").strip().upper()
    level = min(logging.getLevelNamesMapping().get(name, logging.WARNING), logging.WARNING)
    # Not the root logger's level or handlers, which belong to the script.
    _logger.setLevel(level or logging.DEBUG)
    _logger.propagate = level == logging.WARNING
    _logger.handlers = [] if _logger.propagate else [_StandardError()]


def swallowed(error: BaseException, *, stacklevel: int = 2) -> None:
    """Logs an exception that the calling `except` block deals with, and does not pass on.

    The line has its class and where it was raised, but not its text, which may quote a password.
    """
    if _logger.isEnabledFor(logging.DEBUG):
        what = type(error).__name__
        if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
            what += f" ({os.strerror(error.errno)})"
        frames = traceback.walk_tb(error.__traceback__)
        places = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
        _logger.debug(
            "swallowed %s from %s", what, places[-1] if places else "nowhere", stacklevel=stacklevel
        )


class suppress(contextlib.suppress):
    """Works as `contextlib.suppress` does, and logs what it swallows."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if error is None or not super().__exit__(kind, error, trace):
            return False
        swallowed(error, stacklevel=3)
        return True


class _StandardError(logging.Handler):
    """Writes each line at once to descriptor 2, whatever the script has done to `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        line = logging.Formatter(_FORMAT).format(record).encode("unicode_escape")
        with contextlib.suppress(OSError):  # There is nowhere else to say so.
            os.write(2, line + b"\n")


configure()
