"""Finds all logs of the job that a user means, and reads those that a report needs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from reconvene import log
from reconvene.diagnosis import event_log
from reconvene.diagnosis.events import Generation
from reconvene.diagnosis.log_reader import MAX_READ, LogFile, StoredLog, glance, read
from reconvene.errors import UsageError

# Where logs have no id, those of one job overlap in time, give or take so many seconds between their clocks.
CLOCK_SKEW = 5.0
# Of more logs than fit in MAX_READ, so many are read for each moment of the job.
WITNESSES = 3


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
    rest, files = [each for each in rest if each != latest and not each.header.id], [latest]
    for known in files:  # It grows meanwhile.
        files += [each for each in rest if _overlap(each, known) or _is_requeue(each, known)]
        rest = [each for each in rest if each not in files]
    return _with_common_nodes({each.path: read(each.path) for each in _enough(files)}, files)


def _has_id(one: LogFile, other: LogFile) -> bool:
    return one.header.id == other.header.id


def _has_names(one: LogFile, other: LogFile) -> bool:
    return (one.header.job, Path(one.header.script).name) == (
        other.header.job,
        Path(other.header.script).name,
    )


def _overlap(one: LogFile, other: LogFile) -> bool:
    began, ended = max(one.header.began, other.header.began), min(one.ended, other.ended)
    return _has_names(one, other) and began < ended + CLOCK_SKEW


def _is_requeue(one: LogFile, other: LogFile) -> bool:
    return _has_names(one, other) and one.header.job.startswith("slurm-")


def _with_common_nodes(logs: dict[Path, StoredLog], files: Sequence[LogFile]) -> dict[Path, StoredLog]:
    """Keeps the latest job's logs, of some with no id. Two launches of one script share no agent."""
    agents = {path: _agents(stored) for path, stored in logs.items()}
    latest = _latest([each for each in files if agents.get(each.path)] or [files[0]])
    if _is_requeue(latest, latest):
        return logs
    kept = [latest.path]
    for known in kept:  # It grows meanwhile.
        kept += [path for path in logs if path not in kept and agents[path] & agents.get(known, set())]
    return {path: logs.get(path) or read(path) for path in kept}


def _agents(stored: StoredLog) -> set[tuple[str, int]]:
    generations = (event for event in stored.events if isinstance(event, Generation))
    return {(node.host, node.pid) for generation in generations for node in generation.nodes}


def _enough(files: list[LogFile]) -> list[LogFile]:
    """Returns all of a job's logs if they are small, or else a few for each moment."""
    if sum(each.size for each in files) <= MAX_READ // 4:
        return files
    chosen: list[LogFile] = []
    for _ in range(WITNESSES):
        until = float("inf")
        while earlier := [
            each for each in files if each.header.began < until - CLOCK_SKEW and each not in chosen
        ]:
            chosen.append(max(earlier, key=lambda each: (min(each.ended, until), -each.header.began)))
            until = chosen[-1].header.began
    return chosen
