"""`reconvene completion`, which prints the script that completes commands and flags."""

from collections.abc import Sequence
from pathlib import Path

from reconvene.cli.grammar import Parser


def main(argv: Sequence[str]) -> int:
    """Prints the script, which is the same for bash and zsh."""
    Parser("reconvene completion", description="Print the completion script.").parse_args(argv)
    print(Path(__file__).with_suffix(".sh").read_text(), end="")
    return 0
