"""`reconvene COMMAND ...`"""

import os
import signal
import sys

from reconvene import __version__
from reconvene.errors import LAUNCHER_FAILED, USAGE, LauncherError, UsageError, signal_status

HELP = """\
usage: reconvene run [flags] SCRIPT [arguments]
       reconvene horovodrun [flags] COMMAND
       reconvene serve [--host ADDRESS] [--port PORT]

commands:
  run         start a training job; takes torchrun's flags (see reconvene run --help)
  horovodrun  start a Horovod job; takes horovodrun's flags
  serve       be a stable rendezvous endpoint for jobs whose nodes all come and go

  --version   print the version
"""


def main(argv: list[str] | None = None) -> int:
    _fill_standard_descriptors()
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except (UsageError, LauncherError, OSError) as error:
        print(f"reconvene: {error}", file=sys.stderr)
        return USAGE if isinstance(error, UsageError) else LAUNCHER_FAILED
    except KeyboardInterrupt:
        return signal_status(signal.SIGINT)


def _dispatch(argv: list[str]) -> int:
    match argv:
        case ["run", *rest]:
            from reconvene.cli.run import run

            return run(rest)
        case ["horovodrun", *rest]:
            from reconvene.cli.horovodrun import horovodrun

            return horovodrun(rest)
        case ["serve", *rest]:
            from reconvene.cli.serve import serve

            serve(rest)
        case ["--version"]:
            print(f"reconvene {__version__}")
        case ["-h" | "--help" | "help", *_]:
            print(HELP, end="")
        case []:
            raise UsageError("no command given; try `reconvene run SCRIPT` or `reconvene --help`")
        case [unknown, *_]:
            raise UsageError(f"{unknown!r} is not a command; did you mean `reconvene run {unknown} ...`?")
    return 0


def _fill_standard_descriptors() -> None:
    """If one is closed, a socket would take its number and get the workers' output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
