"""The process in which a launcher's own code runs, up to the moment when it would start something."""

import gc
import importlib
import os
import signal
import sys

from reconvene import log
from reconvene._compat import UnsupportedRelease
from reconvene.errors import UsageError
from reconvene.ipc import framing
from reconvene.translation.protocol import HelpShown, NotTranslated, Translate, TranslationReply


def main(descriptor: int) -> None:
    """Reads a request from standard input, writes the reply to the descriptor, and exits."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # Searching the libraries for garbage would take a fifth of this process's time.
    reply = answer(framing.decode(sys.stdin.buffer.read(), Translate))
    with open(descriptor, "wb") as file:
        file.write(framing.encode(reply))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # The job would wait a second for torch to be taken apart.


def answer(request: Translate) -> TranslationReply:
    """Runs the launcher that the request names. It leaves this process fit for nothing else."""
    # These are defaults of our flags. torchrun's parser would make them look like the launcher's settings.
    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    inherited = dict(os.environ)
    try:
        reply: TranslationReply = importlib.import_module(f"{__package__}.{request.launcher}").translate(
            request, inherited
        )
    except (UsageError, UnsupportedRelease) as error:
        return NotTranslated(str(error))
    except SystemExit as error:
        if error.code:
            raise
        return HelpShown()
    except Exception as error:  # The launchers refuse settings with errors of any class.
        log.swallowed(error)
        return NotTranslated(f"{request.launcher} stops with {type(error).__name__}: {error}")
    return reply
