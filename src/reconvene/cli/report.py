"""`reconvene report`, which makes an HTML page of a job's event logs."""

import sys
from collections.abc import Sequence
from pathlib import Path

from reconvene.cli.grammar import Parser
from reconvene.diagnosis import log_search, merging
from reconvene.diagnosis.account import Account
from reconvene.diagnosis.page import page
from reconvene.diagnosis.timeline import build_timeline
from reconvene.errors import UsageError
from reconvene.text import count, printable


def main(argv: Sequence[str]) -> int:
    """Writes the page. Raises UsageError if there is no such log, or nowhere to write."""
    parser = Parser(prog="reconvene report", description="Write a job's timeline as one HTML page.")
    parser.add_argument(
        "logs",
        nargs="*",
        metavar="log",
        help="an event log, a --log-dir or a job's id or script; several make one job (default: your latest)",
    )
    parser.add_argument("-o", "--output", default="report.html", help="- for stdout (default: %(default)s)")
    options = parser.parse_intermixed_args(argv)
    logs = log_search.read_job(options.logs)
    header, events, unreadable = merging.merged(list(logs.values()))
    timeline = build_timeline(header, Account(events).until(0.0))
    timeline.logs, timeline.unreadable = len(logs), unreadable
    if options.output == "-":
        sys.stdout.buffer.write(page(timeline))
        return 0
    output = Path(options.output)
    try:
        if output.is_file() and log_search.is_log(output):
            raise UsageError(f"--output={output} is an event log")
        output.write_bytes(page(timeline))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    first, *others = logs
    source = f"{first} and {count(len(others), 'more log')}" if others else first
    skipped = f", without {count(unreadable, 'unreadable line')}" if unreadable else ""
    print(printable(f"reconvene: wrote {output} from {source}{skipped}"), file=sys.stderr)
    return 0
