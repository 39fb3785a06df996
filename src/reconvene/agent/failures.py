"""Works out how a worker has failed, from its exit code, its files and its last output."""

import asyncio
import json
import re
import signal
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from reconvene import log
from reconvene.agent.output import Output
from reconvene.agent.streams import Stream
from reconvene.agent.worker import Process, Worker, WorkerState
from reconvene.console import STDERR, STDOUT
from reconvene.constants import RECEIVE
from reconvene.diagnosis.classify import ErrorKind, is_symptom, matches
from reconvene.errors import signal_status
from reconvene.ipc.status_file import Caught
from reconvene.ipc.worker_protocol import WorkerRole, WorkerStatus
from reconvene.membership import collectives
from reconvene.membership.collectives import RankLog
from reconvene.membership.model import EXCUSED, STORE_RANK, Failure, FailureKind, Outcome
from reconvene.text import TRACEBACK, exception_summary, traceback_within, without_long_messages

MAX_ERROR_FILE = 1024 * 1024
MAX_DETAIL = 16 * 1024
MAX_LOG_BYTES = 256 * 1024
MAX_TRACE_LINES = 40
LAST_LINES = 12
LAST_LINES_OF_OUTPUT = 4
FLUSH_DEADLINE = 1.0

# A shell's status for a child that was killed.
_KILLED_STATUS = signal_status(signal.SIGKILL)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)
_NOISE = re.compile(rf"\x1b\[[0-9;]*[A-Za-z]|^\[rank\d+\]: |^{re.escape(log.PREFIX)}.*", re.MULTILINE)
_RAISED_CODES = (1, -signal.SIGABRT)
_SYMPTOMS = (FailureKind.PEER_LOSS, FailureKind.TIMEOUT, FailureKind.MISMATCH)
# Their sizes may differ by rank, so no comparison of the ranks' calls shows a mistake.
_UNEVEN_CALL = re.compile(rf"\t({RECEIVE}|all_to_all)\t")
_SYNTAX_ERROR = re.compile(r'  File ".*", line \d+')
_CHAINED = ("During handling of the above", "The above exception was the direct")


@dataclass(frozen=True)
class _Evidence:
    """What a process that has ended has left behind."""

    exit_code: int
    traceback: str
    """The first that its error file, its status file or its standard error has."""
    was_only_logged: bool
    """Whether the script had got past that exception's handler when it exited."""
    handled: str
    """The exception, if any, with which it had left its peers or begun to wait for them."""
    has_error_file: bool
    stderr: list[str]
    earlier_output: list[str]
    """Its last lines before the traceback."""
    script_has_ended: bool
    crash_dump: str
    last_call: str
    """Its last collective, as the status file has it."""

    @property
    def may_have_raised(self) -> bool:
        """Tells whether it has ended as an exception of Python or C++ ends a process."""
        return self.exit_code in _RAISED_CODES or (self.exit_code > 0 and bool(self.traceback))

    @property
    def last_words(self) -> str:
        """Returns its traceback, or else the end of its standard error."""
        return self.traceback or "\n".join(self.stderr[-LAST_LINES:])


async def describe(process: Process, exit_code: int, output: Output, memory: str | None) -> Failure:
    """Describes a process that has failed, as soon as it has ended.

    `memory` is None unless the kernel has just killed a process here for lack of memory.
    """
    was_interrupted = process.state is WorkerState.INTERRUPTED
    found = await _gather(process, exit_code, output)
    status = (isinstance(process, Worker) and process.status) or WorkerStatus()
    kind, traceback = _kind(found, process, memory), found.traceback
    is_unclear = not status.raised and _is_unclear(found, process)
    if kind in _SYMPTOMS and found.handled and not is_symptom(found.handled):
        # It has raised, and then failed in a barrier on its way out.
        kind, traceback, is_unclear = FailureKind.RAISED, found.handled, True
    elif kind in _SYMPTOMS and status.raised:  # The worker has reported this error as its own.
        kind = FailureKind.RAISED if traceback else FailureKind.EXIT
    summary = (memory or "") if kind is FailureKind.OUT_OF_MEMORY else exception_summary(traceback)
    maybe_consequence = process.rank == STORE_RANK or kind in _SYMPTOMS or is_unclear
    # A worker that dies of its interruption belongs to the incident that ended its generation.
    is_excused = was_interrupted and (maybe_consequence or bool(process.killed_for) or exit_code == 0)
    is_expendable = status.role is WorkerRole.HELPER and status.progressed
    return Failure(
        rank=process.rank,
        local_rank=process.local_rank,
        host=socket.gethostname(),
        pid=process.child.pid,
        exit_code=exit_code,
        detail=shortened(traceback or f"{found.last_words}\n{found.crash_dump}".strip()),
        output=shortened("\n".join(found.earlier_output)),
        kind=kind,
        summary=summary,
        error_file=process.error_file.encode(errors="replace").decode() if found.has_error_file else "",
        maybe_consequence=maybe_consequence,
        attempt=EXCUSED if is_excused or is_expendable else process.attempt,
        killed_for=process.killed_for,
        expendable=is_expendable,
        was_signalled=exit_code == -signal.SIGTERM or (isinstance(process, Worker) and process.was_signalled),
        is_fatal=status.raised and status.is_fatal,
    )


def _is_unclear(found: _Evidence, process: Process) -> bool:
    """Tells whether a process without a traceback may have ended for the loss of a peer."""
    if found.traceback or not found.may_have_raised:
        return False
    # Of what goes to a terminal we have only what Python has written, and not why C++ has aborted.
    is_unreadable = not process.stderr and (found.exit_code < 0 or not found.script_has_ended)
    return is_unreadable or matches(found.last_words, ErrorKind.BROKEN_CONNECTION)


def _kind(found: _Evidence, process: Process, memory: str | None) -> FailureKind:
    """Decides which kind of failure the evidence shows. The first rule that fits wins."""
    code, all_text = found.exit_code, found.traceback or "\n".join(found.stderr)
    was_killed = code in (-signal.SIGKILL, _KILLED_STATUS) or matches(found.traceback, ErrorKind.CHILD_KILLED)
    if process.killed_for:
        return FailureKind.EXIT
    if memory is not None and was_killed:
        return FailureKind.OUT_OF_MEMORY
    # After the message of a C++ exception come many lines of frames.
    if found.may_have_raised and is_symptom(all_text if code < 0 else found.last_words):
        return _symptom(all_text)
    if found.traceback and not found.was_only_logged:
        return FailureKind.RAISED
    # Gloo's own thread, which has no Python stack, aborts at too large a message. It says so on the terminal.
    is_unexplained = code == -signal.SIGABRT and not (process.stderr or found.crash_dump)
    if is_unexplained and not found.script_has_ended and _UNEVEN_CALL.search(found.last_call):
        return FailureKind.MISMATCH
    if -code in _CRASHES:
        return FailureKind.ABORT_AT_EXIT if found.script_has_ended else FailureKind.CRASH
    return FailureKind.EXIT


def _symptom(text: str) -> FailureKind:
    if matches(text, ErrorKind.UNEQUAL_SIZES):
        return FailureKind.MISMATCH
    return FailureKind.TIMEOUT if matches(text, ErrorKind.PEER_TIMEOUT) else FailureKind.PEER_LOSS


async def _gather(process: Process, exit_code: int, output: Output) -> _Evidence:
    has_ended, noted, crash_dump, last_call, stdout = False, "", "", "", None
    caught, handled, on_terminal = Caught(), "", {STDOUT: b"", STDERR: b""}
    if isinstance(process, Worker):  # Before any wait, after which its file may be closed.
        file, stdout = process.status_file, process.stdout
        has_ended, noted, crash_dump = file.has_ended, file.trace, file.crash
        caught, handled = file.caught, file.handled_exception
        last_call = file.last_collective
        on_terminal = {which: file.terminal_output(which) for which in on_terminal}
    if streams := [stream for stream in (stdout, process.stderr) if stream]:
        with log.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_DEADLINE):
                await output.flushed(*streams)
    stderr = _last_lines(process.stderr, on_terminal[STDERR])
    before, printed = _split_at_traceback(stderr)
    recorded = recorded_error(process.error_file)
    traceback, logged = recorded or noted, ""
    if exit_code > 0 and not traceback:
        traceback, logged = (caught.traceback if caught.led_to_exit else "") or handled, caught.traceback
    if not (traceback or logged or has_ended) and exit_code in _RAISED_CODES:
        traceback = printed
    was_only_logged, traceback = bool(logged and not traceback), traceback or logged
    earlier = _last_lines(stdout, on_terminal[STDOUT])[-LAST_LINES_OF_OUTPUT:]
    if traceback:
        # A handler that prints no traceback may say in its own words what is wrong.
        is_unprinted = not printed and exception_summary(traceback) not in stderr and not (recorded or noted)
        earlier += (stderr if is_unprinted else before)[-LAST_LINES_OF_OUTPUT:]
    crash_dump = crash_dump if -exit_code in _CRASHES else ""
    return _Evidence(
        exit_code,
        traceback,
        was_only_logged,
        handled,
        bool(recorded),
        stderr,
        earlier,
        has_ended,
        crash_dump,
        last_call,
    )


def _last_lines(stream: Stream | None, on_terminal: bytes) -> list[str]:
    text = _NOISE.sub("", (stream.tail if stream else on_terminal).decode(errors="replace"))
    return [line for line in text.splitlines() if line.strip()]


def of_connection(worker: Process, error: str) -> Failure:
    """Describes a worker that has lost a peer with this error, and lives on."""
    return Failure(
        rank=worker.rank,
        local_rank=worker.local_rank,
        host=socket.gethostname(),
        pid=worker.child.pid,
        exit_code=1,
        detail=shortened(error),
        kind=_symptom(error),
        maybe_consequence=True,
        attempt=worker.attempt,
        alive=True,
    )


def collectives_of(workers: Iterable[Worker]) -> tuple[RankLog, ...]:
    """Returns the collectives that these workers have lately begun, as far as one message has room."""
    logs, room = [], MAX_LOG_BYTES
    for worker in workers:
        if records := worker.status_file.collectives:
            packed = collectives.pack(records)
            if (room := room - len(packed)) < 0:
                break
            logs.append(
                RankLog(worker.rank, worker.local_rank, socket.gethostname(), worker.child.pid, packed)
            )
    return tuple(logs)


def shortened(text: str) -> str:
    """Cuts the middle out of a long text, as a traceback has the most to say at its two ends."""
    lines = without_long_messages(text).splitlines()
    if (excess := len(lines) - MAX_TRACE_LINES) > 1:
        start = MAX_TRACE_LINES // 4
        lines[start : start + excess] = [f"  ... {excess} more lines"]
    return "\n".join(lines)[-MAX_DETAIL:]


def _split_at_traceback(lines: list[str]) -> tuple[list[str], str]:
    """Returns the lines before the last traceback, and that with those that it is chained to."""
    starts = [
        index
        for index, line in enumerate(lines)
        if line.startswith(TRACEBACK) and not (index and lines[index - 1].startswith(_CHAINED))
    ]
    starts = starts or [index for index, line in enumerate(lines) if _SYNTAX_ERROR.fullmatch(line)]
    return (lines[: starts[-1]], "\n".join(lines[starts[-1] :])) if starts else ([], "")


def recorded_error(path: str) -> str:
    """Returns what torch's `@record` wrote, or nothing. It is not written atomically, so it may be cut."""
    match _read(path):
        case {"message": {"extraInfo": {"py_callstack": str(text)}}} if text:
            pass
        case {"message": {"message": str(text)} | str(text)}:
            pass
        case _:
            return ""
    return traceback_within(MAX_DETAIL, text).rstrip()


def write_error_file(path: str, outcome: Outcome, host: str) -> None:
    """Writes the job's cause in `@record`'s format, for whatever runs the agent."""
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
