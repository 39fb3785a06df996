"""What is known of a worker's failure."""

import asyncio
import json
import re
import signal
import socket
import time
from typing import Any

from reconvene import log
from reconvene.agent.output import Output
from reconvene.agent.streams import Stream
from reconvene.agent.worker import Process, Worker
from reconvene.diagnosis import classify
from reconvene.membership.model import EXCUSED, STORE_RANK, Failure, FailureKind, Outcome
from reconvene.text import TRACEBACK, exception_summary

MAX_ERROR_FILE = 1024 * 1024
MAX_DETAIL = 16 * 1024
MAX_TRACE_LINES = 40
MAX_LINE = 1000
LAST_LINES = 12
LAST_LINES_OF_OUTPUT = 4
FLUSH_DEADLINE = 1.0

# These may as well be about a server that is no peer.
_BROKEN_CONNECTION = re.compile(r"Connection reset by (remote )?peer|Broken pipe")
# A shell's status for a child that was killed, and what a DataLoader or a pool says of one.
_KILLED_STATUS, _KILLED_CHILD = (
    137,
    re.compile(r"killed by signal: Killed|exited unexpectedly|BrokenProcessPool"),
)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)
_NOISE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|^\[rank\d+\]: ", re.MULTILINE)
_SYNTAX_ERROR = re.compile(r'  File ".*", line \d+')
_CHAINED = ("During handling of the above", "The above exception was the direct")


async def describe(
    process: Process, exit_code: int, output: Output, memory: str | None, *, interrupted: bool
) -> Failure:
    """An interrupted worker that dies of it belongs to the incident that ended its generation.

    `memory` is None unless the kernel has just killed a process here for lack of it.
    """
    worker = process if isinstance(process, Worker) else None
    has_ended, noted, crash = (
        (worker.status_file.has_ended, worker.status_file.trace, worker.status_file.crash)
        if worker
        else (False, "", "")
    )
    stdout, stderr = await _tails(output, worker.stdout if worker else None, process.stderr)
    before, printed = _split_at_traceback(stderr)
    recorded = recorded_error(process.error_file)
    may_have_raised = exit_code in (1, -signal.SIGABRT)
    trace = recorded or noted or (printed if may_have_raised and not has_ended else "")
    words = trace or "\n".join(stderr[-LAST_LINES:])
    kind, summary = (
        FailureKind.RAISED if trace else FailureKind.EXIT,
        exception_summary(trace) if trace else "",
    )
    was_killed = exit_code in (-signal.SIGKILL, _KILLED_STATUS) or _KILLED_CHILD.search(trace)
    if process.killed_for:
        kind = FailureKind.EXIT
    elif memory is not None and was_killed:
        kind, summary = FailureKind.OUT_OF_MEMORY, memory
    elif may_have_raised and is_symptom(trace or "\n".join(stderr if exit_code < 0 else [words])):
        kind = (
            FailureKind.TIMEOUT
            if classify.TIMED_OUT.search(trace or "\n".join(stderr))
            else FailureKind.PEER_LOSS
        )
    elif -exit_code in _CRASHES and not trace:
        kind = FailureKind.ABORT_AT_EXIT if has_ended else FailureKind.CRASH
    is_its_own = worker is not None and worker.has_raised
    if is_its_own and kind in (FailureKind.PEER_LOSS, FailureKind.TIMEOUT):
        kind = FailureKind.RAISED if trace else FailureKind.EXIT
    # On a terminal, there may have been words that we cannot read.
    is_unclear = not (trace or process.stderr) or bool(_BROKEN_CONNECTION.search(words))
    is_unclear &= may_have_raised and not is_its_own
    maybe_consequence = (
        process.rank == STORE_RANK or kind in (FailureKind.PEER_LOSS, FailureKind.TIMEOUT) or is_unclear
    )
    excused = interrupted and (maybe_consequence or bool(process.killed_for) or exit_code == 0)
    expendable = worker is not None and worker.is_expendable
    last_lines = [*stdout[-LAST_LINES_OF_OUTPUT:], *(before[-LAST_LINES_OF_OUTPUT:] if trace else ())]
    return Failure(
        rank=process.rank,
        local_rank=process.local_rank,
        host=socket.gethostname(),
        pid=process.child.pid,
        exit_code=exit_code,
        detail=shortened(trace or f"{words}\n{crash * (-exit_code in _CRASHES)}".strip()),
        output=shortened("\n".join(last_lines)),
        kind=kind,
        summary=summary,
        error_file=process.error_file.encode(errors="replace").decode() if recorded else "",
        maybe_consequence=maybe_consequence,
        attempt=EXCUSED if excused or expendable else process.attempt,
        killed_for=process.killed_for,
        expendable=expendable,
        was_signalled=exit_code == -signal.SIGTERM or (worker is not None and worker.was_signalled),
        is_fatal=is_its_own and worker is not None and worker.status is not None and worker.status.is_fatal,
    )


def of_connection(worker: Process, error: str) -> Failure:
    return Failure(
        rank=worker.rank,
        local_rank=worker.local_rank,
        host=socket.gethostname(),
        pid=worker.child.pid,
        exit_code=1,
        detail=shortened(error),
        kind=FailureKind.TIMEOUT if classify.TIMED_OUT.search(error) else FailureKind.PEER_LOSS,
        maybe_consequence=True,
        attempt=worker.attempt,
        alive=True,
    )


def is_symptom(words: str) -> bool:
    """A collective that misses a peer raises or aborts with these."""
    return bool(classify.LOST.search(words) or classify.TIMED_OUT.search(words))


def shortened(text: str) -> str:
    """A traceback has the most to say at its two ends."""
    lines = [line if len(line) <= MAX_LINE else f"...{line[-MAX_LINE:]}" for line in text.splitlines()]
    if (excess := len(lines) - MAX_TRACE_LINES) > 1:
        start = MAX_TRACE_LINES // 4
        lines[start : start + excess] = [f"  ... {excess} more lines"]
    return "\n".join(lines)[-MAX_DETAIL:]


async def _tails(output: Output, *streams: Stream | None) -> list[list[str]]:
    with log.suppress(TimeoutError):
        async with asyncio.timeout(FLUSH_DEADLINE):
            await output.flushed(*filter(None, streams)) if any(streams) else None
    texts = (_NOISE.sub("", each.tail.decode(errors="replace")) if each else "" for each in streams)
    return [[line for line in text.splitlines() if line.strip()] for text in texts]


def _split_at_traceback(lines: list[str]) -> tuple[list[str], str]:
    """At the last one, with those that it is chained to."""
    starts = [
        index
        for index, line in enumerate(lines)
        if line.startswith(TRACEBACK) and not (index and lines[index - 1].startswith(_CHAINED))
    ]
    starts = starts or [index for index, line in enumerate(lines) if _SYNTAX_ERROR.fullmatch(line)]
    return (lines[: starts[-1]], "\n".join(lines[starts[-1] :])) if starts else ([], "")


def recorded_error(path: str) -> str:
    """What torch's `@record` wrote, or nothing. The file is not written atomically, so it may be cut."""
    match _read(path):
        case {"message": {"extraInfo": {"py_callstack": str(text)}}} if text:
            pass
        case {"message": {"message": str(text)} | str(text)}:
            pass
        case _:
            return ""
    return text[-MAX_DETAIL:].encode(errors="replace").decode().rstrip()


def write_error_file(path: str, outcome: Outcome, host: str) -> None:
    """The job's cause in `@record`'s format, for whatever runs the agent."""
    cause = outcome.cause
    record = _read(cause.error_file) if cause and cause.host == host else None
    if not (isinstance(record, dict) and isinstance(record.get("message"), dict)):
        extra = {"py_callstack": cause.detail if cause else "", "timestamp": str(int(time.time()))}
        record = {"message": {"message": str(outcome.reason), "extraInfo": extra}}
    record["message"]["errorCode"] = cause.exit_code if cause else outcome.status
    with open(path, "w") as file:
        json.dump(record, file)


def _read(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return json.loads(file.read(MAX_ERROR_FILE))
    except (OSError, ValueError, RecursionError) as error:
        log.swallowed(error)
        return None
