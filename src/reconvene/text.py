"""Helpers for the text that reconvene shows: short lists, counts, and escaping."""

import itertools
import re
import signal
from collections.abc import Callable, Sequence
from typing import TypeVar

LISTED = 6
MAX_SUMMARY = 200
MAX_LINE = 1000
# Of an exception's message, so many lines are kept at each end. All but the first are cut shorter.
MESSAGE_LINES, MAX_MESSAGE_LINE = 8, 500
TRACEBACK = "Traceback (most recent call last):"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# The codes that colour text, erase a line or move up to a progress bar.
_STYLE_CODES = re.compile(r"\x1b\[[0-9;:]*[mKA]|\x1b\[\?25[hl]")
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])|\r+$", re.MULTILINE)
# Python draws this before each line of an ExceptionGroup.
_GROUP_MARGIN = re.compile(r"^ +\| ", re.MULTILINE)

T = TypeVar("T")


def short_list(items: Sequence[T], name: Callable[[T], str] = str) -> str:
    """Lists the first few items, so that the line stays short in a job of any size."""
    listed = ", ".join(map(name, items[:LISTED]))
    return listed if len(items) <= LISTED else f"{listed} and {len(items) - LISTED} more"


def count(number: int, noun: str) -> str:
    """Returns the number with its noun, as in `1 node` and `2 nodes`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def rank_list(ranks: Sequence[int]) -> str:
    """Lists sorted ranks in ranges, as in `ranks 0-5, 7`."""
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    rest = sum(map(len, runs[LISTED:]))
    listed = f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(spans[:LISTED])}"
    return f"{listed} and {rest} more" if rest else listed


def exception_summary(traceback: str) -> str:
    """Returns the first line of the last exception's message, or of the one that a DataLoader passes on."""
    last = _GROUP_MARGIN.sub("", traceback.rpartition(TRACEBACK)[2])
    line = next(
        (line for line in last.splitlines()[1:] if line[:1].strip()), last.rpartition("\n")[2].strip()
    )
    return line if len(line) <= MAX_SUMMARY else f"{line[:MAX_SUMMARY]}..."


def without_long_messages(text: str) -> str:
    """Cuts the middle out of long lines and of exceptions' long messages, so that the types stay in view."""
    first, *tracebacks = (part.split("\n") for part in text.split(TRACEBACK))
    parts = [[_cut(line, MAX_LINE) for line in first]]
    for lines in tracebacks:
        type_at = next((index for index, line in enumerate(lines) if line[:1].strip()), len(lines))
        head, message = lines[: type_at + 1], lines[type_at + 1 :]
        if (excess := len(message) - 2 * MESSAGE_LINES) > 1:
            message[MESSAGE_LINES:-MESSAGE_LINES] = [f"... {excess} more lines"]
        parts.append(
            [_cut(line, MAX_LINE) for line in head] + [_cut(line, MAX_MESSAGE_LINE) for line in message]
        )
    return TRACEBACK.join("\n".join(lines) for lines in parts)


def traceback_within(limit: int, traceback: str) -> str:
    """Returns at most so many bytes of a traceback. Its messages are cut first, and then its outer frames."""
    traceback = encodable(traceback)
    if len(traceback.encode()) <= limit:
        return traceback
    return without_long_messages(traceback).encode()[-limit:].decode(errors="ignore")


def _cut(line: str, limit: int) -> str:
    if len(data := line.encode(errors="backslashreplace")) <= limit:
        return line
    end = limit // 4
    return (data[: limit - end - 5] + b" ... " + data[-end:]).decode(errors="ignore")


def encodable(text: str) -> str:
    """Escapes the bytes of a path or a command line that are not UTF-8, which JSON cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Escapes control characters, as text from workers and other hosts must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1].replace("\\r", "\\x0d"), text)


def as_shown(text: str) -> str:
    """Returns what a terminal would have shown of a worker's output, without its colours."""
    return printable(_OVERWRITTEN.sub("", _STYLE_CODES.sub("", text)))


def duration(seconds: float) -> str:
    """Returns a time as people say it, as in `3 min 20 s`."""
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if seconds < 60:
        return f"{seconds:.2f} s" if 0 < seconds < 0.995 else f"{seconds:.1f} s"
    return f"{minutes} min {int(seconds % 60)} s" if not hours else f"{hours} h {minutes % 60} min"


def signal_name(signum: int) -> str:
    """Returns a name such as `SIGTERM`, or the number of a signal that has none."""
    return next((each.name for each in signal.Signals if each == signum), f"signal {signum}")
