"""`reconvene COMMAND ...`"""

import os
import signal
import sys

from reconvene import __version__, log
from reconvene.errors import LAUNCHER_FAILED, USAGE, LauncherError, UsageError, signal_status

HELP = """\
usage: reconvene run [flags] SCRIPT [arguments]
       reconvene horovodrun [flags] COMMAND
       reconvene status [--watch] [--json] [--stacks] [JOB]
       reconvene doctor [the flags of run] [SCRIPT]
       reconvene report [--output FILE] [EVENT_LOG]
       reconvene export [--name NAME] CHECKPOINT FILE
       reconvene manifest --image IMAGE [flags] SCRIPT [arguments]
       reconvene serve [--host ADDRESS] [--port PORT]

commands:
  run         start a training job; takes torchrun's flags (see reconvene run --help)
  horovodrun  start a Horovod job; takes horovodrun's flags
  status      show this user's jobs on this machine, or any job by its endpoint
  doctor      check that a job with these flags could run, on every node and link
  report      write a job's timeline as one HTML page
  export      write a checkpoint's weights as safetensors or a torch file
  manifest    write the YAML that runs a job on Kubernetes
  serve       be a stable rendezvous endpoint for jobs whose nodes all come and go
  completion  print the script that completes these in bash and zsh

  --version   print the version
"""


def main(argv: list[str] | None = None) -> int:
    _fill_standard_descriptors()
    if os.getpid() == 1 and (status := _be_init()) is not None:
        return status
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except (UsageError, LauncherError, OSError) as error:
        _complain(str(error))
        return USAGE if isinstance(error, UsageError) else LAUNCHER_FAILED
    except KeyboardInterrupt as error:
        log.swallowed(error)
        return signal_status(signal.SIGINT)


def _be_init() -> int | None:
    """None in the child that is to carry out the command."""
    from reconvene.cli.init_process import fork_command

    exit_code = fork_command()
    if exit_code is None or exit_code >= 0:
        return exit_code
    _complain(f"the launcher was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})")
    return signal_status(-exit_code)


def _complain(text: str) -> None:
    from reconvene.schedulers.kubernetes import leave_termination_message

    print(f"reconvene: {text}", file=sys.stderr)
    leave_termination_message(text)


def _dispatch(argv: list[str]) -> int:
    match argv:
        case ["run", *rest]:
            from reconvene.cli.run import run

            return run(rest)
        case ["horovodrun", *rest]:
            from reconvene.cli.horovodrun import horovodrun

            return horovodrun(rest)
        case ["status", *rest]:
            from reconvene.cli.status import status

            return status(rest)
        case ["doctor", *rest]:
            from reconvene.cli.doctor import doctor

            return doctor(rest)
        case ["report", *rest]:
            from reconvene.cli.report import report

            report(rest)
        case ["export", *rest]:
            from reconvene.cli.export import export

            export(rest)
        case ["manifest", *rest]:
            from reconvene.cli.manifest import manifest

            sys.stdout.write(manifest(rest))
        case ["serve", *rest]:
            from reconvene.cli.serve import serve

            serve(rest)
        case ["completion"]:
            from reconvene.cli.completion import print_completion

            print_completion()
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
