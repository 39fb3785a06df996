"""Finds all logs of the job that a user means, and reads those that a report needs."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from reconvene import log
from reconvene.diagnosis import event_log
from reconvene.diagnosis.events import Generation
from reconvene.diagnosis.log_reader import MAX_READ, LogFile, StoredLog, glance, read
from reconvene.errors import UsageError

# Where logs have no id, those of one job overlap in time, give or take so many seconds between their clocks.
CLOCK_SKEW = 5.0

T = TypeVar("T")


def read_job(words: Sequence[str]) -> dict[Path, StoredLog]:
    """Reads the logs that these paths, ids or scripts stand for. Raises UsageError if one is for none."""
    logs: dict[Path, StoredLog] = {}
    for word in words or [""]:
        path = Path(word)
        if word and path.is_dir():
            found = _glance_at([*path.glob("*.jsonl"), *path.glob(f"*/{event_log.NAME}")], complains=True)
            if not found:
                raise UsageError(f"there is no event log in {path}")
            logs |= _read_latest(found, found)
        elif word and path.exists() and path.suffix != ".py":
            logs[path] = read(path)
        else:
            logs |= _read_recent(word)
    return logs


def is_log(path: Path) -> bool:
    """Tells whether a file begins as an event log does."""
    return bool(_glance_at([path]))


def _read_recent(wanted: str) -> dict[Path, StoredLog]:
    found = _glance_at(event_log.recent_logs())
    named = [
        each
        for each in found
        if wanted in ("", each.header.job, each.header.id, each.header.script, Path(each.header.script).name)
    ]
    if not named:
        what = (
            f"{wanted!r} is no event log, and no job with that id or script has" if wanted else "no job has"
        )
        raise UsageError(
            f"{what} left an event log in {event_log.state_directory()}; give a log, or a job's --log-dir"
        )
    # Only the latest are linked here, and another machine's not at all, but a --log-dir has them all.
    real = _latest(named).path.resolve()
    beside = real.parent.parent.glob(f"*/{event_log.NAME}") if real.name == event_log.NAME else ()
    return _read_latest(named, [*found, *_glance_at(beside)])


def _glance_at(paths: Iterable[Path], *, complains: bool = False) -> list[LogFile]:
    """Returns the logs among these files. With `complains`, it says why if there are files and no logs."""
    found, errors = [], []
    for path in filter(Path.is_file, paths):
        try:
            found.append(glance(path))
        except UsageError as error:
            log.swallowed(error)
            errors.append(error)
    if complains and errors and not found:
        raise errors[0]
    return found


def _latest(files: Iterable[LogFile]) -> LogFile:
    return max(files, key=lambda each: each.ended)


def _read_latest(named: Sequence[LogFile], among: Sequence[LogFile]) -> dict[Path, StoredLog]:
    """Reads the logs of the job that was last heard of."""
    latest = _latest(named)
    rest = list({each.path.resolve(): each for each in (*among, latest)}.values())
    if not latest.header.id:  # It may be that of a node which was never let in.
        latest = _latest([each for each in rest if each.header.id and _overlap(each, latest)] or [latest])
    if latest.header.id:
        return {
            each.path: read(each.path) for each in _enough([each for each in rest if _has_id(each, latest)])
        }
    files = _connected(latest, [each for each in rest if not each.header.id], _may_be_one_job)
    return _with_common_nodes({each.path: read(each.path) for each in _enough(files)}, files)


def _connected(first: T, among: Iterable[T], is_linked: Callable[[T, T], object]) -> list[T]:
    """Returns the first, and all that a chain of links leads to from it."""
    found, rest = [first], [each for each in among if each != first]
    for known in found:  # It grows meanwhile.
        unlinked: list[T] = []
        for each in rest:
            (found if is_linked(each, known) else unlinked).append(each)
        rest = unlinked
    return found


def _may_be_one_job(one: LogFile, other: LogFile) -> bool:
    return _overlap(one, other) or _is_requeue(one, other)


def _has_id(one: LogFile, other: LogFile) -> bool:
    return one.header.id == other.header.id


def _has_names(one: LogFile, other: LogFile) -> bool:
    scripts = (os.path.basename(each.header.script) for each in (one, other))
    return one.header.job == other.header.job and next(scripts) == next(scripts)


def _overlap(one: LogFile, other: LogFile) -> bool:
    began, ended = max(one.header.began, other.header.began), min(one.ended, other.ended)
    return began < ended + CLOCK_SKEW and _has_names(one, other)


def _is_requeue(one: LogFile, other: LogFile) -> bool:
    return one.header.job.startswith("slurm-") and _has_names(one, other)


def _with_common_nodes(logs: dict[Path, StoredLog], files: Sequence[LogFile]) -> dict[Path, StoredLog]:
    """Keeps the latest job's logs, of some with no id. Two launches of one script share no agent."""
    agents = {path: _agents(stored) for path, stored in logs.items()}
    latest = _latest([each for each in files if agents.get(each.path)] or [files[0]])
    if _is_requeue(latest, latest):
        return logs
    kept = _connected(latest.path, logs, lambda one, other: agents[one] & agents.get(other, set()))
    return {path: logs.get(path) or read(path) for path in kept}


def _agents(stored: StoredLog) -> set[tuple[str, int]]:
    generations = (event for event in stored.events if isinstance(event, Generation))
    return {(node.host, node.pid) for generation in generations for node in generation.nodes}


def _enough(files: list[LogFile]) -> list[LogFile]:
    """Returns all of a job's logs if they are small, or else a few for each moment."""
    if sum(each.size for each in files) <= MAX_READ // 4:
        return files
    # A node that was cut off may outlast the job, and must not be the only witness of its end.
    saw_the_end = [each for each in files if each.end and (each.end.job == "ended" or not each.end.reason)]
    chosen: dict[Path, LogFile] = {}
    for witnesses in (saw_the_end, [each for each in files if not each.end], files, files):
        until, unread = float("inf"), [each for each in witnesses if each.path not in chosen]
        while earlier := [each for each in unread if each.header.began < until - CLOCK_SKEW]:
            best = max(earlier, key=lambda each: (min(each.ended, until), -each.header.began))
            chosen[best.path], until = best, best.header.began
    return list(chosen.values())
