"""What is known of a worker's failure, and how the job's end is told."""

import asyncio
import contextlib
import json
import re
import signal
import socket
import textwrap
import time
from typing import Any

from reconvene.agent.output import Output
from reconvene.agent.streams import Stream
from reconvene.agent.worker import Process, Worker
from reconvene.membership.model import EXCUSED, STORE_RANK, Failure, Outcome
from reconvene.membership.wording import some

MAX_ERROR_FILE = 1024 * 1024
MAX_DETAIL = 16 * 1024
LAST_LINES = 12
FLUSH_DEADLINE = 1.0

_PEER_LOSS = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|remote process exit"
    r"|ncclRemoteError|gloo::IoException|gloo/transport|Connection was likely closed|workers have changed"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


async def describe(process: Process, exit_code: int, output: Output, *, interrupted: bool) -> Failure:
    """An interrupted worker that dies of it belongs to the incident that ended its generation."""
    printed = await last_lines(output, process.stderr) if process.stderr else None
    recorded = recorded_error(process.error_file)
    maybe_consequence = process.rank == STORE_RANK or may_follow_from_a_peer(exit_code, recorded or printed)
    if isinstance(process, Worker) and process.status and process.status.raised:
        maybe_consequence = False
    excused = interrupted and (maybe_consequence or bool(process.killed_for) or exit_code == 0)
    expendable = isinstance(process, Worker) and process.is_expendable
    return Failure(
        rank=process.rank,
        local_rank=process.local_rank,
        host=socket.gethostname(),
        pid=process.child.pid,
        exit_code=exit_code,
        detail=recorded or printed or "",
        error_file=process.error_file.encode(errors="replace").decode() if recorded else "",
        maybe_consequence=maybe_consequence,
        attempt=EXCUSED if excused or expendable else process.attempt,
        killed_for=process.killed_for,
        expendable=expendable,
    )


def of_connection(worker: Process, error: str) -> Failure:
    return Failure(
        rank=worker.rank,
        local_rank=worker.local_rank,
        host=socket.gethostname(),
        pid=worker.child.pid,
        exit_code=1,
        detail=error[-MAX_DETAIL:],
        maybe_consequence=True,
        attempt=worker.attempt,
        alive=True,
    )


async def last_lines(output: Output, stream: Stream) -> str:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FLUSH_DEADLINE):
            await output.flushed(stream)
    text = _COLOUR.sub("", stream.tail.decode(errors="replace"))
    return "\n".join([line for line in text.splitlines() if line.strip()][-LAST_LINES:])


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


def may_follow_from_a_peer(exit_code: int, detail: str | None) -> bool:
    """A collective that loses a peer raises or aborts. With no output to read, we cannot rule that out."""
    return exit_code in (1, -signal.SIGABRT) and (detail is None or bool(_PEER_LOSS.search(detail)))


def summary(name: str, outcome: Outcome, log_folder: str | None) -> str:
    if not outcome.cause:
        return outcome.reason
    lines = [f"{name} FAILED: {outcome.reason}"]
    if outcome.cause.detail:
        lines.append(textwrap.indent(outcome.cause.detail, "  | ", lambda _: True))
    if outcome.cause.error_file:
        lines.append(f"  error file on {outcome.cause.host}: {outcome.cause.error_file}")
    if outcome.consequences:
        lines.append(f"  also failed: rank {some(outcome.consequences)}")
    if log_folder:
        lines.append(f"  this node's logs: {log_folder}")
    return "\n".join(lines)


def write_error_file(path: str, outcome: Outcome, host: str) -> None:
    """The job's cause in `@record`'s format, for whatever runs the agent."""
    cause = outcome.cause
    record = _read(cause.error_file) if cause and cause.host == host else None
    if not (isinstance(record, dict) and isinstance(record.get("message"), dict)):
        extra = {"py_callstack": cause.detail if cause else "", "timestamp": str(int(time.time()))}
        record = {"message": {"message": outcome.reason, "extraInfo": extra}}
    record["message"]["errorCode"] = cause.exit_code if cause else outcome.status
    with open(path, "w") as file:
        json.dump(record, file)


def _read(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return json.loads(file.read(MAX_ERROR_FILE))
    except (OSError, ValueError, RecursionError):
        return None
