"""`reconvene completion`, and the flag that torchrun has for it from 2.14 on."""

from pathlib import Path

from reconvene.cli.grammar import Flag
from reconvene.config import values

PRINT_COMPLETION = Flag(
    "print-completion",
    "print the completion script for bash or zsh, and exit",
    "SHELL",
    values.one_of("bash", "zsh"),
    from_variable=False,
    ours=True,
)


def print_completion() -> None:
    print(Path(__file__).with_suffix(".sh").read_text(), end="")
