"""`reconvene report`, which makes an HTML page of an event log."""

import sys
from collections.abc import Sequence
from pathlib import Path

from reconvene import log
from reconvene.cli.grammar import Parser
from reconvene.diagnosis import event_log, timeline
from reconvene.diagnosis.page import page
from reconvene.errors import UsageError
from reconvene.text import count, printable


def main(argv: Sequence[str]) -> int:
    """Writes the page. Raises UsageError if there is no such log, or nowhere to write."""
    parser = Parser(prog="reconvene report", description="Write a job's timeline as one HTML page.")
    parser.add_argument(
        "log", nargs="?", help="an event log, a --log-dir or a job's id or script (default: your latest job)"
    )
    parser.add_argument("-o", "--output", default="report.html", help="- for stdout (default: %(default)s)")
    options = parser.parse_args(argv)
    source = _find(options.log)
    header, events, unreadable = event_log.read(source)
    history = timeline.build_timeline(header, events)
    history.unreadable = unreadable
    if options.output == "-":
        sys.stdout.buffer.write(page(history))
        return 0
    output = Path(options.output)
    try:
        if output.exists() and output.samefile(source):
            raise UsageError(f"--output={output} is the event log itself")
        output.write_bytes(page(history))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    skipped = f", without {count(unreadable, 'unreadable line')}" if unreadable else ""
    print(printable(f"reconvene: wrote {output} from {source}{skipped}"), file=sys.stderr)
    return 0


def _find(wanted: str | None) -> Path:
    """Returns the latest event log that a path, a job's id or a script's name stands for."""
    path = Path(wanted or "")
    if wanted and path.is_dir():
        found = [*path.glob("*.jsonl"), *path.glob(f"*/{event_log.NAME}")]
        if not (found := [each for each in found if each.is_file()]):
            raise UsageError(f"there is no event log in {path}")
        return max(found, key=lambda each: each.stat().st_mtime)
    if wanted and path.exists() and path.suffix != ".py":
        return path
    for each in reversed(event_log.recent_logs()):
        if each.exists() and (not wanted or wanted in _names_of(each)):
            return each
    what = f"{wanted!r} is no event log, and no job with that id or script has" if wanted else "no job has"
    raise UsageError(
        f"{what} left an event log in {event_log.state_directory()}; give a log, or a job's --log-dir"
    )


def _names_of(path: Path) -> tuple[str, ...]:
    with log.suppress(UsageError):
        header = event_log.read(path)[0]
        return header.job, header.script, Path(header.script).name
    return ()
