"""`reconvene accelerate launch`, which takes accelerate's flags and files beside our own flags."""

from collections.abc import Sequence

from reconvene.cli import translated
from reconvene.errors import UsageError


def main(argv: Sequence[str]) -> int:
    """Runs the job, and returns its exit status."""
    first = argv[0] if argv else ""
    if first not in ("launch", "-h", "--help"):
        raise UsageError(
            "expected `reconvene accelerate launch`; accelerate's other commands run by themselves"
        )
    return translated.main("accelerate launch", argv[1:] if first == "launch" else argv)
