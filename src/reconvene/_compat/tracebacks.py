"""Python's frames, and tracebacks as the interpreter itself shows them."""

import contextlib
import io
import sys
import threading
import traceback
from typing import TextIO

from reconvene._compat import require

require(sys, "_getframe", feature="reconvene")

# Returns the frame so many calls up from its caller's.
frame = sys._getframe


def formatted(error: BaseException) -> str:
    """Returns an exception's traceback. Before Python 3.12, only the interpreter adds "Did you mean"."""
    text = "".join(traceback.format_exception(error))
    if sys.version_info < (3, 12) and isinstance(error, AttributeError | NameError):
        with contextlib.redirect_stderr(_OwnThreadsOutput(sys.stderr)) as output:
            sys.__excepthook__(type(error), error, error.__traceback__)
        return output.getvalue() or text
    return text


class _OwnThreadsOutput(io.StringIO):
    """Keeps what the thread that made it writes, and passes other threads' output on."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return super().write(text) if threading.get_ident() == self._thread else self._stream.write(text)
