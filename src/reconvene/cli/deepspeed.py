"""`reconvene deepspeed`, which takes DeepSpeed's flags and files beside our own flags."""

from collections.abc import Sequence

from reconvene.cli import translated


def main(argv: Sequence[str]) -> int:
    """Runs the job, and returns its exit status."""
    return translated.main("deepspeed", argv)
