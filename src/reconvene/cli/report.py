"""`reconvene report`: from an event log to a page."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from reconvene.cli.grammar import Parser
from reconvene.errors import UsageError
from reconvene.membership.wording import count, printable
from reconvene.report import event_log, story
from reconvene.report.page import page


def report(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    source = _find(options.log)
    header, events, unreadable = event_log.read(source)
    told = story.tell(header, events)
    told.unreadable = unreadable
    if options.output == "-":
        sys.stdout.buffer.write(page(told))
        return
    output = Path(options.output)
    try:
        if output.exists() and output.samefile(source):
            raise UsageError(f"--output={output} is the event log itself")
        output.write_bytes(page(told))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    skipped = f", without {count(unreadable, 'unreadable line')}" * bool(unreadable)
    print(printable(f"reconvene: wrote {output} from {source}{skipped}"), file=sys.stderr)


def _find(wanted: str | None) -> Path:
    """The latest that fits."""
    path = Path(wanted or "")
    if wanted and path.is_dir():
        found = [*path.glob("*.jsonl"), *path.glob(f"*/{event_log.NAME}")]
        if not (found := [each for each in found if each.is_file()]):
            raise UsageError(f"there is no event log in {path}")
        return max(found, key=lambda each: each.stat().st_mtime)
    if wanted and path.exists() and path.suffix != ".py":
        return path
    for each in reversed(event_log.shelved()):
        if each.exists() and (not wanted or wanted in _names_of(each)):
            return each
    what = f"{wanted!r} is no event log, and no job with that id or script has" if wanted else "no job has"
    raise UsageError(f"{what} left an event log in {event_log.shelf()}; give a log, or a job's --log-dir")


def _names_of(path: Path) -> tuple[str, ...]:
    try:
        header = event_log.read(path)[0]
    except UsageError:
        return ()
    return header.job, header.script, Path(header.script).name


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="reconvene report", description="Write a job's timeline as one HTML page.")
    parser.add_argument(
        "log", nargs="?", help="an event log, a --log-dir or a job's id or script (default: your latest job)"
    )
    parser.add_argument("-o", "--output", default="report.html", help="- for stdout (default: %(default)s)")
    return parser
