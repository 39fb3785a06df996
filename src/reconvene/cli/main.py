"""The `reconvene` program, which hands its arguments to one command."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator

from reconvene import __version__
from reconvene.cli.grammar import Parser
from reconvene.errors import UsageError
from reconvene.schedulers.process import run_command

USAGE = """\
reconvene run [flags] SCRIPT [arguments]
       reconvene accelerate launch [flags] SCRIPT [arguments]
       reconvene deepspeed [flags] SCRIPT [arguments]
       reconvene launch [flags] SCRIPT [arguments]
       reconvene horovodrun [flags] COMMAND
       reconvene status [--watch] [--json] [--stacks] [JOB]
       reconvene cool [SCRIPT]
       reconvene doctor [the flags of run] [SCRIPT]
       reconvene report [--output FILE] [EVENT_LOG]
       reconvene export [--name NAME] CHECKPOINT FILE
       reconvene manifest --image IMAGE [flags] SCRIPT [arguments]
       reconvene serve [--host ADDRESS] [--port PORT]"""
# Each is a module of this package with a `main(argv)`. Only the chosen one is imported, to start quickly.
COMMANDS = {
    "run": "start a training job; takes torchrun's flags (see reconvene run --help)",
    "accelerate": "start a job as `accelerate launch` does; takes its flags and files",
    "deepspeed": "start a job as `deepspeed` does; takes its flags and files",
    "launch": "start a job as torch.distributed.launch does, with --local-rank",
    "horovodrun": "start a Horovod job; takes horovodrun's flags",
    "status": "show this user's jobs on this machine, or any job by its endpoint",
    "cool": "stop the fork servers that --keep-warm has kept",
    "doctor": "check that a job with these flags could run, on every node and link",
    "report": "write a job's timeline as one HTML page",
    "export": "write a checkpoint's weights as safetensors or a torch file",
    "manifest": "write the YAML that runs a job on Kubernetes",
    "serve": "be a stable rendezvous endpoint for jobs whose nodes all come and go",
    "completion": "print the script that completes these in bash and zsh",
}


def main(argv: list[str] | None = None) -> int:
    """Carries out a command line, by default this process's, and returns its exit status."""
    return run_command(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


def _dispatch(argv: list[str]) -> int:
    if not argv:
        raise UsageError("no command given; try `reconvene run SCRIPT` or `reconvene --help`")
    first, *rest = argv
    name = first if first in COMMANDS else _parse(first)
    with _collector_paused():
        command = importlib.import_module(f"{__package__}.{name}")
    status: int = command.main(rest)
    return status


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Keeps the garbage collector from searching what imports make, of which hardly any is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or the next collection would make up for it.
        if was_enabled:
            gc.enable()


def _parse(first: str) -> str:
    """Deals with a first word that may ask for help or the version, and returns the command's name."""
    parser = Parser("reconvene", USAGE, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"reconvene {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND [...]", required=True)
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    try:
        return str(parser.parse_args(["--help" if first == "help" else first]).command)
    except UsageError:
        raise UsageError(f"{first!r} is not a command; did you mean `reconvene run {first} ...`?") from None
