"""`reconvene launch`, which is to `python -m torch.distributed.launch` what `run` is to torchrun."""

import os
from collections.abc import Sequence

from reconvene.cli import run
from reconvene.cli.flags import FLAGS, worker_command
from reconvene.cli.grammar import Flag, FlagParser
from reconvene.config import values
from reconvene.errors import UsageError
from reconvene.ipc.commands import LOCAL_RANK_MACRO

USE_ENV = Flag("use-env", "pass no --local-rank, as under run", parse=values.boolean, from_variable=False)


def main(argv: Sequence[str]) -> int:
    """Runs the job, and returns its exit status."""
    options, words = FlagParser(
        "launch",
        (*FLAGS, USE_ENV),
        "SCRIPT [arguments]",
        "Start a training job, as torch.distributed.launch does: with --local-rank=N as the first argument.",
        "Underscores can replace dashes. The environment variable PET_<FLAG_NAME> gives a flag's default.",
    ).parse(argv, os.environ)
    if not words:
        raise UsageError("no script given; see `reconvene launch --help`")
    if options.no_python and not options.use_env:
        raise UsageError("--no-python needs --use-env, as under torch.distributed.launch")
    if not options.use_env:
        words.insert(1, f"--local-rank={LOCAL_RANK_MACRO}")
    return run.start(options, worker_command(options, words))
